"""Changes to arrays that are no larger than rounding, to see how far they move a model."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from onnxconform.core.tolerance import Array, is_inexact, widen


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
    integer = np.dtype(f"i{array.itemsize}")
    reach = 4 if array.itemsize >= 4 else 1
    multiplier = zlib.crc32(bytes([attempt // 2])) | 1 << 31 | 1
    with np.errstate(all="ignore"):
        magnitude = np.asarray(np.abs(array))
        scrambled = (magnitude.view(integer).astype(np.int64) * multiplier) >> 24
        steps = (scrambled % (2 * reach + 1) - reach) * (-1) ** attempt
        moved = np.asarray(array.view(integer) + steps.astype(integer)).view(array.dtype)
        stays = (magnitude * 16 % 1 == 0) | at_threshold(array, thresholds)
        return np.where(stays | ~np.isfinite(array) | ~np.isfinite(moved), array, moved)


def at_threshold(array: Array, thresholds: Sequence[float]) -> Array:
    with np.errstate(all="ignore"):
        return np.isin(widen(array), widen(np.array(thresholds).astype(array.dtype)))
