"""The search for inputs that change a decision, on decisions of many kinds."""

import collections

import pytest
import torch
from old_torch import fails_on_torch_29
from torch import nn, ones, randn, tensor

import onnxconform as oc


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def assert_caught(result):
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)


def halving(x):
    while x.norm() > 100:
        x = x / 2
    return x + 1


def doubling_for_ever(x):
    while x.sum() < 1:
        x = x * 2
    return x + 1


def few_or_many(x):
    kept = x[x > 1]
    return kept[:2].sum() if kept.shape[0] > 25 else kept.sum()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.nan_to_num() if x.isnan().any() else x + 0,
        lambda x: x + 1 if (x == 0).all() else x * 2,
        lambda x: x * 2 if 5.0 < x.mean() < 5.5 else x + 1,
        lambda x: x * 2 if x.abs().max().item() > 1e5 else x + 1,
        lambda x: x + torch.from_numpy(x.detach().numpy() > -300),
        lambda x: x[x > -50].sum() if len(x[x > -50]) else x.sum(),
        few_or_many,
        halving,
        doubling_for_ever,
    ],
    ids=["NaN", "zeros", "band", "item", "numpy", "empty", "count", "loop", "endless loop"],
)
def test_on_values(model):
    assert_caught(traced(model, torch.linspace(-1, 2, 30)))


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (lambda x, ids: x * 2 if (ids == 50256).any() else x + 1, tensor([5, 9, 2])),
        (lambda x, step: x * 2 if step.item() == 777 else x + 1, tensor(5)),
        (lambda x, step: x * 2 if int(step) == 777 else x + 1, tensor(5)),
        (lambda x, y: x + 1 if torch.equal(x, y) else x * y + 1, tensor([3.0, 1, 2])),
        (lambda x, flag: x * 2 if flag and x.max() > 5000 else x + flag, tensor(False)),
        (lambda x, weights: x + 1 if weights.min() == 1 else x * weights, ones(3)),
        (lambda x, pad: x.masked_fill(pad, 0) if pad.any() else x + 0, torch.zeros(3, dtype=bool)),
    ],
    ids=["token", "item", "int", "equal", "two at once", "ones", "inverted mask"],
)
def test_on_a_second_input(model, other):
    assert_caught(traced(model, (randn(3), other)))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2 if x.shape[1] == 77 else x + 1,
        lambda x: x * 2 if len(x[0]) == 16 else x + 1,
        lambda x: x * 2 if x.shape[1] % 32 == 0 else x + 1,
        lambda x: x * 2 if x.numel() > 100_000 else x + 1,
        lambda x: x * 2 if x.shape[0] > 8 and x.shape[1] > 100 else x + 1,
    ],
    ids=["equal", "len", "multiple", "elements", "both axes"],
)
def test_on_sizes(model):
    assert_caught(traced(model, randn(2, 6), dynamic_axes={"x": [0, 1]}))


def test_a_value_that_is_used_as_a_size_is_not_scaled_until_memory_runs_out():
    def model(x):
        side = int(x.abs().max() / 1e7) + 1
        return x + torch.zeros(side, side, side).sum()

    assert traced(model, randn(3)).ok


def test_a_mask_of_length_one_is_padded_at_a_larger_size():
    def model(x, mask):
        return x.mean(1) if mask[:, -1].all() else x.sum(1)

    axes = {"x": {1: "length"}, "mask": {1: "length"}}
    assert_caught(traced(model, (randn(1, 1), ones(1, 1, dtype=int)), dynamic_axes=axes))


def test_padded_positions_count_if_the_graph_does_not_even_take_the_mask():
    def model(x, mask):
        return x + 0 if mask.all() else x * mask[..., None]

    assert_caught(traced(model, (randn(2, 5, 3), ones(2, 5, dtype=int))))


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (2 if self.calls > 10 else 1)


class FirstMean(nn.Module):
    mean = None

    def forward(self, x):
        if self.mean is None:
            self.mean = x.mean()
        return x - self.mean


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=3)

    def forward(self, x):
        self.recent.append(x)
        return sum(self.recent) / len(self.recent)


class BehindAutogradsBack(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(3))

    def forward(self, x):
        y = x * self.offset.clamp(1, 2).floor()
        self.offset.data.add_(0.25)
        return y


@pytest.mark.parametrize(
    ("build", "part"),
    [
        (WarmingUp, "calls"),
        (FirstMean, "mean"),
        (Smoothing, "recent"),
        (BehindAutogradsBack, "offset"),
    ],
)
def test_state_of_any_kind_is_found_and_named(build, part):
    result = traced(build(), randn(3))
    assert_caught(result)
    assert f"a call changes the model ({part})" in result.message


def joined(past, new, mask):
    return torch.cat([past, new]) * mask


@pytest.mark.parametrize("name", ["past+new", "new + past", "total"])
def test_an_axis_that_is_a_sum_follows_its_parts(name, exporter, request):
    if (name, exporter) == ("total", "dynamo"):
        request.applymarker(fails_on_torch_29("it declares the mask's length, though that be 1"))
    axes = {"past": {0: "past"}, "new": {0: "new"}, "mask": {0: name}}
    args = (randn(3), randn(4), randn(7))
    result = oc.run_model_test(joined, args, dynamic_axes=axes, exporter=exporter)
    assert result.notes == ()
    assert all(len(sizes) > 3 for sizes in result.coverage.sizes.values())
    assert len(oc.verify(result.model, joined, args).coverage.sizes) == 3


@pytest.mark.parametrize(("name", "size"), [("2*n", 16), ("n + 1", 9), ("n//2", 4)])
def test_so_does_one_that_is_another_formula(name, size):
    def model(x, y):
        assert y.shape[0] == eval(name, {"n": x.shape[0]})
        return x.sum() + y

    result = traced(model, (randn(8), randn(size)), dynamic_axes={"x": {0: "n"}, "y": {0: name}})
    assert (result.ok, result.notes) == (True, ())
    assert len(result.coverage.sizes[name]) > 3


def test_a_formula_that_the_example_contradicts_is_noted_and_a_hyphen_is_no_formula():
    def check(name):
        axes = {"x": {0: "n"}, "y": {0: name}}
        return traced(lambda x, y: x.sum() + y, (randn(3), randn(7)), dynamic_axes=axes)

    assert "is named '2*n', which does not come to its size" in check("2*n").notes[0]
    assert check("batch-size").notes == ()


def test_a_number_that_only_chooses_an_argument_is_followed():
    assert_caught(traced(lambda x: x * (0.5 if float(x.max()) > 100_000 else 1.0), randn(3)))


def test_so_is_a_search_for_the_end_of_a_sequence_in_a_list():
    embedding = nn.Embedding(100, 4)

    def model(ids):
        tokens = ids[0].tolist()
        return embedding(ids)[:, : tokens.index(2) if 2 in tokens else len(tokens)].mean(1)

    assert_caught(traced(model, tensor([[5, 6, 7, 8]])))
