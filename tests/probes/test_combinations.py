"""Faults that show only where several inputs change, an empty one grows, or a table ends."""

import numpy as np
import pytest
import torch
from onnx_files import exported, parsed
from planted import assert_mismatch, assert_passes, traced
from torch import nn, rand, randn, tensor

import onnxconform as oc


@pytest.mark.parametrize("probe", [True, None], ids=["probed", "one kind at a time"])
def test_a_number_that_only_a_mask_lets_through(probe):
    args = randn(2, 5), torch.ones(2, 5, dtype=torch.bool)
    assert traced(lambda x, mask: torch.where(mask, x, x.mean()), args).notes == ()

    def model(x, mask):
        return torch.where(mask, x, x.mean().item())

    if probe:
        assert_mismatch(traced(model, args))
    else:
        result = traced(model, args, values={"mask": "fixed"})
        assert (result.ok, len(result.coverage.untested)) == (True, 1)


def test_a_flag_and_a_sign_at_once():
    args = rand(6) + 0.5, tensor(False)
    file = traced(lambda x, flag: torch.where(flag, x.abs(), x), args).model
    assert_passes(oc.verify(file, lambda x, flag: torch.where(flag, x.abs(), x), args))
    assert_mismatch(oc.verify(file, lambda x, flag: x, args), "negated and flag flipped")


@pytest.mark.parametrize("side", [640, 4000, 1])
def test_rows_of_equal_integers_differ_in_a_larger_batch(side):
    args, axes = (rand(1, 2), tensor([[side, side]])), {"boxes": {0: "n"}, "sizes": {0: "n"}}

    def scaled(boxes, sizes):
        return boxes * sizes

    right, wrong = (
        traced(model, args, dynamic_axes=axes, probe=False).model
        for model in (scaled, lambda boxes, sizes: boxes * sizes[:1])
    )
    assert_passes(oc.verify(right, scaled, args))
    assert_mismatch(oc.verify(wrong, scaled, args))


class Attending(nn.Module):
    def __init__(self, swaps=False):
        super().__init__()
        self.swaps = swaps

    def forward(self, x, keys, values, mask):
        keys, values = (values, keys) if self.swaps else (keys, values)
        keys, values = torch.cat([keys, x], 1), torch.cat([values, x * 2], 1)
        return (x @ keys.transpose(1, 2)).masked_fill(mask[:, None] == 0, -1e4).softmax(-1) @ values


@pytest.mark.parametrize("total", ["past + new", "total"])
def test_an_empty_cache_grows_into_real_values(total):
    args = randn(1, 3, 4), randn(1, 0, 4), randn(1, 0, 4), torch.ones(1, 3, dtype=torch.int64)
    axes = {"x": {1: "new"}, "keys": {1: "past"}, "values": {1: "past"}, "mask": {1: total}}
    right, wrong = (
        traced(Attending(each), args, dynamic_axes=axes).model for each in (False, True)
    )
    result = oc.verify(right, Attending(), args)
    assert (result.ok, result.notes) == (True, ())
    assert_mismatch(oc.verify(wrong, Attending(), args), "past=3")
    feeds = dict(zip(axes, (x.numpy() for x in args), strict=True))
    assert_mismatch(oc.compare(right, wrong, feeds), "past=3")


@pytest.mark.parametrize("inputs", [None, np.zeros((0, 3), np.float32)], ids=["generated", "empty"])
def test_an_axis_that_is_named_as_a_fraction(inputs):
    graph = 'g (float["height//8", 3] x) => (float["height//8", 3] y) { y = MatMul(x, w) }'
    right, wrong = (parsed(graph, w=sign * np.eye(3, dtype=np.float32)) for sign in (1, -1))
    assert_passes(oc.compare(right, right, inputs))
    assert_mismatch(oc.compare(right, wrong, inputs))


@pytest.mark.parametrize("last", [5, 6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=["values", "mask"])
def test_a_size_that_is_a_sum_by_coincidence(last, dtype):
    def branching(a, b, c):
        return a.sum() + b.sum() + c.sum() * (2 if len(c) > len(a) else 3)

    args = randn(2), randn(3), torch.ones(last, dtype=dtype)
    axes = {name: {0: f"{name}_length"} for name in "abc"}
    assert_mismatch(traced(branching, args, dynamic_axes=axes))
    result = traced(lambda a, b, c: a.sum() + b.sum() + c.sum(), args, dynamic_axes=axes)
    assert (result.ok, result.notes) == (True, ())


class Positions(nn.Module):
    """Large enough for the ladder to stop early."""

    def __init__(self, by_slice):
        super().__init__()
        self.by_slice, self.table, self.layer = (
            by_slice,
            nn.Embedding(512, 256),
            nn.Linear(256, 256),
        )

    def forward(self, x):
        length = x.shape[1]
        rows = self.table.weight[:length] if self.by_slice else self.table(torch.arange(length))
        x = x + rows
        for _ in range(40):
            x = self.layer(x).tanh()
        return x


@pytest.mark.parametrize("by_slice", [False, True], ids=["looked up", "sliced"])
def test_the_end_of_a_table_of_positions_is_reached(by_slice):
    model, x, axes = Positions(by_slice), randn(4, 8, 256), {"x": {0: "batch", 1: "length"}}
    right = exported(model, x, input_names=["x"], dynamic_axes=axes)
    result = oc.verify(right, model, x)
    assert (result.ok, max(result.coverage.sizes["length"])) == (True, 512)
    whole = model.table.weight
    model.table.weight = nn.Parameter(whole[:300])
    cut = exported(model, x, input_names=["x"], dynamic_axes=axes)
    model.table.weight = whole
    for result in (oc.verify(cut, model, x), oc.compare(right, cut, x.numpy())):
        assert (result.verdict, "length=301" in result.message) == ("runtime_error", True), str(
            result
        )


def test_a_tensor_that_is_filled_and_sliced_is_no_table():
    def model(x):
        return torch.zeros(x.shape[0], 9)[:, : x.shape[1]] + x

    assert_passes(traced(model, randn(2, 3), dynamic_axes={"x": [0]}))


def test_one_patch_that_eager_takes_only_by_broadcasting_is_no_fair_test():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.table = nn.Conv2d(1, 8, 4, stride=4), nn.Parameter(randn(16, 8))

        def forward(self, image):
            return self.patches(image).flatten(2).transpose(1, 2) + self.table

    axes = {"image": {2: "side", 3: "side"}}
    assert_passes(oc.check(Patches(), randn(2, 1, 16, 16), dynamic_axes=axes))


def test_but_a_size_of_one_that_a_graph_refuses_for_another_reason_is():
    layer = nn.Linear(3, 3)
    graph = """g (float[n, 3] x) => (float[n, 3] y) {
        second = Gather(x, one) z = Mul(second, zero) y = Add(x, z) }"""
    file = parsed(graph, one=np.int64(1), zero=np.float32(0))
    result = oc.verify(file, lambda x: x + 0 * layer.bias, randn(4, 3))
    assert (result.verdict, "n=1" in result.message) == ("runtime_error", True)
