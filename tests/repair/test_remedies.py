"""Each kind of remedy, on a fault of a real exporter, pass or runtime."""

import functools

import lossy
import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from plain_runs import assert_mended
from torch import nn, rand, randn, tensor
from torch.nn.utils import rnn

import onnxconform as oc

KEPT = {"remedies": ["rewrite"]}
IMAGE_AXES = {"x": {0: "batch", 2: "height", 3: "width"}}


class Entropy(nn.Module):
    def forward(self, p):
        return -(p * (p + 1e-8).log()).sum(-1)


def test_only_the_rule_at_fault_is_left_out():
    model = nn.Sequential(nn.Softmax(-1), Entropy())
    result = assert_mended(model, randn(2, 8), "the rule add_0_rule")
    assert "optimize=True" in result.fixes[0].code
    assert not oc.check(model, randn(2, 8)), "the rule is back afterwards"


def test_an_optimizer_without_rules_is_turned_off():
    weight = nn.Parameter(rand(2, 2) + 1)
    assert_mended(lambda x: x + weight.prod(1), rand(2), "optimizer off", exporter="torchscript")


def test_a_model_that_is_another_with_gradients():
    def model(x):
        return x * (2 if torch.is_grad_enabled() else 3)

    assert_mended(model, rand(3), "no_grad", exporter="torchscript", remedies=["settings"])


def test_fast_paths():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    try:
        with torch.no_grad():
            assert_mended(layer, randn(2, 3, 8), "fast paths", exporter="torchscript")
    finally:
        torch.backends.mha.set_fastpath_enabled(True)  # The script has turned them off.


def test_another_opset_unless_the_caller_has_chosen_one():
    weight = nn.Parameter(rand(2, 2) + 1)
    options = {"exporter": "torchscript", "remedies": ["opset"]}
    assert_mended(lambda x: x + weight.prod(1), rand(2), "opset 17", **options)
    assert not oc.fix(lambda x: x + weight.prod(1), rand(2), opset_version=20, **options).tried


@pytest.mark.parametrize("opset", [None, 18])
def test_the_other_exporter_keeps_names_axes_and_opset(opset):
    options = {"input_names": ["a"], "output_names": ["b"], "dynamic_axes": {"a": {0: "n"}}}
    result = assert_mended(
        lambda x: x / len(x.shape) + x.sinh(),
        rand(3),
        "dynamo",
        exporter="torchscript",
        opset_version=opset,
        **options,
    )
    [given], [returned] = result.model.graph.input, result.model.graph.output
    assert (given.name, returned.name) == ("a", "b")
    assert given.type.tensor_type.shape.dim[0].dim_param == "n"
    assert result.model.opset_import[0].version == (opset or 20)


def test_an_exporter_that_lacks_the_callers_opset_is_not_tried():
    result = oc.fix(torch.sinh, rand(3), exporter="torchscript", opset_version=13)
    assert result.verdict == "unsupported"
    assert not any("dynamo" in line for line in result.tried)


@pytest.mark.parametrize("length", [3, 300])
def test_the_input_that_failed_becomes_the_example(length):
    def model(x, mask):
        return x if mask.all() else x * mask

    args = rand(length), torch.ones(length, dtype=torch.bool)
    assert_mended(model, args, "the input that failed", exporter="torchscript")


def test_a_larger_example():
    def model(x):
        return x.cumsum(0) if x.shape[0] > 1 else x

    options = {"exporter": "torchscript", "dynamic_axes": {"x": [0]}}
    assert_mended(model, rand(1, 3), "x of shape", **options)


def test_an_example_is_not_fitted_to_the_probes():
    def model(x):
        return x + torch.arange(int(x.shape[0]))[: x.shape[0]]

    options = {"exporter": "torchscript", "dynamic_axes": {"x": {0: "n"}}, "remedies": ["example"]}
    result = oc.fix(model, rand(3), probe="shapes", **options)
    assert not result.ok
    assert result.tried
    result = oc.fix(model, rand(3), sizes={"n": (1, 6)}, **options)
    assert "x of shape [6]" in result.fixes[0].summary


NAMED = {
    "atan2": (torch.atan2, (tensor([0.0, 1]), tensor([-1.0, 0])), None),
    "logits": (F.binary_cross_entropy_with_logits, (randn(5), rand(5)), None),
    "floor": (lambda x: x.div(3, rounding_mode="floor") + x // 2, tensor([-7, 2**24 + 1]), None),
    "roll": (lambda x: x.roll(7, 0) + x.roll(x.shape[0] // 2), randn(3), {"x": [0]}),
    "uneven_pool": (nn.AdaptiveMaxPool2d((3, 2)), randn(1, 2, 7, 5), None),
    "dynamic_pool": (lambda x: F.adaptive_avg_pool2d(x, 2), randn(2, 2, 4, 6), IMAGE_AXES),
    "diag": (lambda x: x.diag(), tensor([[1, -torch.inf], [2, 3]]), None),
    "renorm": (lambda x: x.renorm(2, 0, 1), randn(3, 4), None),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[2:]), randn(2, 2, 4, 6), IMAGE_AXES),
    "pool": (lambda x: F.avg_pool2d(x, x.size()[2:]), randn(2, 2, 4, 6), IMAGE_AXES),
    "einsum": (lambda x: torch.einsum("i,j->ij", torch.arange(x.shape[0]), x), randn(3), None),
    "inv": (torch.linalg.inv, torch.eye(3) + randn(2, 3, 3) / 9, None),
}


@pytest.mark.parametrize("name", NAMED)
def test_the_faults_that_models_meet_most_need_no_other_exporter(name, exporter):
    model, args, axes = NAMED[name]
    result = oc.fix(model, args, exporter=exporter, dynamic_axes=axes, **KEPT)
    assert result.ok, result
    assert result.fixes or exporter == "dynamo", "TorchScript has each of these faults"


def test_a_rewrite_stays_on_its_line():
    def model(x):
        harmless = x.abs() // 2
        return harmless + x // 3

    result = assert_mended(model, tensor([-7, 8]), "x // 3", exporter="torchscript", **KEPT)
    assert oc.graph.operators(result.model).count("Mod") == 1


def test_two_rolls_in_a_row_are_both_rewritten():
    def model(x):
        y = x.roll(-5, 0) * 2
        return y.roll(9, 0)

    options = {"exporter": "torchscript", "dynamic_axes": {"x": [0]}, **KEPT}
    result = oc.fix(model, randn(8, 8), **options)
    assert result.ok, result
    assert "Slice" not in oc.graph.operators(result.model)


def test_forms_that_write_in_place(exporter):
    def model(x):
        angle = x.relu()
        angle.atan2_(x)
        steps = x.long()
        steps //= 2
        return angle, steps

    summaries = ["atan2", "floor_divide"] if exporter == "torchscript" else ["atan2"]
    assert_mended(model, tensor([-7.0, 2]), *summaries, exporter=exporter, **KEPT)


def test_one_line_is_rewritten_in_every_layer(exporter):
    class Angle(nn.Module):
        def forward(self, x):
            return torch.atan2(x.relu(), x)

    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(4, 4), Angle())))
    assert_mended(model, randn(5, 4), "rewrite atan2", exporter=exporter)
    assert not model._forward_pre_hooks


@pytest.mark.parametrize(("batch_first", "padding"), [(False, 0.0), (False, 9.0), (True, -1.0)])
def test_packed_sequences_get_their_padding(batch_first, padding):
    layer = nn.GRU(2, 3)

    def model(x, lengths):
        packed, _ = layer(rnn.pack_padded_sequence(x, lengths))
        return rnn.pad_packed_sequence(packed, batch_first, padding)[0]

    result = oc.fix(model, (randn(5, 2, 2), tensor([3, 1])), exporter="torchscript")
    assert "pad_packed_sequence" in result.fixes[0].summary


def transposed_times_a_vector(matrix, vector):
    return matrix.t() @ vector


def test_one_transformer_of_onnxruntimes_is_turned_off():
    args = randn(3, 3), randn(3)
    result = assert_mended(
        transposed_times_a_vector, args, "MatmulTransposeFusion", exporter="torchscript"
    )
    exec(result.fixes[0].code, found := {"model": transposed_times_a_vector, "args": args})
    feeds = {"matrix": args[0].numpy(), "vector": args[1].numpy()}
    expected = transposed_times_a_vector(*args)
    assert np.allclose(found["session"].run(None, feeds)[0], expected, atol=1e-5)
    assert not np.allclose(onnxruntime.InferenceSession("model.onnx").run(None, feeds)[0], expected)


def test_else_the_highest_level_that_is_right(monkeypatch):
    monkeypatch.setattr("onnxconform.repair.runtime._TRANSFORMERS", ["NoopElimination"])
    options = {"exporter": "torchscript", "isolate": False}
    assert_mended(transposed_times_a_vector, (randn(3, 3), randn(3)), "ENABLE_BASIC", **options)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = nn.Linear(16, 4), nn.Linear(16, 2)

    def forward(self, x):
        return torch.cat([self.boxes(x).sigmoid() * 640, self.scores(x).sigmoid()], -1)


def test_an_int8_head_gets_its_scores_back(exporter):
    model, x = Head(), randn(2, 50, 16)
    passes = [lossy.calibrated_on(feeds for feeds in [{"x": x.numpy()}])]
    result = oc.fix(model, x, exporter=exporter, passes=passes, accept=oc.Accuracy(cosine=0.999))
    assert [
        fix.summary.endswith("cat in float, with nodes_to_exclude") for fix in result.fixes
    ] == [1]
    assert np.abs(result.outputs[0] - model(x).detach().numpy())[..., 4:].max() < 0.02


def test_a_float16_norm_gets_its_range_back(exporter):
    def norm(x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

    x = randn(64, 32)
    x[3, 5] = 400
    options = {"passes": [lossy.to_float16], "accept": oc.Accuracy(cosine=0.99)}
    result = assert_mended(norm, x, "node_block_list", exporter=exporter, **options)
    # This evaluator really computes in float16.
    real = oc.verify(result.model, norm, x, backend="reference", accept=oc.Accuracy(max_abs=0.02))
    assert real.ok, real


def test_nodes_are_chosen_by_their_effect_on_the_output():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud, self.own, self.fine = (nn.Linear(32, 32) for _ in range(4))
            self.faint.weight.data[0, 0], self.loud.weight.data[0, 0] = 400, 20

        def forward(self, x):
            return self.fine(self.own(self.faint(x) / 1e6 + self.loud(x)[:, 1:].sum(1, True) + x))

    int8 = functools.partial(lossy.to_int8, nodes_to_exclude=["/own/Gemm_MatMul"])
    options = {"exporter": "torchscript", "passes": [int8], "accept": oc.Accuracy(sqnr_db=25)}
    model, x = Model(), randn(64, 32)
    result = assert_mended(model, x, "keep /loud/Gemm_MatMul in float", **options)
    assert oc.graph.operators(result.model).count("MatMulInteger") == 2


@pytest.mark.parametrize("accept", [None, oc.Accuracy(sqnr_db=100)])
def test_a_graph_that_is_all_float_is_no_fix(accept):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    options = {"exporter": "torchscript", "passes": [lossy.to_int8], "accept": accept}
    assert oc.fix(model, randn(4, 8), **options).verdict == "mismatch"
