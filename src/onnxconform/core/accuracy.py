"""How close an output is to the expected one, and the limits that `Accuracy` sets on that."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.tolerance import BLOCK, Array, is_inexact, widen

_RANGES = {
    "cosine": (-1, 1, "a number from -1 to 1"),
    "sqnr_db": (-math.inf, math.inf, "a finite number"),
    "top1": (0, 1, "a share from 0 to 1"),
    "max_abs": (0, math.inf, "a finite number, 0 or more"),
}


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
class MetricSums:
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
    def of(cls, output: Output, actual: Array) -> MetricSums | None:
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

    def include(self, other: MetricSums) -> None:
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


@dataclass(frozen=True)
class Accuracy:
    """The least `cosine`, `sqnr_db` and `top1`, and the most `max_abs`, that an output may have."""

    cosine: float | None = None
    sqnr_db: float | None = None
    top1: float | None = None
    max_abs: float | None = None

    def __post_init__(self) -> None:
        if not self.limits:
            raise UsageError(f"an Accuracy needs at least one of {', '.join(_RANGES)}")
        for name, limit in self.limits.items():
            least, most, wanted = _RANGES[name]
            is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
            if not (is_number and math.isfinite(limit) and least <= limit <= most):
                raise UsageError(f"{name} must be {wanted}, not {limit!r}")
            object.__setattr__(self, name, float(limit))

    @classmethod
    def parse(cls, written: str) -> Accuracy:
        """From `cosine=0.99,sqnr_db=30`."""
        limits = {}
        for part in written.split(","):
            name, _, number = map(str.strip, part.partition("="))
            if name not in _RANGES:
                raise unknown_name("metric", name, _RANGES)
            try:
                limits[name] = float(number)
            except ValueError:
                raise UsageError(f"write a limit as {name}=NUMBER, not {part!r}") from None
        return cls(**limits)

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def for_output(self, expected: Array) -> Accuracy | None:
        """The limits that say something about such an output; None if none does."""
        limits = self.limits
        if not is_inexact(expected):
            # Token ids and labels are no signal, as the 8 or 16 bits of an image or a sound are.
            if expected.dtype == np.bool_ or expected.itemsize > 2:
                limits = {name: limits[name] for name in ("top1", "max_abs") if name in limits}
        elif expected.shape[-1:] in ((), (1,)) or expected.dtype.kind == "c":
            limits.pop("top1", None)
        return Accuracy(**limits) if limits and expected.dtype != object else None

    def shortfalls(self, metrics: Metrics) -> list[str]:
        if math.isnan(metrics.cosine):
            return ["NaN and infinities must be in the same places"]
        found = []
        for name, limit in self.limits.items():
            value, is_most = getattr(metrics, name), name == "max_abs"
            if value is not None and (value > limit if is_most else value < limit):
                found.append(
                    f"{name} {value:.8g} is {'above' if is_most else 'below'} {limit:.10g}"
                )
        return found


ANY_NUMBERS = Accuracy(cosine=-1)
"""It asks only that NaN and infinities are in their places."""
Criterion = Accuracy | Callable[[Any, Any], object]
"""What takes the place of the element-wise test for one output."""
