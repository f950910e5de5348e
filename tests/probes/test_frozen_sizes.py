"""Exports that are right at the example's size and wrong at another, each beside a right twin."""

import pytest
import torch
from torch import nn, randn

import onnxconform as oc

LENGTH = {"input": {1: "length"}}


def traced(model, x, axes=LENGTH):
    return oc.check(model, x, exporter="torchscript", input_names=["input"], dynamic_axes=axes)


def assert_wrong_in(path, result):
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)
    assert f"in submodule {path} (" in result.location, str(result)


def assert_right(result):
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


class CausalAttention(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden

    def masked(self, scores, t):
        return scores + torch.full((t, t), self.hidden).triu(1)

    def forward(self, x):
        return self.masked(x @ x.transpose(1, 2) / 4, x.shape[1]).softmax(-1) @ x


class CausalOnlyIfLonger(CausalAttention):
    def masked(self, scores, t):
        return super().masked(scores, t) if t > 1 else scores


def on_one_token(kind):
    model = nn.Sequential(nn.Embedding(50, 4), kind(-1e4), nn.Linear(4, 3))
    return traced(model, torch.tensor([[7]]))


def on_one_vector(kind):
    model = nn.Sequential(nn.Linear(4, 4), kind(-torch.inf), nn.Linear(4, 3))
    return traced(model, randn(1, 1, 4))


@pytest.mark.parametrize("checked", [on_one_token, on_one_vector])
def test_a_causal_mask_that_length_one_skips_is_caught(checked):
    assert_wrong_in("1", checked(CausalOnlyIfLonger))


@pytest.mark.parametrize("checked", [on_one_token, on_one_vector])
def test_a_causal_mask_that_is_always_added_passes(checked):
    assert_right(checked(CausalAttention))


def waves(length):
    return (torch.arange(length)[:, None] * torch.tensor([0.01, 0.02])).sin()


class Positions(nn.Module):
    def forward(self, x):
        return x + waves(x.shape[1])


class TabledPositions(nn.Module):
    def __init__(self, rows, is_too_long):
        super().__init__()
        self.register_buffer("table", waves(rows))
        self.is_too_long = is_too_long

    def forward(self, x):
        if self.is_too_long(x, self.table):
            return x + waves(x.shape[1])
        return x + self.table[: x.shape[1]]


class StretchedPositions(TabledPositions):
    def forward(self, x):
        positions = torch.arange(x.shape[1])
        if self.is_too_long(x, self.table):
            return x + self.table[positions * len(self.table) // x.shape[1]]
        return x + self.table[positions.clamp(max=len(self.table) - 1)]


def positioned(block):
    return traced(nn.Sequential(nn.Linear(2, 2), block, nn.Linear(2, 3)), randn(1, 8, 2))


each_limit = pytest.mark.parametrize(
    ("rows", "is_too_long"),
    [
        pytest.param(64, lambda x, table: x.shape[1] > table.shape[0], id="64 rows"),
        pytest.param(5000, lambda x, table: x.shape[1] > table.shape[0], id="5000 rows"),
        pytest.param(64, lambda x, table: x.shape[1] + 1 > 64, id="a sum"),
        pytest.param(64, lambda x, table: len(x[0]) > 64, id="len"),
    ],
)


@each_limit
def test_a_table_that_the_graph_outgrows_is_caught(rows, is_too_long):
    result = positioned(TabledPositions(rows, is_too_long))
    assert (result.verdict, result.blame) == ("runtime_error", "exporter"), str(result)


@each_limit
def test_a_table_that_only_eager_stretches_is_caught(rows, is_too_long):
    assert_wrong_in("1", positioned(StretchedPositions(rows, is_too_long)))


def test_positions_that_need_no_table_pass():
    assert_right(positioned(Positions()))


class Rotary(nn.Module):
    """Dynamic RoPE as transformers has it: a sequence longer than any before changes the base."""

    def __init__(self):
        super().__init__()
        self.max_cached = 32
        self.register_buffer("frequencies", self.frequencies_for(32), persistent=False)

    def frequencies_for(self, seq_len):
        base = 100 * (4 * seq_len / 32 - 3) ** 2
        return 1 / base ** torch.tensor([0, 0.5])

    def forward(self, position_ids):
        seq_len = position_ids.max() + 1
        if seq_len > self.max_cached:
            self.frequencies, self.max_cached = self.frequencies_for(seq_len), seq_len
        return position_ids[..., None] * self.frequencies


class RotaryWithoutABranch(Rotary):
    def forward(self, position_ids):
        seq_len = (position_ids.max() + 1).clamp(min=32)
        return position_ids[..., None] * self.frequencies_for(seq_len)


class Rotated(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.words, self.rotary, self.head = nn.Embedding(50, 4), rotary, nn.Linear(4, 3)

    def forward(self, ids):
        angles = self.rotary(torch.arange(ids.shape[1])[None])
        return self.head(self.words(ids) * torch.cat([angles.cos(), angles.sin()], -1))


each_way_to_declare = pytest.mark.parametrize(
    "axes",
    [
        {"dynamic_axes": {"ids": {1: "length"}}},
        {"dynamic_shapes": {"ids": {1: torch.export.Dim("length", max=128)}}},
    ],
    ids=["by name", "with a maximum"],
)


def rotated(rotary, axes):
    return oc.check(Rotated(rotary), torch.randint(50, (1, 8)), exporter="torchscript", **axes)


@each_way_to_declare
def test_frequencies_that_change_past_32_positions_are_caught(axes):
    assert_wrong_in("rotary", rotated(Rotary(), axes))


@each_way_to_declare
def test_frequencies_that_the_graph_computes_pass(axes):
    assert_right(rotated(RotaryWithoutABranch(), axes))


class Detections(nn.Module):
    def forward(self, scores):
        return scores[scores > 0.9]


class DetectionsImageByImage(Detections):
    def forward(self, scores):
        return torch.cat([Detections.forward(self, scores[i]) for i in range(len(scores))])


def detected(head):
    """Only a whole bright square scores high, and noise has none."""
    image = torch.zeros(1, 1, 16, 16)
    image[..., :4, :4], image[..., 8:12, 4:8] = 1, 0.95
    model = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), head)
    return traced(model, image, {"input": {0: "batch"}})


def test_a_loop_over_the_batch_is_caught_though_noise_has_no_detections():
    assert_wrong_in("2", detected(DetectionsImageByImage()))


def test_detections_of_the_whole_batch_pass():
    assert_right(detected(Detections()))
