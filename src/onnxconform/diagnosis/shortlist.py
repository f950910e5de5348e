"""Narrowing the search for a value's counterpart, so that it is not quadratic in a long graph."""

from __future__ import annotations

import numpy as np

from onnxconform.core.tolerance import Array

_REACH = 64
# Beside a masked score of attention, no other element would count.
_LARGEST = 1e4


class Shortlist:
    """A value that is right sums to about the same, and a wrong one comes about as far in."""

    def __init__(self, sketches: Array) -> None:
        """A row for each value of one form, in the order in which they were computed."""
        self._count = len(sketches)
        self._weights = np.random.default_rng(0).uniform(-1, 1, sketches.shape[1])
        sums = self._sum(sketches)
        self._by_sum = np.argsort(sums, kind="stable")
        self._sums = sums[self._by_sum]

    def rows_for(self, sketch: Array, progress: float) -> Array:
        """`progress` is the share of its own side's values of that form that came before it."""
        if self._count <= 4 * _REACH:
            return np.arange(self._count)
        similar = self._around(int(np.searchsorted(self._sums, self._sum(sketch))))
        as_far_in = self._around(int(progress * self._count))
        return np.sort(np.concatenate([self._by_sum[similar], as_far_in]))

    def _around(self, middle: int) -> Array:
        return np.arange(max(middle - _REACH, 0), min(middle + _REACH, self._count))

    def _sum(self, sketches: Array) -> Array:
        bounded = np.nan_to_num(sketches.real).clip(-_LARGEST, _LARGEST)
        return np.asarray((bounded * self._weights).sum(axis=-1))
