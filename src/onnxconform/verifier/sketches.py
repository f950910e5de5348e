"""The fingerprint of a mismatch, and the sketches of arrays that it is made of."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from onnxconform.core.accuracy import MetricSums
from onnxconform.core.compare import Output
from onnxconform.core.failure import Failure
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.draws import RandomNodes
from onnxconform.graph.reading import is_quantized
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays
from onnxconform.verifier.check import Check

_MOST_VALUES = 1 << 14
_MOST_OUTPUTS_NAMED = 3
_LEAST_SCALE = 1e-3
"""Unless the values are smaller too. Or right values that are mere rounding would set it."""
_COARSENESS_OF_STEPS = 30
"""A quantized value may be some steps off on another processor."""
# Beyond the asinh of any float32.
_NAN, _INFINITY = 100.0, 120.0


def fingerprint_of(failure: Failure, check: Check, model: StoredModel) -> Fingerprint | None:
    """None unless it is a mismatch. Values that another run would not give again are left out."""
    sample, actual = failure.sample, failure.actual
    if failure.verdict is not Verdict.MISMATCH or sample is None or actual is None:
        return None
    pairs = [pair for pair in zip(sample.expected, actual, strict=False) if pair[0].is_compared]
    misses = () if check.postprocess else failure.misses
    paths = {failure.output, *(sample.expected[miss.output_index].path for miss in misses)}
    wrong = [(output, got) for output, got in pairs if output.path in paths]
    data = _sketch((array, array) for array in _arrays_of(check.example))
    if RandomNodes(model).are_left_to_chance(shared=bool(check.reference.draws)):
        return Fingerprint(_described(wrong), 0.0, (), data)
    sketched = wrong if misses else pairs  # No values are compared once a shape is wrong.
    coarseness = _COARSENESS_OF_STEPS if is_quantized(model.proto) else 1
    return Fingerprint(
        _described(wrong),
        float(f"{max((_relative_error(*pair) for pair in wrong), default=0):.2g}"),
        _sketch(((got, output.value) for output, got in sketched), coarseness),
        data,
    )


def _described(wrong: Sequence[tuple[Output, Array]]) -> str:
    named = wrong[:_MOST_OUTPUTS_NAMED]
    return ", ".join(f"{output.path} {got.dtype}{list(got.shape)}" for output, got in named)


def _relative_error(output: Output, got: Array) -> float:
    sums = MetricSums.of(output, got)
    error = sums.rms_error / (sums.rms or 1) if sums else 0.0
    return math.inf if math.isnan(error) else error


def _arrays_of(example: Sample) -> list[Array]:
    return [*flat_arrays(example.inputs.values()), *(each.value for each in example.expected)]


def _sketch(arrays: Iterable[tuple[Array, Array]], coarseness: int = 1) -> tuple[float, ...]:
    """Each array comes with one that sets its scale.

    The numbers are a mean magnitude and two random projections, on a scale that is logarithmic
    for large values. So each moves by about as much as the values do, relatively, and no outlier
    drowns the others.
    """
    # NumPy promises that the stream of this generator never changes.
    weights, sums = np.random.RandomState(0), np.zeros(3)
    with np.errstate(all="ignore"):
        for array, typical in arrays:
            values = _numbers(array)
            scale = max(_size_of(_numbers(typical)), min(_size_of(values), _LEAST_SCALE)) or 1
            values = np.nan_to_num(np.arcsinh(values / scale), True, _NAN, _INFINITY, -_INFINITY)
            if values.size:
                projections = weights.standard_normal((2, values.size)) * values
                sums += np.abs(values).mean(), *projections.sum(1) / math.sqrt(values.size)
    return tuple(round(each / coarseness, 3) + 0.0 for each in sums.tolist())


def _size_of(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)] / values.size).sum())


def _numbers(array: Array) -> Array:
    """Of a large array, evenly spaced ones."""
    some = array.flat[:: array.size // _MOST_VALUES + 1]
    if some.dtype.kind in "OSU":
        return np.array([zlib.crc32(ascii(text).encode()) for text in some], np.float64)
    return (some.real + 2 * some.imag if some.dtype.kind == "c" else some).astype(np.float64)
