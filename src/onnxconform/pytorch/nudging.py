"""Changes to tensors that are no larger than rounding, to see how far they move a model."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch

from onnxconform.pytorch.arrays import SAME_WIDTH_INTEGER

_WIDER = {torch.complex64: torch.complex128}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.double()
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def nudged(tensor: torch.Tensor, attempt: int, thresholds: Sequence[float]) -> torch.Tensor:
    """Each value moved by a few units in the last place; attempts 2k and 2k + 1 are opposite.

    Exact ties survive, so that a wrong rule for them cannot pass for rounding: the move depends
    only on the value, and round numbers and the graph's `thresholds` stay where they are.
    """
    if tensor.is_complex():
        pairs = torch.view_as_real(tensor.resolve_conj())
        return torch.view_as_complex(nudged(pairs, attempt, thresholds))
    if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.layout != torch.strided:
        return tensor
    integer = SAME_WIDTH_INTEGER[tensor.itemsize]
    magnitude = tensor.abs()
    reach = 4 if tensor.itemsize >= 4 else 1
    multiplier = zlib.crc32(bytes([attempt // 2])) | 1 << 31 | 1
    scrambled = (magnitude.view(integer).long() * multiplier) >> 24
    steps = (scrambled % (2 * reach + 1) - reach) * (-1) ** attempt
    moved = (tensor.view(integer) + steps.to(integer)).view(tensor.dtype)
    stays = ((magnitude * 16).frac() == 0) | at_threshold(tensor, thresholds)
    return torch.where(stays | ~tensor.isfinite() | ~moved.isfinite(), tensor, moved)


def at_threshold(tensor: torch.Tensor, thresholds: Sequence[float]) -> torch.Tensor:
    marks = torch.tensor(thresholds, dtype=tensor.dtype, device=tensor.device)
    return torch.isin(tensor, marks)
