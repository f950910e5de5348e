"""Telling rounding from error, for the elements of an output that are out of tolerance."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import torch

from onnxconform.core.compare import Miss
from onnxconform.core.tolerance import Array, default_rtol, is_inexact, widen
from onnxconform.graph.reading import scalar_constants
from onnxconform.harness.samples import Sample
from onnxconform.pytorch.copying import Conversion
from onnxconform.pytorch.nudging import at_threshold, nudged, widened
from onnxconform.pytorch.state import default_dtype
from onnxconform.pytorch.subject import Subject

# ONNX may be this many times as far from the float64 result as eager is.
_FLOAT64_FACTOR = 4
# ONNX may be this many times as far from eager as nudging moves eager.
_NUDGE_FACTOR = 2
_MOST_NUDGES = 32
# Rounding is soon explained. If this many nudges leave much, the rest would be wasted.
_NUDGES_BEFORE_GIVING_UP = 6


def beyond_rounding(
    subject: Subject, sample: Sample, model: onnx.ModelProto, misses: Sequence[Miss]
) -> list[Miss]:
    """Those of the misses that rounding does not explain."""
    thresholds = [float(c) for c in scalar_constants(model) if is_inexact(c) and c.imag == 0]
    thresholds = [value for value in thresholds if not (value * 16).is_integer()]
    noise = sample.noise
    if noise.exact is None:
        if not subject.repeats(sample.tensors, sample.expected, seeds=(1, 2)):
            return list(misses)  # Or its randomness would pass for noise.
        noise.exact = _in_float64(subject, sample, thresholds)
    left = _nonempty([_beyond_float64(sample, miss) for miss in misses])
    hopeless = max(16, _count(misses) // 10)
    while True:
        if noise.spread:
            left = _nonempty(
                [_beyond_spread(miss, noise.spread[miss.output_index]) for miss in left]
            )
        if not left or noise.nudges >= _MOST_NUDGES:
            return left
        if noise.nudges >= _NUDGES_BEFORE_GIVING_UP and _count(left) >= hopeless:
            return left
        _nudge_again(subject, sample, thresholds)


def _in_float64(subject: Subject, sample: Sample, thresholds: Sequence[float]) -> list[Array]:
    # An input equal to the graph's 0.3 is no longer equal to Python's once it is widened, and
    # the jump that follows would be taken for eager's rounding.
    floats = (tensor for tensor in sample.tensors if tensor.is_floating_point())
    if any(at_threshold(tensor, thresholds).any() for tensor in floats):
        return []
    with default_dtype(torch.float64):
        return _varied_run(subject, sample, widened)


def _nudge_again(subject: Subject, sample: Sample, thresholds: Sequence[float]) -> None:
    noise = sample.noise
    nudge = functools.partial(nudged, attempt=noise.nudges, thresholds=thresholds)
    noise.nudges += 1
    if outputs := _varied_run(subject, sample, nudge):
        moves = [
            _distance(new, old.value) for new, old in zip(outputs, sample.expected, strict=True)
        ]
        noise.spread = list(map(np.fmax, moves, noise.spread or moves))


def _varied_run(subject: Subject, sample: Sample, convert: Conversion) -> list[Array]:
    """Flat outputs; none if the model cannot run so, or then gives other shapes."""
    try:
        outputs = subject.run(sample.tensors, convert)
    except Exception:
        return []
    if [out.value.shape for out in outputs] != [out.value.shape for out in sample.expected]:
        return []
    return [output.value.reshape(-1) for output in outputs]


def _beyond_float64(sample: Sample, miss: Miss) -> Miss:
    eager = sample.expected[miss.output_index].value
    if not sample.noise.exact or not is_inexact(eager):
        return miss
    exact = sample.noise.exact[miss.output_index]
    eager_error = np.nan_to_num(_distance(exact, eager), nan=0)
    # Eager may be exact at one element by luck, so its error elsewhere counts too; but never for
    # more than an ordinary element's tolerance, or a huge or unstable one would excuse the rest.
    ordinary = np.median(np.abs(np.nan_to_num(widen(eager), nan=0, posinf=0, neginf=0)))
    elsewhere = min(_FLOAT64_FACTOR * eager_error.max(), default_rtol(eager) * ordinary)
    allowed = np.maximum(_FLOAT64_FACTOR * eager_error[miss.where], elsewhere)
    return miss.only(~(_distance(exact[miss.where], miss.actual) <= allowed))


def _beyond_spread(miss: Miss, spread: Array) -> Miss:
    allowed = _NUDGE_FACTOR * spread[miss.where]
    return miss.only(~((_distance(miss.actual, miss.expected) <= allowed) & (allowed > 0)))


def _distance(first: Array, second: Array) -> Array:
    """Flat, and NaN where either is not finite: no rounding explains those."""
    with np.errstate(all="ignore"):
        distance = np.abs(widen(first).reshape(-1) - widen(second).reshape(-1))
    return np.where(np.isfinite(distance), distance, np.nan)


def _nonempty(misses: Sequence[Miss]) -> list[Miss]:
    return [miss for miss in misses if miss.where.size]


def _count(misses: Sequence[Miss]) -> int:
    return sum(miss.where.size for miss in misses)
