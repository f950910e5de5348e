"""Operators whose translation is right only for some values or sizes."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from . import Pair


def phase_of_silence():
    """atan2(0, 0) is exported as 0 / 0: https://github.com/pytorch/pytorch/issues/162570"""

    def wrong(imag, real):
        return torch.atan2(imag, real)  # The fault.

    def twin(imag, real):
        # The sign of a reciprocal tells -0.0 from 0.0.
        sign = torch.where((imag < 0) | (1 / imag < 0), -1.0, 1.0)
        left = (real < 0) | (1 / real < 0)
        angle = torch.where(imag == 0, 0.0, (imag / real).abs()).atan()
        return sign * torch.where(left, math.pi - angle, angle)

    args = (torch.randn(2, 6), torch.randn(2, 6))
    return Pair(wrong, twin, args, (torch.zeros(2, 6), torch.zeros(2, 6)), {})


def right_shift_of_negatives():
    """>> becomes a truncating division: https://github.com/pytorch/pytorch/issues/191014"""

    def wrong(accumulator):
        return accumulator >> 4  # The fault.

    def twin(accumulator):
        return torch.div(accumulator, 16, rounding_mode="floor")

    x = torch.randint(1000, (2, 6), dtype=torch.int32)
    return Pair(wrong, twin, (x,), (x - 500,), {})


def index_add_with_repeated_indices():
    """index_add keeps one update per index: https://github.com/pytorch/pytorch/issues/111159"""

    def wrong(nodes, targets, messages):
        return nodes.index_add(0, targets, messages)  # The fault.

    def twin(nodes, targets, messages):
        return nodes.scatter_add(0, targets[:, None].expand_as(messages), messages)

    nodes, messages = torch.randn(5, 3), torch.randn(4, 3)
    args = (nodes, torch.arange(4), messages)
    return Pair(wrong, twin, args, (nodes, torch.tensor([1, 3, 1, 1]), messages), {})


def scatter_mean_keeps_one_member():
    """A scattered mean becomes an overwrite: https://github.com/microsoft/onnxscript/pull/582"""

    def wrong(atoms, groups):
        index, zeros = groups[:, None].expand_as(atoms), torch.zeros_like(atoms)
        return zeros.scatter_reduce(0, index, atoms, "mean", include_self=False)  # The fault.

    def twin(atoms, groups):
        index, zeros = groups[:, None].expand_as(atoms), torch.zeros_like(atoms)
        counts = zeros.scatter_add(0, index, torch.ones_like(atoms))
        return zeros.scatter_add(0, index, atoms) / counts.clamp(min=1)

    atoms = torch.randn(4, 3)
    args, witness = (atoms, torch.arange(4)), (atoms, torch.tensor([0, 0, 0, 1]))
    return Pair(wrong, twin, args, witness, {"exporter": "dynamo"})


def padding_value_of_packed_sequences():
    """Unpacking ignores its padding value: https://github.com/pytorch/pytorch/issues/28423"""

    class Wrong(nn.Module):
        def __init__(self, gru):
            super().__init__()
            self.gru = gru

        def forward(self, x, lengths):
            packed, _ = self.gru(rnn.pack_padded_sequence(x, lengths))
            return rnn.pad_packed_sequence(packed, padding_value=-1.0)[0].amax(0)  # The fault.

    class Twin(Wrong):
        def forward(self, x, lengths):
            padding = torch.arange(x.shape[0])[:, None] >= lengths
            return self.gru(x)[0].masked_fill(padding[..., None], -1.0).amax(0)

    gru, x = nn.GRU(3, 6), torch.randn(5, 2, 3)
    return Pair(Wrong(gru), Twin(gru), (x, torch.tensor([5, 5])), (x, torch.tensor([5, 2])), {})


def log_of_a_small_sigmoid():
    """Sigmoid reaches zero too early: https://github.com/pytorch/pytorch/issues/147508"""

    def wrong(logits):
        return logits.sigmoid().log()  # The fault.

    def twin(logits):
        return -F.softplus(-logits)

    return Pair(wrong, twin, (torch.randn(1, 4),), (torch.tensor([[2.0, -5, -19, -25]]),), {})


def roll_past_the_length():
    """A shift beyond the length does not wrap: https://github.com/microsoft/onnxscript/pull/3024"""

    def wrong(x):
        return x - x.roll(4, 1)  # The fault.

    def twin(x):
        return x - x[:, (torch.arange(x.shape[1]) + 4 * x.shape[1] - 4) % x.shape[1]]

    axes = {"x": {1: "steps"}}
    return Pair(wrong, twin, (torch.randn(1, 10),), (torch.randn(1, 3),), {"dynamic_axes": axes})


def floor_division_off_by_one():
    """// floors a rounded quotient: https://github.com/microsoft/onnxscript/issues/989"""

    def wrong(x):
        return x // 0.1  # The fault.

    def twin(x):
        rest = x.fmod(0.1)
        return ((x - rest) / 0.1).round() - (rest < 0).float()

    witness = (torch.arange(10.0).reshape(2, 5),)
    return Pair(wrong, twin, (torch.randn(2, 5),), witness, {"exporter": "dynamo"})
