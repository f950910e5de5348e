"""Telling rounding from error, for the elements of an output that are out of tolerance."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from onnxconform.core.compare import Miss, Output
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, default_rtol, is_inexact, widen
from onnxconform.graph.reading import scalar_constants
from onnxconform.verifier.nudging import at_threshold, nudged
from onnxconform.verifier.references import Reference

# ONNX may be this many times as far from the float64 result as the reference is.
_FLOAT64_FACTOR = 4
# ONNX may be this many times as far from the reference as nudging moves the reference.
_NUDGE_FACTOR = 2
_MOST_NUDGES = 32
# Rounding is soon explained. If this many nudges leave much, the rest would be wasted.
_NUDGES_BEFORE_GIVING_UP = 6


class Rounding:
    """How far rounding moves each element of one sample's outputs, measured as it is needed."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._exact: list[Array] | None = None
        """The outputs in float64; empty if the reference cannot run in it."""
        self._spread: list[Array] = []
        self._nudges = 0

    def unexplained(
        self, sample: Sample, model: onnx.ModelProto, misses: Sequence[Miss]
    ) -> list[Miss]:
        """Those of the misses that rounding does not explain."""
        thresholds = [float(c) for c in scalar_constants(model) if is_inexact(c) and c.imag == 0]
        thresholds = [value for value in thresholds if not (value * 16).is_integer()]
        if self._exact is None:
            if not self._reference.repeats(sample, seeds=(1, 2)):
                return list(misses)  # Or its randomness would pass for noise.
            self._exact = self._in_float64(sample, thresholds)
        left = _nonempty([_beyond_float64(sample, self._exact, miss) for miss in misses])
        hopeless = max(16, _count(misses) // 10)
        while True:
            if spread := self._spread:
                left = _nonempty([_beyond_spread(miss, spread[miss.output_index]) for miss in left])
            if not left or self._nudges >= _MOST_NUDGES:
                return left
            if self._nudges >= _NUDGES_BEFORE_GIVING_UP and _count(left) >= hopeless:
                return left
            self._nudge_again(sample, thresholds)

    def _in_float64(self, sample: Sample, thresholds: Sequence[float]) -> list[Array]:
        # An input equal to the graph's 0.3 is no longer equal to Python's once it is widened, and
        # the jump that follows would be taken for the reference's rounding.
        arrays = (x for x in sample.inputs.values() if isinstance(x, np.ndarray))
        floats = (x for x in arrays if is_inexact(x) and x.dtype.kind != "c")
        if any(at_threshold(x, thresholds).any() for x in floats):
            return []
        return _varied_run(sample, self._reference.run_in_float64)

    def _nudge_again(self, sample: Sample, thresholds: Sequence[float]) -> None:
        nudge = functools.partial(nudged, attempt=self._nudges, thresholds=thresholds)
        self._nudges += 1
        if outputs := _varied_run(sample, lambda inputs: self._reference.run_nudged(inputs, nudge)):
            pairs = zip(outputs, sample.expected, strict=True)
            moves = [_distance(new, old.value) for new, old in pairs]
            self._spread = list(map(np.fmax, moves, self._spread or moves))


def _varied_run(sample: Sample, run: Callable[[NamedValues], list[Output]]) -> list[Array]:
    """Flat outputs; none if the reference cannot run so, or then gives other shapes."""
    try:
        outputs = run(sample.inputs)
    except Exception:  # Nothing is excused then, so the miss is reported.
        return []
    if [out.value.shape for out in outputs] != [out.value.shape for out in sample.expected]:
        return []
    return [output.value.reshape(-1) for output in outputs]


def _beyond_float64(sample: Sample, in_float64: Sequence[Array], miss: Miss) -> Miss:
    usual = sample.expected[miss.output_index].value
    if not in_float64 or not is_inexact(usual):
        return miss
    exact = in_float64[miss.output_index]
    own_error = np.nan_to_num(_distance(exact, usual), nan=0)
    # It may be exact at one element by luck, so its error elsewhere counts too; but never for
    # more than an ordinary element's tolerance, or a huge or unstable one would excuse the rest.
    ordinary = np.median(np.abs(np.nan_to_num(widen(usual), nan=0, posinf=0, neginf=0)))
    elsewhere = min(_FLOAT64_FACTOR * own_error.max(), default_rtol(usual) * ordinary)
    allowed = np.maximum(_FLOAT64_FACTOR * own_error[miss.where], elsewhere)
    return miss.only(~(_distance(exact[miss.where], miss.actual) <= allowed))


def _beyond_spread(miss: Miss, spread: Array) -> Miss:
    allowed = _NUDGE_FACTOR * spread[miss.where]
    return miss.only(~((_distance(miss.actual, miss.expected) <= allowed) & (allowed > 0)))


def _distance(first: Array, second: Array) -> Array:
    """Flat, and NaN where either is not finite or is text: no rounding explains those."""
    if first.dtype == object:
        return np.full(first.size, np.nan)
    with np.errstate(all="ignore"):
        distance = np.abs(widen(first).reshape(-1) - widen(second).reshape(-1))
    return np.where(np.isfinite(distance), distance, np.nan)


def _nonempty(misses: Sequence[Miss]) -> list[Miss]:
    return [miss for miss in misses if miss.where.size]


def _count(misses: Sequence[Miss]) -> int:
    return sum(miss.where.size for miss in misses)
