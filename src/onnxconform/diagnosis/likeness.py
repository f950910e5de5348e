"""Whether two runtimes, or two graphs, fail in the same way."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from onnxconform.core.accuracy import MetricSums
from onnxconform.core.compare import Output, agree
from onnxconform.core.failure import Failure
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.core.verdicts import Verdict

ORDER = 10
"""Errors that are within this factor of each other are of one size."""


def relative_error(own: Failure, expected: Sequence[Output], other: Sequence[Array]) -> float:
    """The other run's error in the failed output, as a multiple of its own; else NaN."""
    if own.kind != "values" or own.actual is None or len(other) != len(expected):
        return math.nan
    position = own.position
    first, second = (
        MetricSums.of(expected[position], run[position]) for run in (own.actual, other)
    )
    return second.rms_error / first.rms_error if first and second and first.rms_error else math.nan


def are_alike(own: Failure, other: Failure | None, is_in_float16: bool = False) -> bool:
    """The same wrong values, dtype or shape; or an error where there was an error."""
    if other is None or other.verdict is not own.verdict:
        return False
    if own.verdict is not Verdict.MISMATCH:
        return True
    if own.kind == "values":
        are_equal = agree(_compared(own), _compared(other))
        factor = ORDER if is_in_float16 else ORDER**2
        return are_equal or _shares_the_error(own, other, factor) or _shares_infinities(own, other)
    return own.signature == other.signature and _wrong_form(own) == _wrong_form(other)


def _compared(failure: Failure) -> list[Array]:
    pairs = zip(
        failure.sample.expected if failure.sample else (), failure.actual or (), strict=False
    )
    return [got for output, got in pairs if output.is_compared]


def _shares_the_error(own: Failure, other: Failure, factor: float) -> bool:
    """Deep in a model, runtimes round beyond the tolerance, but far below a fault's error."""
    if own.signature != other.signature or not (own.sample and own.actual and other.actual):
        return False
    expected, got = own.sample.expected[own.position], own.actual[own.position]
    error = MetricSums.of(expected, got)
    apart = MetricSums.of(dataclasses.replace(expected, value=got), other.actual[own.position])
    return bool(error and apart and factor * apart.rms_error < error.rms_error < math.inf)


def _shares_infinities(own: Failure, other: Failure) -> bool:
    """Whether the other only overflows, and where `own` does, which may just overflow sooner."""
    if other.kind != "values" or own.actual is None or not other.misses:
        return False
    return all(
        is_inexact(miss.actual)
        and not np.isfinite(miss.actual).any()
        and agree([miss.actual], [own.actual[miss.output_index].reshape(-1)[miss.where]])
        for miss in other.misses
    )


def _wrong_form(failure: Failure) -> object:
    """The count, dtype or shape that the backend gave."""
    assert failure.actual is not None
    if failure.kind == "count":
        return len(failure.actual)
    return getattr(failure.actual[failure.position], failure.kind)
