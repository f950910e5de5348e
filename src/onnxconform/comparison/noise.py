"""What rounding and ties alone can do: a nudge to the values, and the spread of an output."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxconform.core.compare import Miss, agree, by_output, differing, nonempty
from onnxconform.core.tolerance import Array, Tolerance, distance, in_blocks, is_inexact, widen
from onnxconform.graph.reading import scalar_constants

# Weights are large, and a block of this size stays in the cache.
_BLOCK = 1 << 15
_FINEST = 127
_ULPS = 4
# An approximation may err to one side for all values, as a sigmoid does that reaches 0 early.
_ONE_SIDED = (4, 5)
# ONNX may be this many times as far from the reference as the furthest of the runs is.
_FACTOR = 2
# And it may have this many times as many rows more or fewer.
_ROWS_FACTOR = 2


class Choice(NamedTuple):
    """The positions that an operator such as `topk` or `argmax` chose along one axis."""

    among: Array
    axis: int
    indices: Array

    def values_at(self, indices: Array) -> Array:
        """Flat, and NaN for an index that is out of range or is taken twice."""
        indices = indices.reshape(self.indices.shape).astype(np.int64)
        is_valid = (indices >= 0) & (indices < self.among.shape[self.axis])
        order = indices.argsort(self.axis)
        steps = np.diff(np.take_along_axis(indices, order, self.axis), axis=self.axis, prepend=-1)
        is_valid &= np.take_along_axis(steps != 0, order.argsort(self.axis), self.axis)
        values = np.take_along_axis(self.among, np.where(is_valid, indices, 0), self.axis)
        # Equal infinities are a tie like any other, and so are NaNs, which sort last.
        values = np.nan_to_num(widen(values), nan=1e301, posinf=1e300, neginf=-1e300)
        return np.where(is_valid, values, np.nan).reshape(-1)


class Origin(NamedTuple):
    """The node that has computed a value. An input or a weight has neither."""

    operator: str = ""
    operands: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Nudge:
    """One way of rounding otherwise. Attempts 2k and 2k + 1 are opposite."""

    attempt: int
    thresholds: Sequence[float] = ()
    """Numbers that values may be compared with."""
    widens_halves: bool = False
    """Whether 16-bit floats are kept in float32 instead, as many runtimes keep them."""

    def __call__(self, array: Array) -> Array:
        """Each value moved by a few units in the last place.

        Exact ties survive, so that a wrong rule for them cannot pass for rounding: the move depends
        only on the value, and round numbers and the thresholds stay where they are.
        """
        if array.dtype.kind == "c":
            return self(np.stack([array.real, array.imag], -1)).view(array.dtype)[..., 0]
        if not is_inexact(array) or array.itemsize == 1:
            return array
        result = np.copy(array)
        flat = result.ravel(order="K")
        for start in range(0, flat.size, _BLOCK):
            self._move(flat[start : start + _BLOCK])
        return result

    def noise(self, keys: Array) -> Array:
        """Between -1 and 1, and equal where the keys are."""
        if self.attempt in _ONE_SIDED:
            return np.full(keys.shape, (-1) ** self.attempt, np.float32)
        bits = np.ascontiguousarray(keys).view(f"i{keys.itemsize}")
        return self._steps(bits, _FINEST) / np.float32(_FINEST)

    def _steps(self, bits: Array, reach: int) -> Array:
        multiplier = zlib.crc32(bytes([self.attempt // 2])) | 1 << 31 | 1
        scrambled = (bits.astype(np.int64) * multiplier) >> 24
        choices = 2 * reach + 1
        steps = scrambled - scrambled // choices * choices - reach  # Far quicker than `%`.
        return np.asarray(steps.astype(np.int8) * (-1) ** self.attempt)

    def _move(self, values: Array) -> None:
        integer = np.dtype(f"i{values.itemsize}")
        with np.errstate(all="ignore"):
            magnitude = np.abs(values)
            steps = self._steps(magnitude.view(integer), _ULPS if values.itemsize >= 4 else 1)
            moved = (values.view(integer) + steps).view(values.dtype)
            stays = is_round(magnitude) | at_threshold(values, self.thresholds)
            np.copyto(values, moved, where=~stays & np.isfinite(values) & np.isfinite(moved))


def is_round(array: Array) -> Array:
    """Where a value is a multiple of a sixteenth, and so is most likely exact."""
    with np.errstate(all="ignore"):
        sixteenths = array * 16
        return np.asarray(sixteenths - np.floor(sixteenths) == 0)


def at_threshold(array: Array, thresholds: Sequence[float]) -> Array:
    """Exporters compare 16-bit floats in float32, where the nearest to 0.3 is not equal to it."""
    array = array.astype(np.float32) if array.itemsize < 4 else array
    with np.errstate(all="ignore"):
        return np.isin(array, np.unique(np.array(thresholds)).astype(array.dtype))


def thresholds_of(model: onnx.ModelProto) -> list[float]:
    """The graph's numbers that a nudge would otherwise move."""
    numbers = (float(c.real) for c in scalar_constants(model) if is_inexact(c) and c.imag == 0)
    return [number for number in numbers if not (number * 16).is_integer()]


def moved_like(expected: Array, plain: Array, other: Array) -> Array:
    """`expected`, moved as a stand-in for the reference has moved from `plain` to `other`.

    The stand-in may be wrong. Only its movement counts, so that its error excuses nothing.
    """
    if plain.shape != expected.shape or expected.dtype == object:
        return expected
    if other.shape != expected.shape:
        return other
    jumped = np.where(differing(expected, plain), expected, other.astype(expected.dtype))
    if not is_inexact(expected):
        return jumped
    with np.errstate(all="ignore"):
        shifted = widen(expected) + (widen(other) - widen(plain))
    return np.where(np.isfinite(shifted), shifted, widen(jumped))


class Spread:
    """How far one output moves over other right runs, and so how far ONNX may be from it."""

    def __init__(
        self,
        expected: Array,
        *,
        has_open_orders: bool,
        choice: Choice | None = None,
        is_exact: bool = False,
    ) -> None:
        """`choice` is that whose indices it holds. The runs are exact if they only break ties."""
        self._expected = expected
        self._moves: Array | None = None
        self._reshaped: list[Array] = []
        """The runs that gave another shape, as when a value crosses the threshold of a filter."""
        self._was_rearranged = False
        self._kept_its_values = True
        self._open_places = None
        if has_open_orders and expected.dtype.kind not in "Oc":
            self._open_places = _OpenPlaces(expected, choice, is_exact)

    def add(self, run: Array) -> None:
        expected = self._expected
        if run.shape != expected.shape:
            self._reshaped.append(run)
            return
        if self._moves is None:
            is_narrow = is_inexact(expected) and expected.itemsize <= 4
            self._moves = np.full(expected.size, np.nan, np.float32 if is_narrow else np.float64)
        with np.errstate(over="ignore"):
            for moves, *parts in in_blocks(self._moves, run, expected):
                np.fmax(distance(*parts), moves, out=moves)
        run = run.astype(expected.dtype, copy=False)
        if self._open_places:
            self._open_places.add(run)
        if self._kept_its_values and not agree([expected], [run]):
            self._was_rearranged = True
            self._kept_its_values = _same_values(expected, run)

    def unexplained(self, misses: Sequence[Miss], actual: Array) -> list[Miss]:
        """`misses` are of this output."""
        if self._reshaped and self.explains_rows(actual):
            return []
        only_rearranges = self._was_rearranged and self._kept_its_values
        if self._moves is None or (only_rearranges and not _same_values(self._expected, actual)):
            return list(misses)
        candidates = self._open_places.admits(actual) if self._open_places else None
        left = []
        for miss in misses:
            allowed = _FACTOR * widen(self._moves[miss.where])
            is_within = (distance(miss.actual, miss.expected) <= allowed) & (allowed > 0)
            if self._open_places and candidates is not None:
                is_open = self._open_places.is_open[miss.where]
                is_within = np.where(is_open, candidates[miss.where], is_within)
            left.append(miss.only(~is_within))
        return left

    def explains_rows(self, actual: Array) -> bool:
        """Whether it has each row that all the runs have, and only rows that some run has."""
        expected, runs = self._expected, self._reshaped
        if not runs or expected.dtype == object or any(x.ndim != actual.ndim for x in runs):
            return False
        if expected.ndim != actual.ndim:
            return False
        lengths = np.array([x.shape for x in runs])
        reach = _ROWS_FACTOR * np.abs(lengths - expected.shape).max(axis=0)
        if (np.abs(np.subtract(actual.shape, expected.shape)) > reach).any():
            return False
        if np.count_nonzero(reach) > 1:
            return False
        rows = _Rows(int(reach.argmax()), expected)
        possible = np.logical_or.reduce([rows.found(actual, x) for x in (expected, *runs)])
        certain = np.logical_and.reduce([rows.found(expected, x) for x in runs])
        return bool(possible.all() and rows.found(expected, actual)[certain].all())


def beyond(
    spreads: Sequence[Spread], actual: Sequence[Array], misses: Sequence[Miss]
) -> list[Miss]:
    groups = by_output(misses).items()
    return nonempty(m for n, own in groups for m in spreads[n].unexplained(own, actual[n]))


class _OpenPlaces:
    """The elements that another order changes, and what may stand there.

    A few runs cannot put every candidate in every such place. So an index may point at any value
    that is as good as those chosen, and anything else must lie among what the runs put there.
    """

    def __init__(self, expected: Array, choice: Choice | None, is_exact: bool) -> None:
        self.is_open = np.zeros(expected.size, bool)
        self._expected, self._choice, self._is_exact = expected, choice, is_exact
        self._least, self._most, self._are_whole = math.inf, -math.inf, True
        self._widest_gap = 0.0

    def add(self, run: Array) -> None:
        moved = differing(self._expected, run).reshape(-1)
        self.is_open |= moved
        seen = np.concatenate([widen(x.reshape(-1)[moved]) for x in (self._expected, run)])
        seen = seen[np.isfinite(seen)]
        self._least, self._most = seen.min(initial=self._least), seen.max(initial=self._most)
        self._are_whole &= bool((seen == np.round(seen)).all())
        if self._choice:
            self._widest_gap = np.fmax.reduce(
                self._gaps(self._choice, run), initial=self._widest_gap
            )

    def admits(self, actual: Array) -> Array:
        """For each element of the output."""
        if choice := self._choice:
            rtol, atol = (0, 0) if self._is_exact else Tolerance().bounds(choice.among)
            slack = atol + rtol * np.abs(choice.values_at(self._expected))
            return np.asarray(self._gaps(choice, actual) <= _FACTOR * self._widest_gap + slack)
        # Whole numbers are mostly indices, of which one past the last is wrong.
        margin = 0 if self._are_whole else (_FACTOR - 1) * (self._most - self._least)
        values = widen(actual).reshape(-1)
        return np.asarray((values >= self._least - margin) & (values <= self._most + margin))

    def _gaps(self, choice: Choice, indices: Array) -> Array:
        return distance(choice.values_at(indices), choice.values_at(self._expected))


class _Rows:
    """Looks rows up by a weighted sum, since comparing each with each takes too long."""

    def __init__(self, axis: int, like: Array) -> None:
        self._axis = axis
        self._rtol, self._atol = Tolerance().bounds(like)

    def found(self, wanted: Array, among: Array) -> Array:
        """For each row of `wanted`, whether `among` has one within the tolerance."""
        rows = self._rows(wanted)
        weights = np.random.default_rng(0).uniform(1, 2, rows.shape[1])
        keys, known = rows @ weights, np.sort(self._rows(among) @ weights)
        slack = (self._atol + (self._rtol + 1e-12) * np.abs(rows)) @ weights
        first = np.searchsorted(known, keys - slack, side="left")
        return np.asarray(np.searchsorted(known, keys + slack, side="right") > first)

    def _rows(self, array: Array) -> Array:
        moved = np.moveaxis(np.nan_to_num(widen(array).real, posinf=0, neginf=0), self._axis, 0)
        return np.asarray(moved.reshape(len(moved), math.prod(moved.shape[1:])))


def _same_values(first: Array, second: Array) -> bool:
    """In any order."""
    if is_inexact(first) and first.dtype.kind not in "fc":  # NumPy cannot sort the ml_dtypes.
        first, second = first.astype(np.float32), second.astype(np.float32)
    return agree([np.sort(first, axis=None)], [np.sort(second, axis=None)])
