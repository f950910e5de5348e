import numpy as np
import pytest
import torch
from torch import nn, randn, tensor
from torch.export import Dim
from wording import without_coverage

import onnxconform as oc
from onnxconform.backends.reference import load


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def feeds_seen(model, args, exporter="torchscript", **options):
    """Every input on which the exported model is run."""
    seen = []

    def backend(request):
        run = load(request)
        return lambda feeds: (seen.append(feeds), run(feeds))[1]

    oc.run_model_test(model, args, exporter=exporter, backend=backend, **options)
    return seen


def branch(x):
    return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize(
    "model",
    [
        branch,
        lambda x: x * 2 if x.abs().max() > 10 else x,
        lambda x: x * 2 if x.abs().max() < 0.5 else x,
        lambda x: x / x.max().item(),
    ],
    ids=["sign", "large", "small", "number"],
)
def test_what_tracing_froze_is_caught_by_default(model):
    x = tensor([-0.5, 1.0, 2.0, 0.7])
    assert traced(model, x, probe=False).ok
    result = traced(model, x)
    assert (result.verdict, result.blame) == ("mismatch", "exporter")


@pytest.mark.parametrize("example", [torch.ones(3), torch.zeros(3), -torch.ones(())])
def test_a_constant_example_is_probed_too(example):
    assert not traced(branch, example).ok


def test_the_failure_shows_the_input_and_how_to_narrow_the_probes():
    message = str(traced(branch, torch.ones(2)))
    assert "the input was generated (the example negated)" in message
    assert "x: float32[2] = [-1.0, -1.0]" in message
    assert "values={'x': (low, high) or 'fixed'}" in message


def test_shapes_only():
    axes = {"x": [0]}
    assert traced(branch, torch.ones(3), probe="shapes", dynamic_axes=axes).ok
    assert not traced(lambda x: x / len(x), torch.ones(3), probe="shapes", dynamic_axes=axes).ok


def test_the_callers_own_generator():
    def positive(rng):
        return torch.from_numpy(rng.random(3, np.float32))

    assert traced(branch, torch.ones(3), probe=positive).ok
    assert not traced(branch, torch.ones(3), probe=lambda rng: -positive(rng)).ok


def test_probes_are_seeded():
    first, second = (feeds_seen(torch.relu, tensor([1.0, -2.0])) for _ in range(2))
    assert len(first) > 4
    np.testing.assert_equal(first, second)


def test_axes_of_one_name_stay_equal_and_reach_size_one():
    axes = {"x": {0: "n", 1: "m"}, "y": {0: "n"}}
    seen = feeds_seen(lambda x, y: (x * 2, y * 2), (randn(3, 4), randn(3)), dynamic_axes=axes)
    assert all(len(feeds["x"]) == len(feeds["y"]) for feeds in seen)
    shapes = {feeds["x"].shape for feeds in seen}
    assert {(1, 4), (3, 1), (1, 1), (6, 4), (3, 7)} <= shapes


def test_with_shapes_only_integers_and_booleans_keep_their_values():
    args = (tensor([7, 5, 2]), tensor([True, True, False]))
    axes = {"i": {0: "n"}, "mask": {0: "n"}}
    seen = feeds_seen(lambda i, mask: i * mask, args, dynamic_axes=axes, probe="shapes")
    assert [feeds["i"].tolist() for feeds in seen[:3]] == [[7, 5, 2], [7, 7, 5, 5, 2, 2], [7]]
    assert all((feeds["mask"] == (feeds["i"] > 2)).all() for feeds in seen)


def test_ranges_and_formulas_of_dims_hold(exporter):
    n = Dim("n", min=3, max=5)
    shapes = {"x": {0: n}, "y": {"k": {0: 2 * n}}}
    args = (randn(4), {"k": randn(8)})
    seen = feeds_seen(lambda x, y: (x + 1, y["k"] + 1), args, exporter, dynamic_shapes=shapes)
    assert {(len(feeds["x"]), len(feeds["y_k"])) for feeds in seen} == {(3, 6), (4, 8), (5, 10)}


def test_an_automatic_axis_may_come_out_static():
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    seen = feeds_seen(nn.Linear(3, 2), randn(4, 3), "dynamo", dynamic_shapes=shapes)
    assert {feeds["input"].shape for feeds in seen} >= {(4, 3), (7, 3), (1, 3)}
    assert {feeds["input"].shape[1] for feeds in seen} == {3}


def test_unnamed_axes_that_must_agree_are_varied_together():
    args, axes = (randn(2, 3), randn(3, 4)), {"x": [1], "y": [0]}
    assert traced(lambda x, y: x @ y, args, dynamic_axes=axes).notes == ()


def test_an_axis_that_cannot_vary_is_noted():
    result = traced(nn.Linear(3, 2), randn(4, 3), dynamic_axes={"input": {1: "width"}})
    assert result.ok
    assert "no probe could vary the dynamic axis 'width'" in result.notes[0]


def test_probes_outside_the_models_domain_are_dropped():
    seen = feeds_seen(torch.log, tensor([0.5, 2.0]))
    assert len(seen) > 1
    assert all((feeds["input_0"] > 0).all() for feeds in seen)


@pytest.mark.parametrize(
    "model",
    [lambda x: x.sqrt().argmax(), lambda x: (x * 1e9).int(), lambda x: x.relu().topk(3).indices],
    ids=["hidden NaN", "cast out of range", "ties"],
)
def test_no_alarm_where_a_probe_leads_to_what_pytorch_leaves_open(model):
    assert oc.run_model_test(model, torch.linspace(-0.0, 1, 40) ** 2, exporter="torchscript").ok


def windowed(limit):
    return lambda x: (x[-limit:] if x.shape[0] > limit else x * 2).sum(0)


@pytest.mark.parametrize(
    "model", [windowed(64), lambda x: x * min(x.size(0), 64)], ids=["if", "min"]
)
def test_a_probe_goes_past_a_number_that_the_model_compares_a_size_with(model):
    result = traced(model, randn(5, 2), dynamic_axes={"x": {0: "n"}})
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "(n=65)" in result.message
    assert "sizes={'n': (least, most)}" in str(result)
    assert (
        without_coverage(traced(model, randn(5, 2), dynamic_shapes=({0: Dim("n", max=64)},)))
        == "pass"
    )


def test_so_it_does_under_dynamo_which_narrows_the_axis_without_a_word():
    assert not oc.check(windowed(8), randn(5, 2), dynamic_axes={"x": [0]}).ok


def test_a_limit_that_the_model_enforces_is_no_alarm():
    def model(x):
        assert x.shape[0] <= 64
        return x * 2

    assert without_coverage(traced(model, randn(5), dynamic_axes={"x": [0]})) == "pass"


@pytest.mark.parametrize(("limit", "width"), [(4096, 2), (512, 20_000)])
def test_a_size_that_takes_a_new_path_is_run_even_if_it_is_costly(limit, width):
    result = traced(windowed(limit), randn(5, width), dynamic_axes={"x": {0: "n"}})
    assert f"(n={limit + 1})" in result.message


def hidden_limit(x):
    if len(x) * 2 > 200_000:
        x = x / 2
    return x.sum(0)


@pytest.mark.parametrize(
    ("model", "line"),
    [(windowed(100_000), "x.shape[0] > limit"), (hidden_limit, "if len(x) * 2 > 200_000:")],
    ids=["compared", "computed"],
)
def test_one_that_is_too_large_to_run_is_found_without_computing_and_noted(model, line):
    result = traced(model, randn(5, 20_000), dynamic_axes={"x": {0: "n"}})
    [note], [untested] = result.notes, result.coverage.untested
    assert note == f"n=100001 is too large to run, but changes the decision at {untested}"
    assert line in untested
