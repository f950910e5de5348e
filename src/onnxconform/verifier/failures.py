"""Choosing which of several failed inputs to report."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxconform.core.failure import Failure
from onnxconform.core.metrics import Tally
from onnxconform.core.tolerance import distance


@dataclass
class FailedInputs:
    """It keeps only the worst failure: the one with the largest error, or else the first."""

    count: int = 0
    _first: str = ""
    _worst: tuple[float, Failure] | None = None

    def add(self, failure: Failure) -> None:
        assert failure.sample is not None
        self.count += 1
        self._first = self._first or failure.sample.label
        error = _largest_error(failure)
        if self._worst is None or error > self._worst[0]:
            self._worst = error, failure

    def raise_worst(self, tried: int) -> None:
        if self._worst is None:
            return
        _, failure = self._worst
        if tried > 1:
            failure.message += f"\n{self.count} of {tried} inputs failed"
        if self.count > 1:
            failure.message += f"; this is the worst, and the first was {self._first}"
        raise failure


def _largest_error(failure: Failure) -> float:
    """Infinite where there is no number to compare."""
    if failure.kind != "values" or failure.sample is None or failure.actual is None:
        return math.inf
    if not failure.misses:
        position = failure.position
        tally = Tally.of(failure.sample.expected[position], failure.actual[position])
        return tally.max_abs if tally else math.inf
    errors = (distance(miss.expected, miss.actual) for miss in failure.misses)
    return max(float(np.nan_to_num(each, nan=math.inf, posinf=math.inf).max()) for each in errors)
