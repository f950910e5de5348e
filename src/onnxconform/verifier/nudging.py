"""Changes to arrays that are no larger than rounding, to see how far they move a model."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from onnxconform.core.tolerance import Array, is_inexact

# Weights are large, and a block of this size stays in the cache.
_BLOCK = 1 << 15


def nudged(array: Array, attempt: int, thresholds: Sequence[float]) -> Array:
    """Each value moved by a few units in the last place; attempts 2k and 2k + 1 are opposite.

    Exact ties survive, so that a wrong rule for them cannot pass for rounding: the move depends
    only on the value, and round numbers and the graph's `thresholds` stay where they are.
    """
    if array.dtype.kind == "c":
        pairs = nudged(np.stack([array.real, array.imag], -1), attempt, thresholds)
        return pairs.view(array.dtype)[..., 0]
    if not is_inexact(array) or array.itemsize == 1:
        return array
    result = np.copy(array)
    flat = result.ravel(order="K")
    for start in range(0, flat.size, _BLOCK):
        _nudge_in_place(flat[start : start + _BLOCK], attempt, thresholds)
    return result


def at_threshold(array: Array, thresholds: Sequence[float]) -> Array:
    with np.errstate(all="ignore"):
        return np.isin(array, np.unique(np.array(thresholds)).astype(array.dtype))


def _nudge_in_place(values: Array, attempt: int, thresholds: Sequence[float]) -> None:
    integer = np.dtype(f"i{values.itemsize}")
    reach = 4 if values.itemsize >= 4 else 1
    multiplier = zlib.crc32(bytes([attempt // 2])) | 1 << 31 | 1
    with np.errstate(all="ignore"):
        magnitude = np.abs(values)
        scrambled = (magnitude.view(integer).astype(np.int64) * multiplier) >> 24
        choices = 2 * reach + 1
        steps = scrambled - scrambled // choices * choices - reach  # Far quicker than `%`.
        moved = (values.view(integer) + steps.astype(integer) * (-1) ** attempt).view(values.dtype)
        sixteenths = magnitude * 16
        stays = (sixteenths - np.floor(sixteenths) == 0) | at_threshold(values, thresholds)
        np.copyto(values, moved, where=~stays & np.isfinite(values) & np.isfinite(moved))
