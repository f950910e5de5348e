"""How far apart two floating-point outputs may be."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxconform.core.errors import UsageError

Array = NDArray[Any]

_DEFAULT_RTOL = {
    "float64": 1e-6,
    "complex128": 1e-6,
    "float32": 1e-3,
    "complex64": 1e-3,
    "float16": 1e-2,
    "bfloat16": 3e-2,
}
_RTOL_PER_ATOL = 100
_ENOUGH_FOR_A_MEDIAN = 1 << 21
# Values are widened a block at a time, so that a huge output needs little more memory.
BLOCK = 1 << 18


def is_inexact(array: Array) -> bool:
    """Whether the values are floating-point. NumPy files the ml_dtypes types under "void"."""
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def has_nan(arrays: Iterable[Array]) -> bool:
    return any(np.isnan(array).any() for array in arrays if is_inexact(array))


def default_rtol(array: Array) -> float:
    return _DEFAULT_RTOL.get(array.dtype.name) or float(ml_dtypes.finfo(array.dtype).eps)


def widen(array: Array) -> Array:
    """The same values in a type in which their differences are computed safely."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def in_blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Flat parts of arrays of one size. Even empty ones have one part."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size or 1, BLOCK):
        yield [array[start : start + BLOCK] for array in flat]


def largest_magnitude(array: Array) -> float:
    """The largest finite magnitude in a floating-point array, else 0."""
    if not is_inexact(array):
        return 0.0
    if array.size > BLOCK:
        return max(largest_magnitude(block) for [block] in in_blocks(array))
    magnitudes = np.abs(array if array.dtype.kind in "fc" else array.astype(np.float32))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def ordinary(array: Array) -> float:
    """The median magnitude, in which a value that is not finite counts as 0."""
    some = array.flat[:: array.size // _ENOUGH_FOR_A_MEDIAN + 1]
    return float(np.median(np.abs(np.nan_to_num(widen(some), nan=0, posinf=0, neginf=0))))


def largest_error(expected: Array, actual: Array) -> float:
    """The largest finite difference between two floating-point arrays of one shape, else 0."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype) or not is_inexact(expected):
        return 0.0
    with np.errstate(all="ignore"):
        return max(largest_magnitude(one - other) for one, other in in_blocks(expected, actual))


def distance(first: Array, second: Array) -> Array:
    """Flat, and NaN where either is not finite or is text: no rounding explains those."""
    if first.dtype == object:
        return np.full(first.size, np.nan)
    with np.errstate(all="ignore"):
        apart = np.abs(widen(first).reshape(-1) - widen(second).reshape(-1))
    return np.where(np.isfinite(apart), apart, np.nan)


@dataclass(frozen=True)
class Tolerance:
    """The caller's `rtol` and `atol`; one that is None follows from the output."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (
                isinstance(value, numbers.Real) and 0 <= value < math.inf
            ):
                raise UsageError(f"{name} must be a finite number, 0 or more, not {value!r}")

    @property
    def binding(self) -> bool:
        """A tolerance that the caller chose is not stretched to forgive rounding."""
        return self.rtol is not None or self.atol is not None

    def magnified(self, factor: float) -> Tolerance:
        """For inputs that are `factor` times as large as those that the caller chose it for."""
        atol = self.atol if self.atol is not None else self.rtol and self.rtol / _RTOL_PER_ATOL
        if atol is None or factor == 1:
            return self
        return Tolerance(self.rtol, min(atol * factor, sys.float_info.max))

    def bounds(self, expected: Array, usual_magnitude: float = 0.0) -> tuple[float, float]:
        """The rtol and atol for one output. Integers and booleans are exact."""
        if not is_inexact(expected):
            return 0.0, 0.0
        rtol = default_rtol(expected) if self.rtol is None else self.rtol
        if self.atol is not None:
            return rtol, self.atol
        # Scaled down so that tiny outputs are really compared. All zeros tell no scale.
        magnitude = max(largest_magnitude(expected), usual_magnitude) or 1.0
        return rtol, rtol / _RTOL_PER_ATOL * min(magnitude, 1.0)
