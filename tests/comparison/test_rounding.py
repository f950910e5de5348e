import broken
import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn, randn, tensor

import onnxconform as oc
from onnxconform.bundles.replay import replay


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def times(factors):
    def scale_output(model):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(factors), "factors"))
        return broken.append_node(model, "Mul", "factors")

    return scale_output


def replacing(old, new, **attributes):
    def replace(model):
        node = oc.graph.only_node(model, old)
        node.op_type = new
        kept = [a for a in node.attribute if a.name not in attributes]
        node.ClearField("attribute")
        node.attribute.extend(
            [*kept, *(helper.make_attribute(*item) for item in attributes.items())]
        )
        return model

    return replace


def cancelling():
    """Large products whose sums are all cancelled, so that only their rounding is left."""
    weights, x = randn(600, 120), randn(1, 600) * 100
    exact = (x.double() @ weights.double()).float()
    return lambda x: x @ weights.to(x.dtype) - exact, x


def test_rounding_passes_with_a_note():
    result = traced(*cancelling())
    assert result.ok
    assert "by rounding alone" in result.notes[0]


@pytest.mark.parametrize("tolerance", [{"rtol": 1e-3}, {"atol": 1e-5}])
def test_a_given_tolerance_is_binding(tolerance):
    result = traced(*cancelling(), **tolerance)
    assert (result.verdict, result.blame) == ("mismatch", "unknown")
    assert "by rounding alone" in result.notes[0]


def test_a_given_tolerance_does_not_turn_rounding_on_a_probe_into_a_failure():
    result = traced(nn.Linear(600, 120), torch.zeros(1, 600), rtol=0, atol=1e-7)
    assert result.ok
    assert "by rounding alone (other values" in result.notes[0]


@pytest.mark.parametrize("tolerance", [{"atol": 3e-3}, {"rtol": 0.3}])
def test_a_given_tolerance_grows_with_the_values_of_a_probe(tolerance):
    def round_weights(model):
        for weight in model.graph.initializer:
            rounded = np.float32(np.float16(numpy_helper.to_array(weight)))
            weight.CopyFrom(numpy_helper.from_array(rounded, weight.name))
        return model

    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 256))
    assert traced(model, randn(32, 16), passes=[round_weights], **tolerance).ok


def test_a_given_tolerance_does_not_grow_for_a_probe_that_changes_a_decision():
    result = traced(lambda x: x.tanh() + (0.1 if x.sum().abs() > 99 else 0), randn(1), atol=0.01)
    assert result.verdict == "mismatch"
    assert "atol=0.01;" in result.message


def test_a_given_tolerance_is_kept_in_the_bundle_of_a_probe(tmp_path):
    def clip(model):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(100), "most"))
        return broken.append_node(model, "Min", "most")

    result = traced(torch.abs, tensor([-2.0, 1.0]), passes=[clip], atol=0.01, artifacts=tmp_path)
    assert "atol=0.01;" in result.message
    assert "atol=0.01;" in replay(result.bundle, None, None).message


def test_one_wrong_value_of_the_example_is_not_lost_among_many_that_rounding_moves():
    model, x = cancelling()

    def filtered(x):
        y = model(x).flatten().repeat(40)
        return y[y == y]

    def spoil_one(exported):
        return times([1e3] + [1] * (len(filtered(x)) - 1))(exported)

    assert "by rounding alone" in traced(filtered, x).notes[0]
    assert "out: 1 of" in traced(filtered, x, passes=[spoil_one]).message


def test_rounding_is_recognised_where_float64_cannot_run():
    model, x = cancelling()

    def only_float32(x):
        assert x.dtype == torch.float32
        return model(x)

    assert (
        "by rounding alone" in oc.run_model_test(only_float32, x, exporter="torchscript").notes[0]
    )


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y[..., :92, :92].flatten().argsort(),
        lambda y: ((8 * y).sigmoid() * 255).round().to(torch.uint8),
    ],
    ids=["argsort", "uint8"],
)
def test_discrete_outputs_may_differ_where_rounding_decides(ending):
    """There are so many values that some tip over on any processor."""
    network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3))
    model = lambda x: ending(network(x))  # noqa: E731
    result = oc.run_model_test(model, randn(1, 8, 256, 256), exporter="torchscript")
    assert any("by rounding alone" in note for note in result.notes)


@pytest.mark.parametrize("scale", [1.0, 1e-12, 1e12])
def test_one_percent_in_one_element_fails(scale):
    linear, factors = nn.Linear(64, 500), np.ones(500)
    x = randn(64)
    factors[linear(x).abs().argsort()[250]] = 1.01
    result = traced(lambda x: linear(x) * scale, x, passes=[times(factors)])
    assert "1 of 500 values differ" in result.message


def test_noisy_elements_do_not_excuse_a_wrong_one():
    noisy, x = cancelling()
    factors = [1] * 120 + [1.01]
    result = traced(
        lambda x: torch.cat([noisy(x).flatten(), x[0, :1].cos()]), x, passes=[times(factors)]
    )
    assert "1 of 121 values differ" in result.message
    assert "worst at [120]" in result.message


@pytest.mark.parametrize(
    ("model", "x", "wrong_rule"),
    [
        (
            lambda x: x.argmax(0),
            [0.3, 0.7, 0.7],
            replacing("ArgMax", "ArgMax", select_last_index=1),
        ),
        (
            lambda x: (x * 1.7).argmax(0),
            [0.7, 0.7],
            replacing("ArgMax", "ArgMax", select_last_index=1),
        ),
        (lambda x: x > 0.3, [0.3, 1.0], replacing("Greater", "GreaterOrEqual")),
        (lambda x: torch.where(x > 0.3, x, -x), [0.3], replacing("Greater", "GreaterOrEqual")),
        (lambda x: x[0] > x[1], [0.123, 0.123], replacing("Greater", "GreaterOrEqual")),
        (lambda x: x.round(), [0.5, 2.5], replacing("Round", "Ceil")),
    ],
    ids=["argmax", "computed argmax", "threshold", "where", "equal inputs", "halves"],
)
def test_a_wrong_rule_for_ties_is_never_rounding(model, x, wrong_rule):
    assert traced(model, tensor(x), passes=[wrong_rule], probe=False).verdict == "mismatch"


def test_a_model_that_is_not_repeatable_gets_the_blame_and_advice():
    result = traced(lambda x: x.multinomial(9, True), torch.ones(4, 100))
    assert (result.verdict, result.blame) == ("mismatch", "model")
    assert "training=False" in str(result)


def test_randomness_that_no_seed_controls_is_not_taken_for_rounding():
    result = traced(lambda x: x + np.random.default_rng().random(), randn(3))
    assert (result.verdict, result.blame) == ("mismatch", "model")


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.relu().sort(descending=True),
        lambda x: x.relu().topk(30, sorted=False),
        lambda x: x.gather(1, x.relu().argsort(descending=True)),
        lambda x: x.flatten().round().long().unique(sorted=False, return_inverse=True),
    ],
    ids=["sort", "unsorted topk", "gathered", "unique"],
)
def test_an_order_that_pytorch_leaves_open_is_no_mismatch_whatever_the_tolerance(model):
    assert traced(model, randn(4, 50) * 3, rtol=0, atol=0).ok


def test_but_the_indices_must_still_be_a_permutation():
    def one_for_all_ties(model):
        model.graph.initializer.append(numpy_helper.from_array(np.int64(25), "least"))
        return broken.append_node(model, "Min", "least")

    x = torch.linspace(1, -1, 50)
    result = traced(lambda x: x.relu().argsort(descending=True), x, passes=[one_for_all_ties])
    assert result.verdict == "mismatch"


def test_a_run_that_takes_another_path_excuses_nothing():
    def model(x):
        return x * 3 if x.dtype == torch.float64 else x * 1.5

    assert traced(model, randn(5), passes=[times(2)]).verdict == "mismatch"
