"""Limits on an output's metrics, for a model that is not meant to match element by element."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.metrics import Metrics
from onnxconform.core.tolerance import Array, is_inexact

_RANGES = {
    "cosine": (-1, 1, "a number from -1 to 1"),
    "sqnr_db": (-math.inf, math.inf, "a finite number"),
    "top1": (0, 1, "a share from 0 to 1"),
    "max_abs": (0, math.inf, "a finite number, 0 or more"),
}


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
