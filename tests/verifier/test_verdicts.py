import broken
import onnx
import pytest
import torch
from torch import nn, randn
from wording import without_coverage

import onnxconform as oc


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, y):
        # The first output is constant, so a scalar in its place would broadcast to it.
        return torch.ones_like(x) + 0 * x, self.linear(x) - y


def check(**options):
    axes = {"x": {0: "batch"}, "y": {0: "batch"}}
    args = (randn(2, 3), randn(2, 3))
    return oc.check(Model(), args, dynamic_axes=axes, output_names=["ones"], **options)


@pytest.mark.parametrize(
    ("exporter", "verdict", "words"),
    [
        (broken.wrong_opset, "ignored_request", "asked for opset 20, got opset 19"),
        (broken.frozen_axis, "ignored_request", "axis 0 of 'x' is fixed at 2"),
        (broken.other_input_names, "ignored_request", "input 'my_x'"),
        (broken.other_output_names, "ignored_request", "output named 'ones'"),
        (broken.other_initializer_style, "ignored_request", "should not be among"),
        (broken.dropped_output, "mismatch", "output count differs: got 1, expected 2"),
        (broken.swapped_inputs, "mismatch", "out[1]: 6 of 6 values differ"),
        (broken.declines, "unsupported", "no models on Fridays"),
        (broken.raises, "export_error", "KeyError: 'lost'"),
        (broken.returns_nothing, "export_error", "returned None"),
        (lambda request: b"not a model", "export_error", "DecodeError"),
        (lambda request: onnx.ModelProto(), "invalid_model", "onnx.checker"),
    ],
)
def test_broken_exporter(exporter, verdict, words):
    result = check(exporter=exporter)
    assert (result.ok, result.verdict, result.blame) == (False, verdict, "exporter")
    assert words in result.message


@pytest.mark.parametrize(
    ("exporter", "verdict", "words"),
    [
        (broken.wrong_dtype, "mismatch", "got float64, expected float32"),
        (broken.scalar_for_tensor, "mismatch", "got (), expected (2, 3)"),
        (broken.dangling_input, "invalid_model", "nowhere"),
    ],
)
def test_exporter_that_breaks_an_output(exporter, verdict, words):
    result = oc.check(Model(), (randn(2, 3), randn(2, 3)), exporter=exporter)
    assert (result.verdict, result.blame) == (verdict, "exporter")
    assert words in result.message


@pytest.mark.parametrize("as_inputs", [False, True])
def test_the_same_model_passes_with_a_sound_exporter(exporter, as_inputs):
    result = check(exporter=exporter, keep_initializers_as_inputs=as_inputs)
    assert (result.ok, result.verdict, result.blame, without_coverage(result)) == (
        True,
        "pass",
        None,
        "pass",
    )
    assert (len(result.model.graph.input) > 2) == as_inputs
    assert result.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_an_exporter_may_return_bytes_or_a_path():
    def as_path(request):
        onnx.save(
            broken.sound(request),
            request.scratch / "m.onnx",
            save_as_external_data=True,
            size_threshold=0,
        )
        return request.scratch / "m.onnx"

    assert check(exporter=lambda request: broken.sound(request).SerializeToString()).ok
    assert check(exporter=as_path).model.graph.initializer[0].raw_data


def test_an_operator_without_translation_is_unsupported(exporter):
    result = oc.check(torch.digamma, torch.rand(3), exporter=exporter)
    assert (result.verdict, result.blame, result.model) == ("unsupported", "exporter", None)
    assert "digamma" in result.message


def test_a_failed_down_conversion_is_noticed():
    result = oc.check(lambda x: x.mean(1), randn(2, 3), exporter="dynamo", opset_version=13)
    assert (result.verdict, result.message) == (
        "ignored_request",
        "asked for opset 13, got opset 18",
    )


def test_a_missing_kernel_is_the_runtimes():
    result = oc.check(nn.Conv1d(1, 1, 2).double(), randn(1, 1, 4).double(), exporter="torchscript")
    assert (result.verdict, result.blame) == ("no_kernel", "runtime")


def test_strict_shape_inference_alone_does_not_fail_a_model():
    def misdeclares_a_shape(model):
        inner = model.graph.node[0].output[0]
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(inner, 1, [7]))
        return broken.append_node(model, "Identity")

    result = oc.check(torch.relu, randn(3), exporter="torchscript", passes=[misdeclares_a_shape])
    assert result.ok
    assert result.notes[0].startswith("strict shape inference objects")


def test_an_operator_that_onnx_has_dropped_is_not_the_runtimes_fault():
    result = oc.check(nn.GRU(2, 2), randn(1, 1, 2), exporter="torchscript", opset_version=8)
    assert (result.verdict, result.blame) == ("invalid_model", "exporter")


def test_a_pass_that_raises_is_named():
    result = check(exporter="torchscript", passes=["broken:keep", broken.raises])
    assert (result.verdict, result.blame) == ("export_error", "optimizer")
    assert "pass broken:raises failed" in result.message


def test_further_inputs_are_checked_and_named():
    result = oc.check(
        lambda x: x.clamp(max=float(x.max())),
        torch.zeros(2),
        exporter="torchscript",
        test_with_inputs=[torch.zeros(2), torch.ones(2)],
    )
    assert "the input was test_with_inputs[1]" in result.message


def test_run_model_test_raises_an_assertion_error_with_the_result():
    with pytest.raises(AssertionError, match="unsupported") as caught:
        oc.run_model_test(torch.relu, randn(2), exporter=broken.declines)
    assert isinstance(caught.value, oc.ConformanceError)
    assert caught.value.result.verdict is oc.Verdict.UNSUPPORTED


def test_a_result_raises_for_a_failure_only():
    assert check(exporter="torchscript").raise_for_failure() is None
    result = check(exporter=broken.declines)
    with pytest.raises(oc.ConformanceError) as caught:
        result.raise_for_failure()
    assert caught.value.result is result


def test_the_request_is_flat_and_names_its_parameters():
    seen = []

    def spy(request):
        seen.append(request)
        return broken.sound(request)

    oc.run_model_test(
        lambda batch, *, mask: {"y": batch["ids"] * mask},
        ({"ids": randn(2)},),
        {"mask": randn(2)},
        exporter=spy,
        dynamic_axes={"mask": [-1], "batch_ids": {0: "n"}},
        export_options={"verbose": False},
    )
    [request] = seen
    assert request.model.forward.__code__.co_varnames == ("self", "batch_ids", "mask")
    assert (request.input_names, request.kwargs) == (["batch_ids", "mask"], {})
    assert request.dynamic_axes == {"mask": {0: "mask_axis0"}, "batch_ids": {0: "n"}}
    assert request.export_options == {"verbose": False}
    assert isinstance(request.model(*request.args), tuple)


def test_an_export_option_cannot_swap_the_exporter(exporter):
    other = {"dynamo": exporter != "dynamo"}
    result = oc.check(torch.exp, torch.ones(2), exporter=exporter, export_options=other)
    assert result.verdict == "export_error"
    assert "multiple values for keyword argument 'dynamo'" in result.message
