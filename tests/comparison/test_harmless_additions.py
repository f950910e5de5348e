"""A caught fault stays caught when something harmless is added to the model or the check."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import assert_passes, then, traced, without

import onnxconform as oc

# Each has a wrong model with its passes, and a right one. All are right on the example.
FAULTS = {
    "a branch": (
        lambda x: -x if x.max() > 10 else x * 1,
        [],
        lambda x: torch.where(x.max() > 10, -x, x),
    ),
    "a branch that scales": (
        lambda x: x * 1.01 if x.min() < 0 else x * 1,
        [],
        lambda x: torch.where(x.min() < 0, x * 1.01, x),
    ),
    "a number": (lambda x: x / x.max().item(), [], lambda x: x / x.max()),
    "a size": (lambda x: x / int(x.shape[1]), [], lambda x: x / x.shape[1]),
    "a clip on huge values": (lambda x: x * 1, [then("Min", np.float32(150))], lambda x: x * 1),
    "a lost abs": (torch.abs, [without("Abs")], torch.abs),
    "a lost epsilon": (
        lambda x: x / (x.square().sum() + 1e-5).sqrt(),
        [lambda model: _without_the_first("Add", model)],
        lambda x: x / (x.square().sum() + 1e-5).sqrt(),
    ),
}
ADDITIONS = (
    "a second output that overflows",
    "a NaN in an unused branch",
    "an all-ones mask",
    "an empty cache",
    "a tighter tolerance",
    "a strict accept",
)


def _without_the_first(operator, model):
    node = next(node for node in model.graph.node if node.op_type == operator)
    node.op_type, node.input[:] = "Identity", node.input[:1]
    return model


def checked(function, passes, additions, seed):
    def model(x, mask, past):
        y = function(x)
        if "a NaN in an unused branch" in additions:
            y = torch.where(x == x, y, x.sqrt().log())
        if "an all-ones mask" in additions:
            y = y * mask
        if "an empty cache" in additions:
            y = torch.cat([past, y], 1)
        return (y, 1 / (1 + (-x).exp()), x.exp()) if ADDITIONS[0] in additions else y

    x = 0.5 + torch.rand(2, 5, generator=torch.Generator().manual_seed(seed))
    args = x, torch.ones(2, 5, dtype=torch.int64), torch.zeros(2, 0)
    options = {"dynamic_axes": {"x": {1: "new"}, "mask": {1: "new"}, "past": {1: "past"}}}
    if "a tighter tolerance" in additions:
        options |= {"rtol": 1e-4, "atol": 1e-6}
    if "a strict accept" in additions:
        options["accept"] = oc.Accuracy(cosine=0.9999)
    return traced(model, args, passes=passes, diagnose=False, **options)


@pytest.mark.parametrize("fault", FAULTS)
@settings(max_examples=12)
@given(additions=st.sets(st.sampled_from(ADDITIONS)), seed=st.integers(0, 99))
def test_a_fault_stays_caught_and_its_twin_stays_right(fault, additions, seed):
    wrong, passes, right = FAULTS[fault]
    result = checked(wrong, passes, additions, seed)
    assert (result.verdict, "the example itself passed" in result.message) == ("mismatch", True)
    assert_passes(checked(right, [], additions, seed))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "additions", [*([each] for each in ADDITIONS), ADDITIONS], ids=[*ADDITIONS, "all"]
)
def test_with_each_and_with_all(fault, additions):
    wrong, passes, _ = FAULTS[fault]
    assert checked(wrong, passes, additions, seed=0).verdict == "mismatch"
