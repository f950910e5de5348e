"""Metrics, `accept`, and models that a pass has put into float16 or int8."""

import functools
import json
import math

import lossy
import numpy as np
import onnx
import pytest
import torch
from broken import append_node, negate, scale_initializer, sound
from onnx_files import exported, parsed
from torch import nn

import onnxconform as oc
from onnxconform.cli import main

check = functools.partial(oc.check, exporter="torchscript")
BATCH = {"input": {0: "batch"}}
LOOSE, TIGHT = oc.Accuracy(cosine=0.99), oc.Accuracy(sqnr_db=100)


@pytest.fixture
def mlp():
    return nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)
    )


@pytest.fixture
def batches():
    return [torch.randn(size, 16) for size in (4, 9, 2, 30)]


def feeds_of(batches):
    return [{"input": batch.numpy()} for batch in batches]


CONVERTERS = {
    "dynamic": lambda batches: lossy.to_int8,
    "static": lambda batches: lossy.calibrated_on(feeds_of(batches)),
    "float16": lambda batches: lossy.to_float16,
}
each_converter = pytest.mark.parametrize("converter", CONVERTERS)


def converted(model, batches, converter, **options):
    first, *others = batches
    options = {"test_with_inputs": others, "dynamic_axes": BATCH} | options
    return check(model, first, passes=[CONVERTERS[converter](batches)], **options)


@each_converter
def test_a_gate_takes_one_call_and_its_metrics_are_right(mlp, batches, converter):
    result = converted(mlp, batches, converter, accept=LOOSE)
    assert result.ok, str(result)
    actual = [outputs[0] for outputs in lossy.run(result.model, feeds_of(batches))]
    expected = [mlp(batch).detach().numpy() for batch in batches]
    assert vars(result.metrics["out"]) == pytest.approx(lossy.metrics_by_hand(expected, actual))
    assert f"metrics:\n  out: {result.metrics['out']}" in str(result)


@each_converter
def test_blame_is_the_same_at_every_limit(mlp, batches, converter):
    """The limits closest to what is reached lie between the errors of two runtimes."""
    batch = batches[-1:]
    reached = converted(mlp, batch, converter, accept=LOOSE, probe=False).metrics[0]
    limits = [
        {},
        {"rtol": 0, "atol": 1e-12},
        {"rtol": 0, "atol": reached.max_abs * 0.999},
        {"accept": oc.Accuracy(max_abs=reached.max_abs * 0.999)},
        {"accept": oc.Accuracy(sqnr_db=reached.sqnr_db + 0.001)},
        {"accept": oc.Accuracy(sqnr_db=300)},
        {"accept": lambda expected, actual: np.array_equal(expected, actual)},
    ]
    results = [converted(mlp, batch, converter, probe=False, **each) for each in limits]
    assert [result.blame for result in results] == ["optimizer"] * len(limits)
    model = results[0].model
    of_the_file = [oc.verify(model, mlp, batch[0], probe=False, **each) for each in limits[1:]]
    assert len({result.blame for result in of_the_file}) == 1


@pytest.mark.parametrize("accept", [oc.Accuracy(cosine=0.5), TIGHT])
def test_an_exporters_fault_is_not_put_on_the_quantizer(mlp, batches, accept):
    def exporter(request):
        return negate(sound(request.replace(output_names=["y"])))

    exporter_options = {"exporter": exporter, "output_names": ["appended"], "accept": accept}
    assert converted(mlp, batches, "dynamic", **exporter_options).blame == "exporter"


def test_metrics_come_with_every_comparison_and_by_any_name():
    def model(x):
        return {"logits": x * 2, "ids": x.argmax(-1)}

    result = check(model, torch.randn(3, 4), output_names=["scores"], passes=[])
    assert list(result.metrics) == ['out["logits"]', 'out["ids"]']
    assert result.metrics["logits"] == result.metrics["scores"] == result.metrics[0]
    assert list(vars(result.metrics["ids"]).values()) == [0, 1, math.inf, 1]
    assert "metrics" not in str(result)
    failed = check(torch.abs, torch.ones(2, 2), passes=[negate], isolate=True)
    assert failed.metrics["out"].cosine == -1


def off_by(factor, shape=(8,)):
    return lambda model: scale_initializer(model, shape, np.float32(factor))


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.scale


def test_the_limit_is_for_the_pool_and_not_for_each_input(tmp_path):
    def with_doubtful(count, **options):
        clear, doubtful = torch.eye(8)[:1], torch.eye(8)[:1] + torch.eye(8)[1] * 0.99
        further = [clear] * (9 - count) + [doubtful] * count
        passes = [off_by([1, 1.02, 1, 1, 1, 1, 1, 1])]
        accept = oc.Accuracy(top1=0.85)
        return check(
            Scaling(), clear, test_with_inputs=further, passes=passes, accept=accept, **options
        )

    result = with_doubtful(1)
    assert (result.ok, result.metrics[0].top1) == (True, 0.9)
    assert "1 of 10 inputs failed on their own, and the worst was test_with_inputs[8]" in str(
        result
    )
    result = with_doubtful(2, artifacts=tmp_path)
    assert result.message.startswith("out: values differ too much: top1 0.8 is below 0.85\n")
    assert json.loads((result.bundle / "meta.json").read_text())["accept"] == {"0": {"top1": 0.85}}


def test_generated_values_are_not_held_to_it(mlp, batches):
    result = converted(mlp, batches, "static", accept=LOOSE)
    assert (result.ok, result.notes) == (True, ())
    far_out = {"input": batches[0].numpy() * 200}
    [[actual]] = lossy.run(result.model, [far_out])
    assert lossy.metrics_by_hand([mlp(batches[0] * 200).detach()], [actual])["cosine"] < 0.99


def test_a_frozen_size_is_still_caught():
    def mean(x):
        return x.sum(0) / len(x)

    result = check(mean, torch.rand(4, 8), dynamic_axes={"x": [0]}, accept=oc.Accuracy(sqnr_db=20))
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "the input was generated (x_axis0=7)" in result.message


def test_a_frozen_size_is_caught_where_shapes_depend_on_the_data():
    def positive(x):
        return x[x > 0][: len(x)]

    result = check(positive, torch.ones(4), dynamic_axes={"x": [0]}, accept=LOOSE)
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "the input was generated (x_axis0=" in result.message


def test_a_probe_on_which_the_allowed_error_adds_a_row_is_dropped_with_a_note():
    class BeforeALimit(Scaling):
        def forward(self, x):
            totals = (x * self.scale).mean(1).cumsum(0)
            return totals[totals < 7.03]

    options = {"dynamic_axes": {"x": [0]}, "passes": [off_by(1.01)], "accept": LOOSE}
    result = check(BeforeALimit(), torch.ones(4, 8), **options)
    assert result.ok
    assert max(result.coverage.sizes["x_axis0"]) < 7
    assert result.coverage.dropped
    assert any("may change a data-dependent shape (x_axis0=7" in note for note in result.notes)


def test_a_decision_that_went_untested_is_said():
    result = check(lambda x: -x if x.sin().sum() > 5 else x, torch.ones(2), accept=LOOSE)
    assert len(result.coverage.untested) == 1


def two_outputs(**options):
    class Both(Scaling):
        def forward(self, x):
            return {"scaled": x * self.scale, "branch": x + 1 if x.sum() > 0 else x - 1}

    return check(Both(), torch.ones(8), passes=[off_by(1.01)], **options)


def test_an_output_that_a_dict_does_not_name_keeps_the_element_wise_test_and_its_probes():
    assert two_outputs(accept={"scaled": LOOSE}, probe=False).ok
    assert two_outputs(accept={"scaled": LOOSE}).message.startswith('out["branch"]: 8 of 8')
    assert two_outputs(accept={1: LOOSE}).message.startswith('out["scaled"]: 8 of 8')


def test_a_tolerance_that_is_left_with_no_output_is_said_to_be_unused():
    assert "rtol and atol went unused" in two_outputs(accept=LOOSE, rtol=0.1).notes[0]
    assert "went unused" not in str(two_outputs(accept={0: LOOSE}, rtol=0.1, probe=False))


def test_a_function_gets_each_outputs_arrays():
    def is_near(expected, actual):
        return abs(expected - actual).max() < 0.02

    assert two_outputs(accept=is_near, probe=False).ok
    result = two_outputs(accept=lambda expected, actual: (expected == actual).all())
    assert result.message.startswith('out["scaled"]: values differ too much: accept returned False')


def test_labels_must_be_equal_unless_a_limit_speaks_of_them():
    class Labelling(Scaling):
        def forward(self, x):
            return x * self.scale, (x * self.scale).long()

    x = torch.tensor([100.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5])
    passes = [off_by(1.02)]
    assert "must match exactly" in check(Labelling(), x, passes=passes, accept=LOOSE).message
    assert check(Labelling(), x, passes=passes, accept=oc.Accuracy(top1=0.8)).ok


@pytest.mark.parametrize("accept", [LOOSE, oc.Accuracy(top1=0), oc.Accuracy(max_abs=1e30)])
def test_a_nan_meets_no_limit(accept):
    passes = [off_by([1, 1, 1, 1, 1, 1, 1, np.nan])]
    result = check(Scaling(), torch.ones(8), passes=passes, accept=accept)
    assert "NaN and infinities must be in the same places" in result.message


def test_nor_does_an_output_that_is_all_nan_though_its_argmax_agrees():
    result = check(Scaling(), torch.ones(8), passes=[off_by(np.nan)], accept=oc.Accuracy(top1=1))
    assert "NaN and infinities must be in the same places" in result.message


def test_the_shape_still_has_to_match():
    def to_one_row(model):
        append_node(model, "Flatten", axis=0).graph.output[0].type.tensor_type.shape.dim.add()
        return model

    result = check(Scaling(), torch.ones(8), passes=[to_one_row], accept=LOOSE)
    assert result.message.startswith("out: shape differs")


def test_float16_from_a_pass_is_a_note_and_from_the_exporter_a_fault(mlp, batches):
    result = converted(mlp, batches, "float16", rtol=0.02, atol=0.02, probe="shapes")
    assert result.ok
    assert result.notes[0] == "the model has float16 in place of float32: input, output_0"

    def exporter(request):
        return lossy.to_float16(sound(request))

    result = check(mlp, batches[0], exporter=exporter, passes=[lambda model: model], accept=LOOSE)
    assert (result.verdict, result.blame) == ("ignored_request", "exporter")


def reversed_nodes(model):
    model.graph.node.reverse()
    return model


def test_unsorted_nodes_are_a_note_if_the_backend_runs_them(mlp, batches):
    result = check(mlp, batches[0], passes=[reversed_nodes])
    assert result.ok
    assert result.notes == (
        "the nodes are not topologically sorted, which other runtimes may refuse",
    )
    refused = check(mlp, batches[0], passes=[reversed_nodes], backend="reference")
    assert (refused.verdict, refused.blame) == ("invalid_model", "optimizer")
    exported_so = check(mlp, batches[0], exporter=lambda request: reversed_nodes(sound(request)))
    assert (exported_so.verdict, exported_so.blame) == ("invalid_model", "exporter")


def test_an_unsorted_graph_is_diagnosed_like_any_other(mlp, batches):
    result = check(mlp, batches[0], passes=[off_by(1.5, (32, 32)), reversed_nodes])
    assert result.blame == "optimizer"
    assert "in submodule 2 (Linear)" in result.location


@pytest.fixture
def files(mlp, batches, tmp_path):
    """A float32 file, its float16 form, and some inputs."""
    model = exported(mlp, batches[0], input_names=["input"], dynamic_axes=BATCH)
    onnx.save(model, tmp_path / "wide.onnx")
    onnx.save(lossy.to_float16(model), tmp_path / "narrow.onnx")
    np.savez(tmp_path / "inputs.npz", input=batches[-1].numpy())
    return [str(tmp_path / name) for name in ("wide.onnx", "narrow.onnx", "inputs.npz")]


def test_verify_and_compare_take_a_float16_file(mlp, batches, files):
    wide, narrow, inputs = files
    verified = oc.verify(narrow, mlp, batches[-1], accept=LOOSE)
    compared = oc.compare(wide, narrow, inputs, accept=LOOSE)
    assert (verified.ok, compared.ok) == (True, True)
    assert 50 < compared.metrics[0].sqnr_db == pytest.approx(verified.metrics[0].sqnr_db, abs=0.1)
    with pytest.raises(oc.UsageError, match="say with accept, rtol or atol how close float16"):
        oc.compare(wide, narrow, inputs)


def test_without_inputs_compare_gates_a_generated_one_and_says_so(files):
    wide, narrow, _ = files
    assert "one generated input" in oc.compare(wide, narrow, accept=LOOSE).notes[0]
    assert not oc.compare(wide, narrow, accept=TIGHT).ok


def test_from_the_command_to_the_bundle_and_back(files, tmp_path, capsys):
    wide, narrow, inputs = files
    command = ["compare", wide, narrow, "--inputs", inputs, "--artifacts", str(tmp_path / "out")]
    assert main([*command, "--accept", "cosine=0.999, top1=0.9"]) == 0
    assert main([*command, "--accept", "sqnr_db=100"]) == 1
    [bundle] = (tmp_path / "out").iterdir()
    capsys.readouterr()
    assert main(["replay", str(bundle)]) == 1
    assert "values differ too much: sqnr_db" in capsys.readouterr().out
    for limits in ("cosin=1", "cosine", "cosine=2", ""):
        assert main([*command, "--accept", limits]) == 2


def test_verify_from_the_command_with_a_pass_and_a_mask(tmp_path, capsys):
    (tmp_path / "masked.py").write_text(
        "import torch\n"
        "def build():\n"
        "    args = torch.tensor([1.0, -1]), torch.tensor([1.0, 0])\n"
        "    return lambda x, mask: x.abs() + 0 * mask, args\n"
    )
    graph = "g (float[2] x, float[2] mask) => (float[2] y) { y = Relu(x) }"
    onnx.save(parsed(graph), tmp_path / "model.onnx")
    command = ["verify", str(tmp_path / "model.onnx"), f"{tmp_path / 'masked.py'}:build"]
    command += ["--pass=onnxruntime.quantization:quantize_dynamic", "--accept=max_abs=0"]
    command.append("--no-probe")
    assert main(command) == 1
    assert main([*command, "--where=mask"]) == 0
    assert main([*command, "--where=masc"]) == 2
    assert "did you mean 'mask'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("accept", "message"),
    [
        (lambda: oc.Accuracy(), "needs at least one of"),
        (lambda: oc.Accuracy(top1=99), "top1 must be a share from 0 to 1"),
        (lambda: oc.Accuracy(cosine=math.nan), "cosine must be a number from -1 to 1"),
        (lambda: 0.99, "accept must be an Accuracy"),
        (lambda: oc.Accuracy, "accept must be an Accuracy"),
        (dict, "accept must be an Accuracy"),
        (lambda: {"scale": LOOSE}, "unknown output 'scale'"),
        (lambda: {0: LOOSE, "scaled": LOOSE}, "twice"),
        (lambda: lambda expected, actual: expected == actual, "must return True or False"),
        (lambda: lambda expected, actual: None, "must return True or False"),
        (lambda: lambda expected: True, r'accept raises on out\["scaled"\] of the example'),
    ],
)
def test_bad_criteria(accept, message):
    with pytest.raises(oc.UsageError, match=message):
        two_outputs(accept=accept())


def test_a_limit_that_no_output_can_miss_is_refused():
    with pytest.raises(oc.UsageError, match="accept limits top1, which cannot judge out"):
        check(torch.neg, torch.ones(5, 1), accept=oc.Accuracy(top1=0.9))
