"""Where accuracy goes: the error that each layer adds to what it is given.

Errors pass from layer to layer, so the first value that differs says little once every layer
rounds. Here the reference is run with each result replaced by the graph's own. Each layer then
gets the input that it has in the graph, and whatever still differs is its own doing.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxconform.core.layers import LayerError
from onnxconform.core.metrics import decibels
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.diagnosis.counterparts import MASKED
from onnxconform.graph.origins import name_of
from onnxconform.graph.reading import operator_of
from onnxconform.verifier.references import Layer, Reference
from onnxconform.verifier.trace import Trace, TracedValue

# Behind a layer that is far off, values can be paired only once its result has been replaced.
_ROUNDS = 3
_SKETCH_LENGTH = 4096
# Two values are unrelated if their difference is this long, as a share of the longer one.
_UNRELATED = 0.9
# One huge channel would hide what its scale does to the others, so none counts for more than
# this many times the energy of the median one.
_HEAVIEST_CHANNEL = 100


class _Result(NamedTuple):
    """One that the reference has computed."""

    layer: Layer
    array: Array


class _Twin(NamedTuple):
    """A value of the graph, as real numbers."""

    array: Array
    value: TracedValue
    requantizes: TracedValue | None = None
    """The value of which it is only the quantized form."""


def rank_layers(
    reference: Reference, inputs: NamedValues, graph: Trace, mask: Array | None
) -> list[LayerError]:
    """The worst first. `mask` has the positions that count, in values with those leading axes."""
    twins = list(_twins(graph))
    pairs: dict[int, _Twin] = {}
    results = _run(reference, inputs, pairs)
    for _ in range(_ROUNDS):
        found = _paired(results, twins)
        if found.keys() <= pairs.keys():
            break
        pairs = found | pairs
        results = _run(reference, inputs, pairs)
    rows: dict[str, LayerError] = {}
    makers: dict[TracedValue | None, str] = {}
    for number, twin in sorted(pairs.items()):
        if number in results:
            # Where a ReLU is folded into a layer's quantization, the error is that layer's.
            layer = makers.get(twin.requantizes) or _fused_layer(number, results, pairs).name
            makers[twin.value] = layer
            row = LayerError(layer, *_error(results[number].array, twin.array, mask), _node(twin))
            rows[layer] = min(row, rows.get(layer, row), key=lambda each: each.sqnr_db)
    return sorted(rows.values(), key=lambda row: row.sqnr_db)


def _run(
    reference: Reference, inputs: NamedValues, pairs: Mapping[int, _Twin]
) -> dict[int, _Result]:
    """By their order of coming, the results; a value that is only passed on is left out."""
    results: dict[int, _Result] = {}
    seen: set[bytes] = set()
    count = 0

    def visit(layer: Layer, array: Array) -> Array | None:
        nonlocal count
        count += 1
        if (digest := _digest(array)) in seen or array.dtype.kind == "c":
            return None
        seen.add(digest)
        results[count] = _Result(layer, array)
        twin = pairs.get(count)
        if twin is None or twin.array.size != array.size:
            return None
        own = twin.array.reshape(array.shape).astype(array.dtype)
        own = np.where(_is_ordinary(array) & np.isfinite(own), own, array)
        seen.add(_digest(own))
        return own

    reference.run_by_layer(inputs, visit)
    return results


def _fused_layer(number: int, results: Mapping[int, _Result], pairs: Container[int]) -> Layer:
    """Where the graph has one value for a layer with weights and what follows it, that layer."""
    size = results[number].array.size
    for earlier in (n for n in reversed(results) if n <= number):
        if (earlier != number and earlier in pairs) or results[earlier].array.size != size:
            break
        if results[earlier].layer.has_weights:
            return results[earlier].layer
    return results[number].layer


def _twins(graph: Trace) -> Iterator[_Twin]:
    for value in graph.values:
        node, array = value.node, value.array
        if not value.is_data or array is None:
            continue
        if is_inexact(array) and array.dtype.kind != "c":
            is_dequantized = node is not None and node.op_type == "DequantizeLinear"
            yield _Twin(
                array, value, _before_quantization(value.parents[0]) if is_dequantized else None
            )
        if node is not None and node.op_type.startswith(("QLinear", "QGemm")):
            yield from _dequantized_operands(value)


def _before_quantization(value: TracedValue) -> TracedValue | None:
    return value.parents[0] if value.node and value.node.op_type == "QuantizeLinear" else None


def _dequantized_operands(value: TracedValue) -> Iterator[_Twin]:
    """Between two integer operators there is no float, but each operand has a scale and a zero."""
    for operand, scale, zero in zip(*(value.operands[n:] for n in range(3)), strict=False):
        if not (operand and scale and zero and operand.is_data):
            continue
        codes, step, offset = operand.array, scale.array, zero.array
        if codes is None or step is None or offset is None:
            continue
        if not is_inexact(codes) and step.size == offset.size == 1:
            real = (codes.astype(np.float32) - offset.item()) * step.item()
            yield _Twin(real, operand, _before_quantization(operand))


def _paired(results: Mapping[int, _Result], twins: Sequence[_Twin]) -> dict[int, _Twin]:
    """Each twin goes to the result that it is nearest to, and each result takes its nearest.

    So a result that the graph has fused away, such as a convolution's before its batch norm,
    gets none.
    """
    numbers: defaultdict[int, list[int]] = defaultdict(list)
    for number, result in results.items():
        numbers[result.array.size].append(number)
    sketches = {
        size: np.stack([_sketch(results[number].array) for number in group])
        for size, group in numbers.items()
    }
    claims: defaultdict[int, list[tuple[float, _Twin]]] = defaultdict(list)
    for twin in twins:
        if twin.array.size in sketches:
            sketch = _sketch(twin.array)
            others = np.where(np.isfinite(sketch), sketches[twin.array.size], 0)  # It overflowed.
            others, sketch = (np.where(_is_ordinary(x), x, 0) for x in (others, sketch))
            lengths = np.maximum(np.linalg.norm(others, axis=1), np.linalg.norm(sketch))
            with np.errstate(all="ignore"):
                apart = np.nan_to_num(np.linalg.norm(others - sketch, axis=1) / lengths, nan=1)
            if apart.min() < _UNRELATED:
                claims[numbers[twin.array.size][apart.argmin()]].append((apart.min(), twin))
    return {number: _chosen(claimants) for number, claimants in claims.items()}


def _chosen(claimants: Sequence[tuple[float, _Twin]]) -> _Twin:
    """Quantizing a layer's result is part of that layer."""
    _, nearest = min(claimants, key=lambda claim: claim[0])
    return next((twin for _, twin in claimants if twin.requantizes is nearest.value), nearest)


def _error(expected: Array, actual: Array, mask: Array | None) -> tuple[float, float]:
    """The SQNR and the largest error."""
    wanted, got = widen(expected), widen(actual).reshape(expected.shape)
    counts = _is_ordinary(wanted)
    if mask is not None and wanted.shape[: mask.ndim] == mask.shape:
        counts[~mask] = False
    with np.errstate(all="ignore"):
        errors = np.abs(np.where(counts, got - wanted, 0))
    if not np.isfinite(errors).all():
        return -math.inf, math.inf
    signal, noise = np.atleast_2d(np.where(counts, wanted, 0) ** 2, errors**2)
    channels = 1 if signal.ndim > 3 else signal.ndim - 1  # As in images, and in all else.
    return _sqnr_by_channel(signal, noise, channels), float(errors.max(initial=0))


def _sqnr_by_channel(signal: Array, noise: Array, axis: int) -> float:
    others = tuple(n for n in range(signal.ndim) if n != axis)
    signal, noise = signal.sum(others), noise.sum(others)
    heaviest = _HEAVIEST_CHANNEL * np.median(signal[signal > 0]) if signal.any() else 1
    weights = heaviest / np.maximum(signal, heaviest)
    return decibels(float(signal @ weights), float(noise @ weights))


def _is_ordinary(array: Array) -> Array:
    """Not a score that attention has masked, for which each precision has a number of its own."""
    return np.asarray(np.isfinite(array) & (array > MASKED))


def _sketch(array: Array) -> Array:
    flat = array.reshape(-1)
    if flat.size > _SKETCH_LENGTH:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SKETCH_LENGTH)]
    return widen(flat)


def _digest(array: Array) -> bytes:
    return hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()


def _node(twin: _Twin) -> str:
    node = (twin.requantizes or twin.value).node
    return f"{name_of(node)} ({operator_of(node)})" if node else ""
