"""How one output varies among runs that are all right, and whether another's is one like them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxconform.core.compare import Miss, agree
from onnxconform.core.tolerance import Array, Tolerance, default_rtol, in_blocks, is_inexact, widen

# ONNX may be this many times as far from the reference as the furthest of the runs is.
_FACTOR = 2


class Spread:
    def __init__(self, expected: Array, *, has_open_orders: bool) -> None:
        self._expected = expected
        self._has_open_orders = has_open_orders
        self._moves: Array | None = None
        self._reshaped: list[Array] = []
        """The runs that gave another shape, as when a value crosses the threshold of a filter."""
        self._was_rearranged = False
        self._kept_its_values = True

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
        furthest = np.fmax.reduce(self._moves, initial=0)
        rtol = default_rtol(self._expected) if is_inexact(self._expected) else 0
        left = []
        for miss in misses:
            moves = widen(self._moves[miss.where])
            if self._has_open_orders:  # A few runs cannot put every candidate in every open place.
                moves = np.where(moves > rtol * np.abs(widen(miss.expected)), furthest, moves)
            allowed = _FACTOR * moves
            is_within = (distance(miss.actual, miss.expected) <= allowed) & (allowed > 0)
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
        reach = _FACTOR * np.abs(lengths - expected.shape).max(axis=0)
        if (np.abs(np.subtract(actual.shape, expected.shape)) > reach).any():
            return False
        if np.count_nonzero(reach) > 1:
            return False
        rows = _Rows(int(reach.argmax()), expected)
        possible = np.logical_or.reduce([rows.found(actual, x) for x in (expected, *runs)])
        certain = np.logical_and.reduce([rows.found(expected, x) for x in runs])
        return bool(possible.all() and rows.found(expected, actual)[certain].all())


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


def distance(first: Array, second: Array) -> Array:
    """Flat, and NaN where either is not finite or is text: no rounding explains those."""
    if first.dtype == object:
        return np.full(first.size, np.nan)
    with np.errstate(all="ignore"):
        apart = np.abs(widen(first).reshape(-1) - widen(second).reshape(-1))
    return np.where(np.isfinite(apart), apart, np.nan)


def _same_values(first: Array, second: Array) -> bool:
    """In any order."""
    if is_inexact(first) and first.dtype.kind not in "fc":  # NumPy cannot sort the ml_dtypes.
        first, second = first.astype(np.float32), second.astype(np.float32)
    return agree([np.sort(first, axis=None)], [np.sort(second, axis=None)])
