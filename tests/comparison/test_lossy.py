"""`accept` changes how outputs are judged. It turns no kind of probe off, and hides no ruin."""

import functools

import lossy
import numpy as np
import pytest
import torch
from planted import assert_mismatch, assert_passes, changing, then, traced
from torch import nn, rand, randn, tensor

import onnxconform as oc
from onnxconform.backends.onnxruntime import load
from onnxconform.bundles.replay import replay
from onnxconform.graph.reading import has_float16

STRICT, LOOSE = oc.Accuracy(cosine=0.999), oc.Accuracy(cosine=0.9)
BATCH = {"x": {0: "batch"}}


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(16, 16)

    def forward(self, x):
        return self.layer(self.function(x))


def flipping(x):
    return -x if x.max() > 10 else x


def flipping_in_the_graph(x):
    return torch.where(x.max() > 10, -x, x)


CONVERTERS = {
    "none": lambda x: [],
    "dynamic": lambda x: [lossy.to_int8],
    "static": lambda x: [lossy.calibrated_on([{"x": x.numpy()}], op_types_to_quantize=["Gemm"])],
    "float16": lambda x: [lossy.to_float16],
}


@pytest.mark.parametrize("converter", CONVERTERS)
def test_a_frozen_branch_is_caught_and_is_the_exporters(converter):
    x = randn(8, 16)

    def gated(function):
        return traced(Around(function), x, passes=CONVERTERS[converter](x), accept=STRICT)

    assert_passes(gated(flipping_in_the_graph))
    assert_mismatch(gated(flipping), "blame: exporter", "if x.max() > 10")


@pytest.mark.parametrize("converter", ["dynamic", "float16"])
def test_it_is_caught_in_a_lossy_file_too(converter, tmp_path):
    x = randn(8, 16)

    def verified(model):
        file = traced(model, x, passes=CONVERTERS[converter](x), accept=LOOSE, probe=False).model
        return oc.verify(file, model, x, accept=LOOSE, artifacts=tmp_path)

    assert_passes(verified(Around(flipping_in_the_graph)))
    assert_mismatch(result := verified(Around(flipping)), "decides as on the example")
    assert replay(result.bundle, None, None).verdict == "mismatch"


def test_a_fault_that_only_the_export_can_show_is_found_before_the_pass():
    x, model = randn(8, 16), Around(lambda x: x + 1e-3 * x.max().item())
    result = traced(model, x, passes=[lossy.to_int8], accept=LOOSE)
    assert_mismatch(result, "blame: exporter", "the model before the passes")


def test_an_export_that_returns_only_labels_is_probed_in_full():
    options = {"accept": oc.Accuracy(top1=0.9)}
    assert_passes(traced(lambda x: flipping_in_the_graph(x).argmax(), randn(8), **options))
    assert_mismatch(traced(lambda x: flipping(x).argmax(), randn(8), **options))


class Pooling(nn.Module):
    def __init__(self, reads_the_mask=True):
        super().__init__()
        torch.manual_seed(1)
        self.table, self.layer, self.reads_the_mask = (
            nn.Embedding(50, 32),
            nn.Linear(32, 32),
            reads_the_mask,
        )

    def forward(self, ids, mask):
        weights = (mask if self.reads_the_mask else mask.clamp(min=1))[..., None]
        return self.layer((self.table(ids) * weights).sum(1) / weights.sum(1))


@pytest.mark.parametrize("passes", [[], [lossy.to_int8]], ids=["float32", "int8"])
@pytest.mark.parametrize("accept", [STRICT, oc.Accuracy(cosine=0.3), lambda *_: True])
def test_a_graph_that_ignores_its_mask(passes, accept):
    args = torch.randint(50, (2, 9)), torch.ones(2, 9, dtype=torch.int64)
    right, wrong = (
        traced(Pooling(each), args, passes=passes, accept=LOOSE).model for each in (True, False)
    )
    assert_passes(oc.verify(right, Pooling(), args, accept=accept))
    assert_mismatch(oc.verify(wrong, Pooling(), args, accept=accept), "a mask with")
    feeds = {"ids": args[0].numpy(), "mask": args[1].numpy()}
    assert_mismatch(oc.compare(traced(Pooling(), args).model, wrong, feeds, accept=accept))


def by_cosine(expected, actual):
    return (expected * actual).sum() > 0.999 * np.linalg.norm(expected) * np.linalg.norm(actual)


each_blind_criterion = pytest.mark.parametrize(
    "accept", [STRICT, by_cosine], ids=["cosine", "function"]
)


@each_blind_criterion
@pytest.mark.parametrize("passes", [[], [lossy.to_float16]], ids=["float32", "float16"])
def test_a_frozen_length_that_only_scales_the_output(accept, passes):
    x, options = rand(2, 6, 8), {"dynamic_axes": {"x": {1: "length"}}, "accept": accept}
    assert_passes(traced(lambda x: x.sum(1) / x.shape[1], x, passes=passes, **options))
    frozen = traced(model := lambda x: x.sum(1) / int(x.shape[1]), x, passes=passes, **options)
    assert_mismatch(frozen, "length=")
    assert_mismatch(oc.verify(frozen.model, model, x, accept=accept), "length=")


@each_blind_criterion
@pytest.mark.parametrize(
    ("factor", "passes"),
    [(1000, False), (1.91, False), (1.88, True), (0.56, True), (0.54, False), (1e-3, False)],
)
def test_an_output_of_another_scale_is_ruined(accept, factor, passes):
    result = traced(torch.exp, randn(4, 8), passes=[then("Mul", np.float32(factor))], accept=accept)
    assert (result.ok, "is ruined" in result.message) == (passes, not passes)


@pytest.mark.parametrize(("factor", "passes"), [(9, True), (11, False)])
def test_a_single_number_may_be_near_zero_by_chance(factor, passes):
    scaled = [then("Mul", np.float32(factor))]
    assert traced(torch.sum, rand(3), passes=scaled, accept=STRICT, probe=False).ok == passes


class Head(nn.Module):
    def __init__(self, axis=-1, side=640):
        super().__init__()
        self.boxes, self.scores, self.axis, self.side = (
            nn.Linear(16, 4),
            nn.Linear(16, 2),
            axis,
            side,
        )

    def forward(self, x):
        y = torch.cat([self.boxes(x).sigmoid() * self.side, self.scores(x).sigmoid()], -1)
        return y.transpose(-1, self.axis)


@pytest.mark.parametrize(("axis", "named"), [(-1, 2), (1, 1)])
def test_scores_that_int8_has_rounded_away_beside_boxes(axis, named):
    x = randn(2, 50, 16)

    def gated(model):
        return traced(model, x, passes=[lossy.calibrated_on([{"x": x.numpy()}])], accept=STRICT)

    result = gated(Head(axis))
    assert result.metrics[0].cosine > 0.9999
    assert_mismatch(result, f"channels 4, 5 along axis {named} are ruined", "blame: optimizer")
    assert_passes(gated(Head(axis, side=1)))


def with_a_last_channel(size, change):
    """Beside a hundred that are large, and have an error of 0.001."""
    x = torch.cat([100 + rand(8, 100), size * (0.8 + rand(8, 1) / 5)], 1)
    x[0, -1] = size

    def changed(y):
        return np.concatenate([y[:, :-1] + 0.001, change(y[:, -1:])], 1)

    return traced(lambda x: x * 1, x, backend=changing(changed), accept=STRICT, probe=False)


@pytest.mark.parametrize(("size", "passes"), [(0.09, True), (0.11, False)])
def test_a_channel_that_is_negligible_in_eager_too_does_not_count(size, passes):
    assert with_a_last_channel(size, np.zeros_like).ok == passes


@pytest.mark.parametrize(("factor", "passes"), [(0.15, True), (0.05, False), (-1, False)])
def test_a_channel_is_ruined_once_it_is_hardly_better_than_zeros(factor, passes):
    assert with_a_last_channel(1, lambda y: y * np.float32(factor)).ok == passes


@pytest.mark.parametrize(("noise", "passes"), [(0.22, True), (0.18, False)])
def test_unless_all_channels_are_that_noisy(noise, passes):
    x = torch.cat([torch.full((8, 100), 100.0), tensor([[1.0], [-1]] * 4)], 1)
    backend = changing(lambda y: np.concatenate([y[:, :-1] + np.float32(noise), -y[:, -1:]], 1))
    assert traced(lambda x: x * 1, x, backend=backend, accept=STRICT, probe=False).ok == passes


def lossy_probe(error, accept, probe=None):
    """Its error is 0.001 on the example, and this on a probe."""
    example = torch.ones(64)
    backend = changing(lambda y: y + np.float32(0.001 if y[0] == 1 else error))
    options = {"probe": lambda rng: -example if probe is None else probe, "diagnose": False}
    return traced(lambda x: x * 1, example, backend=backend, accept=accept, **options)


@pytest.mark.parametrize(("error", "passes"), [(0.0095, True), (0.0105, False)])
def test_a_probe_that_misses_a_limit_may_have_ten_times_the_usual_error(error, passes):
    assert lossy_probe(error, oc.Accuracy(max_abs=0.002)).ok == passes


@pytest.mark.parametrize(("change", "passes"), [(0.0008, True), (0.0012, False)])
def test_a_change_that_the_graph_ignores_counts_once_it_exceeds_the_usual_error(change, passes):
    example = torch.ones(64)
    backend = changing(lambda y: np.full_like(y, 1.001))
    options = {"probe": lambda rng: example - change, "accept": LOOSE, "diagnose": False}
    result = traced(lambda x: x * 1, example, backend=backend, **options)
    assert result.ok == passes


@pytest.mark.parametrize(("rows", "passes"), [(50, True), (51, False)])
def test_a_size_that_depends_on_the_data_may_be_ten_times_off(rows, passes):
    backend = changing(lambda y: y + np.float32(0.01) if y[0] == 1 else np.resize(y, rows))
    options = {"probe": lambda rng: torch.full([4], 2.0), "accept": LOOSE, "diagnose": False}
    assert traced(lambda x: x[x > 0], torch.ones(4), backend=backend, **options).ok == passes


def rms_norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(("largest", "passes"), [(255, True), (257, False), (400, False)])
def test_a_value_that_does_not_fit_float16(largest, passes, tmp_path):
    x = randn(64, 32)
    x[3, 5] = largest
    result = traced(rms_norm, x, passes=[lossy.to_float16], accept=LOOSE, artifacts=tmp_path)
    if passes:
        return assert_passes(result)
    assert_mismatch(result, "blame: optimizer", "(Mul) reaches", "float16 ends at 65504")
    assert result.metrics[0].cosine > 0.9999
    assert_mismatch(replay(result.bundle, None, None), "(Mul) reaches")
    wide = traced(rms_norm, x, probe=False).model
    assert_mismatch(
        oc.compare(wide, result.model, x.numpy(), rtol=0.02, atol=0.02), "(Mul) reaches"
    )
    return assert_mismatch(oc.verify(result.model, rms_norm, x, accept=LOOSE), "(Mul) reaches")


def test_the_range_is_checked_beside_a_weight_that_the_converter_has_misdeclared():
    x = randn(64, 32)
    x[3, 5] = 400
    [addition] = (n for n in oc.check(rms_norm, x).model.graph.node if n.op_type == "Add")
    passes = [functools.partial(lossy.to_float16, node_block_list=[addition.name])]
    assert_mismatch(oc.check(rms_norm, x, passes=passes, accept=LOOSE), "(Mul) reaches")


def test_a_cast_that_overflows_on_every_runtime():
    x = randn(64, 32)
    x[3, 5] = 400
    passes = [functools.partial(lossy.to_float16, op_block_list=["Mul"])]
    result = traced(rms_norm, x, passes=passes, accept=LOOSE)
    assert_mismatch(result, "(Cast) reaches", "keep it in float32")
    assert result.metrics[0].cosine > 0.9


def test_a_backend_that_cannot_show_float16s_range_gets_a_note():
    def with_one_output_only(request):
        if len(request.model.graph.output) > 1:
            raise NotImplementedError("one output at most")
        return load(request)

    options = {"accept": LOOSE, "backend": with_one_output_only, "probe": False}
    result = traced(rms_norm, randn(4, 32), passes=[lossy.to_float16], **options)
    assert_passes(result)
    assert "float16's range was not checked" in str(result)


def test_so_does_a_model_that_only_its_passes_make_right():
    def flipped(request):
        is_half = has_float16(request.model)
        return (load if is_half else changing(np.negative))(request)

    result = traced(
        torch.exp, randn(4, 8), passes=[lossy.to_float16], accept=LOOSE, backend=flipped
    )
    assert_passes(result)
    assert "before the passes could not be probed in full (mismatch" in str(result)


def test_a_mask_may_overflow_since_that_changes_nothing():
    def model(x, hidden):
        return (x - hidden * 3e2 * 3e2).softmax(-1)

    args = randn(4, 6), tensor([0.0, 0, 0, 0, 1, 1])
    assert_passes(traced(model, args, passes=[lossy.to_float16], accept=STRICT))


@pytest.mark.parametrize(("change", "passes"), [(0.04, True), (0.06, False)])
def test_a_few_values_may_have_been_exact_by_luck(change, passes):
    example, backend = torch.ones(4), changing(lambda y: np.full_like(y, 1.001))
    options = {"probe": lambda rng: example - change, "accept": LOOSE, "diagnose": False}
    assert traced(lambda x: x * 1, example, backend=backend, **options).ok == passes


@pytest.mark.parametrize(("wrong", "passes"), [(7, True), (8, False)])
def test_a_few_labels_of_a_probe_may_be_wrong_by_chance(wrong, passes):
    backend = changing(lambda y: y + (np.arange(10) < wrong) * (y[0] > 1))
    options = {"probe": lambda rng: torch.full([10], 5), "accept": oc.Accuracy(top1=0.9)}
    file = traced(lambda x: x * 1, example := torch.full([10], 1)).model
    assert oc.verify(file, lambda x: x * 1, example, backend=backend, **options).ok == passes


@pytest.mark.parametrize(("share", "passes"), [(0.15, True), (0.3, False)])
def test_an_overflow_counts_if_it_moves_an_output(share, passes):
    def model(x):
        return 1 + share * 400 * torch.rsqrt(x * x)

    x = torch.full([4], 400.0)
    assert traced(model, x, passes=[lossy.to_float16], accept=LOOSE, probe=False).ok == passes


@pytest.mark.parametrize(("error", "passes"), [(3.5e-5, True), (2.8e-5, False)])
def test_a_model_that_reaches_90_db_is_probed_element_by_element(error, passes):
    backend = changing(lambda y: y + np.float32(error if y[0] == 1 else 0.01))
    options = {"probe": lambda rng: -torch.ones(64), "accept": LOOSE, "diagnose": False}
    assert traced(lambda x: x * 1, torch.ones(64), backend=backend, **options).ok == passes


@pytest.mark.parametrize(("error", "passes"), [(0.9e-5, True), (1.1e-5, False)])
def test_an_output_that_is_zero_but_for_rounding_is_not_ruined(error, passes):
    options = {"accept": oc.Accuracy(max_abs=1), "probe": False}
    backend = changing(
        lambda y: y + np.float32(error) * np.sign(np.sin(np.arange(8, dtype=y.dtype)))
    )
    assert traced(lambda x: x * 1e-7, rand(8), backend=backend, **options).ok == passes


@pytest.mark.parametrize(("share", "passes"), [(0.11, True), (0.09, False)])
def test_a_graph_that_follows_a_tenth_of_a_change_does_not_ignore_it(share, passes):
    example = torch.ones(64)
    backend = changing(lambda y: np.float32(1.001 + share * (y - 1)))
    options = {"probe": lambda rng: example - 0.1, "accept": LOOSE, "diagnose": False}
    assert traced(lambda x: x * 1, example, backend=backend, **options).ok == passes


@pytest.mark.parametrize(("factor", "passes"), [(1.0025, True), (1.0035, False)])
def test_a_frozen_branch_counts_at_twice_the_usual_error(factor, passes):
    def model(x):
        return x * (factor if x.max() > 10 else 1.0)

    backend = changing(lambda y: y * np.float32(1.001))
    assert traced(model, 1 + rand(64), backend=backend, accept=LOOSE, diagnose=False).ok == passes
