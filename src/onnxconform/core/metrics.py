"""How close an output is to the expected one, as sums that can be pooled over many inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.tolerance import BLOCK, Array, is_inexact, widen


@dataclass(frozen=True)
class Metrics:
    """Of one output, as if its values for all the given inputs were one array."""

    max_abs: float
    """The largest absolute error. It is infinite if a NaN or an infinity is out of place."""
    cosine: float
    sqnr_db: float
    """The ratio of the expected values' energy to the errors' energy, in decibels."""
    top1: float | None
    """The share of rows whose largest value, along the last axis, is in the expected place.

    For integers and booleans it is the share of equal values. It is None where a row has only
    one floating-point value.
    """

    def __str__(self) -> str:
        stated = (f"{name} {x:.6g}" for name, x in vars(self).items() if x is not None)
        return ", ".join(stated)


@dataclass
class Tally:
    """The sums from which `Metrics` follow."""

    count: int = 0
    max_abs: float = 0.0
    expected_energy: float = 0.0
    actual_energy: float = 0.0
    error_energy: float = 0.0
    inner_product: float = 0.0
    rows: int = 0
    agreeing_rows: int = 0

    @classmethod
    def of(cls, output: Output, actual: Array) -> Tally | None:
        """None for text, where the shapes differ, and for an output that is not compared."""
        expected = output.value
        if not output.is_compared:
            return None
        if expected.shape != actual.shape or "O" in (expected.dtype.kind, actual.dtype.kind):
            return None
        tally, counts = cls(), output.counts
        width = max(expected.shape[-1], 1) if is_inexact(expected) and expected.ndim else 1
        wanted, got = expected.reshape(-1, width), actual.reshape(-1, width)
        counts = None if counts is None else counts.reshape(-1, width)
        rows_at_once = max(BLOCK // width, 1)
        with np.errstate(all="ignore"):
            for start in range(0, len(wanted), rows_at_once):
                rows = slice(start, start + rows_at_once)
                tally._add_rows(wanted[rows], got[rows], None if counts is None else counts[rows])
        return tally

    def include(self, other: Tally) -> None:
        largest = max(self.max_abs, other.max_abs)
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        self.max_abs = largest

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.error_energy / max(self.count, 1))

    @property
    def rms(self) -> float:
        """Of the expected values."""
        return math.sqrt(self.expected_energy / max(self.count, 1))

    @property
    def metrics(self) -> Metrics:
        top1 = self.agreeing_rows / self.rows if self.rows else None
        if not self.error_energy:
            return Metrics(self.max_abs, 1.0, math.inf, top1)
        if math.isnan(self.inner_product):
            return Metrics(self.max_abs, math.nan, -math.inf, top1)
        lengths = math.sqrt(self.expected_energy) * math.sqrt(self.actual_energy)
        cosine = float(np.clip(self.inner_product / lengths, -1, 1)) if lengths else 0.0
        return Metrics(
            self.max_abs, cosine, decibels(self.expected_energy, self.error_energy), top1
        )

    def _add_rows(self, expected: Array, actual: Array, counts: Array | None) -> None:
        wanted, got = widen(expected), widen(actual)
        if not is_inexact(expected):
            self._add_choices(expected == actual, counts)
        elif expected.shape[1] > 1 and expected.dtype.kind != "c":
            ranked = (x if counts is None else np.where(counts, x, -np.inf) for x in (wanted, got))
            first, second = (x.argmax(axis=1) for x in ranked)
            rows = None if counts is None else np.asarray(counts.any(axis=1))
            self._add_choices(first == second, rows)
        if counts is not None:
            wanted, got = wanted[counts], got[counts]
        self.count += wanted.size
        if not (finite := np.isfinite(wanted) & np.isfinite(got)).all():
            if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
                self.max_abs = self.error_energy = math.inf
                self.inner_product = math.nan
            wanted, got = wanted[finite], got[finite]
        errors = got - wanted
        self.max_abs = max(self.max_abs, float(np.abs(errors).max(initial=0)))
        self.expected_energy += _inner(wanted, wanted)
        self.actual_energy += _inner(got, got)
        self.error_energy += _inner(errors, errors)
        self.inner_product += _inner(wanted, got)

    def _add_choices(self, agree: Array, counts: Array | None) -> None:
        agree = agree if counts is None else agree[counts]
        self.rows += agree.size
        self.agreeing_rows += int(np.count_nonzero(agree))


def decibels(signal_energy: float, error_energy: float) -> float:
    if not error_energy:
        return math.inf
    ratio = signal_energy / error_energy
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def _inner(first: Array, second: Array) -> float:
    # Not `vdot`: BLAS would leave threads spinning on the cores that eager needs next.
    return float(np.einsum("i,i", first.ravel().conj(), second.ravel()).real)
