"""Values that have left a tensor and are plain Python: sizes, and what `item` or `tolist` give."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

Listener = Callable[[Any, Any, bool], bool]
"""Gets the number, what it is compared with and the outcome, and returns the outcome to use."""
# An integer may be used as a size, so a stand-in for one stays within what can be allocated.
_LARGEST_INTEGER, _LARGEST_FLOAT = 1 << 17, 1e30


def _reporting(comparison: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def compare(number: _Watched, other: Any) -> Any:
        plain = number.real
        if not isinstance(other, int | float):
            return comparison(plain, other)
        return number.listener(plain, other.real, comparison(plain, other.real))

    return compare


class _Watched:
    real: Any
    listener: Listener

    __lt__, __le__ = _reporting(operator.lt), _reporting(operator.le)
    __gt__, __ge__ = _reporting(operator.gt), _reporting(operator.ge)
    __eq__, __ne__ = _reporting(operator.eq), _reporting(operator.ne)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain number."""
        return type(self.real), (self.real,)


class _Int(_Watched, int):
    pass


class _Float(_Watched, float):
    pass


def watched(number: Any, listener: Listener) -> Any:
    """A number that says what it is compared with. Booleans and complex numbers stay plain."""
    if type(number) not in (int, float):
        return number
    result = _Int(number) if type(number) is int else _Float(number)
    result.listener = listener
    return result


def rounded(value: Any) -> Hashable:
    """Without the last digits, so that noise does not count as another outcome."""
    if isinstance(value, int):
        return value
    if isinstance(value, float | complex):
        return f"{value:.4g}"
    array = np.asarray(value)
    if array.dtype.kind == "f":
        fractions, exponents = np.frexp(array)
        array = np.stack([np.round(fractions, 4), exponents])
    return zlib.crc32(array.tobytes()).to_bytes(4)


def filled_like(value: Any, number: float) -> Any:
    """A number, list or array like `value`, with all its elements as near to `number` as may be."""
    array = np.asarray(value)
    least, most = -_LARGEST_FLOAT, _LARGEST_FLOAT
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        least, most = max(limits.min, -_LARGEST_INTEGER), min(limits.max, _LARGEST_INTEGER)
    with np.errstate(all="ignore"):
        nearest = number > 0 if array.dtype == bool else min(max(number, least), most)
        filled = np.full_like(array, nearest)
    return filled if isinstance(value, np.ndarray) else filled.tolist()


def plain_arguments(values: Iterable[Any]) -> Iterator[Hashable]:
    """The numbers and strings among an operator's arguments."""
    for value in values:
        if isinstance(value, int | float):
            yield rounded(value.real)
        elif isinstance(value, str):
            yield value
        elif isinstance(value, slice):
            yield from plain_arguments((value.start, value.stop, value.step))
        elif isinstance(value, list | tuple):
            yield from plain_arguments(value)
