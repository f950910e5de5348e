"""Pairing a reference's results with the values of a graph that computes them less precisely."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.diagnosis.counterparts import MASKED
from onnxconform.diagnosis.shortlist import Shortlist
from onnxconform.verifier.references import Layer
from onnxconform.verifier.trace import Trace, TracedValue

_SKETCH_LENGTH = 4096
# Two values are unrelated if their difference is this long, as a share of the longer one.
_UNRELATED = 0.9


class LayerResult(NamedTuple):
    """One that the reference has computed."""

    layer: Layer
    kept: Kept

    @property
    def array(self) -> Array:
        return self.kept.array


class Twin(NamedTuple):
    """A value of the graph, as real numbers."""

    kept: Kept
    value: TracedValue
    requantizes: TracedValue | None = None
    """The value of which it is only the quantized form."""

    @property
    def array(self) -> Array:
        return self.kept.array


def twins_in(graph: Trace) -> Iterator[Twin]:
    for value in graph.values:
        if not value.is_data or (kept := value.kept) is None:
            continue
        node, array = value.node, kept.array
        if is_inexact(array) and array.dtype.kind != "c":
            is_dequantized = node is not None and node.op_type == "DequantizeLinear"
            yield Twin(
                kept, value, _before_quantization(value.parents[0]) if is_dequantized else None
            )
        if node is not None and node.op_type.startswith(("QLinear", "QGemm")):
            yield from _dequantized_operands(value)


def _before_quantization(value: TracedValue) -> TracedValue | None:
    return value.parents[0] if value.node and value.node.op_type == "QuantizeLinear" else None


def _dequantized_operands(value: TracedValue) -> Iterator[Twin]:
    """Between two integer operators there is no float, but each operand has a scale and a zero."""
    for operand, scale, zero in zip(*(value.operands[n:] for n in range(3)), strict=False):
        if not (operand and scale and zero and operand.is_data):
            continue
        codes, step, offset = operand.array, scale.array, zero.array
        if codes is None or step is None or offset is None:
            continue
        if not is_inexact(codes) and step.size == offset.size == 1:
            real = (codes.astype(np.float32) - offset.item()) * step.item()
            yield Twin(Kept(real), operand, _before_quantization(operand))


def paired(results: Mapping[int, LayerResult], twins: Sequence[Twin]) -> dict[int, Twin]:
    """Each twin goes to the result that it is nearest to, and each result takes its nearest.

    So a result that the graph has fused away, such as a convolution's before its batch norm,
    gets none.
    """
    numbers: defaultdict[int, list[int]] = defaultdict(list)
    for number, result in results.items():
        numbers[result.array.size].append(number)
    by_size: defaultdict[int, list[Twin]] = defaultdict(list)
    for twin in twins:
        by_size[twin.array.size].append(twin)
    claims: defaultdict[int, list[tuple[float, Twin]]] = defaultdict(list)
    for size, group in numbers.items():
        sketches = _ordinary(np.stack([_sketch(results[number].array) for number in group]))
        shortlist = Shortlist(sketches)
        for place, twin in enumerate(by_size[size]):
            sketch = _sketch(twin.array)
            rows = shortlist.rows_for(_ordinary(sketch), place / len(by_size[size]))
            apart = _distances(sketches[rows], sketch)
            if apart.min() < _UNRELATED:
                claims[group[rows[apart.argmin()]]].append((apart.min(), twin))
    return {number: _chosen(results[number].layer, each) for number, each in claims.items()}


def _distances(others: Array, sketch: Array) -> Array:
    """Each as a share of the longer of the two."""
    others[:, ~np.isfinite(sketch)] = 0  # It overflowed.
    sketch = _ordinary(sketch)
    lengths = np.maximum(np.linalg.norm(others, axis=1), np.linalg.norm(sketch))
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.linalg.norm(others - sketch, axis=1) / lengths, nan=1))


def _ordinary(array: Array) -> Array:
    return np.where(is_ordinary(array), array, 0)


def _chosen(layer: Layer, claimants: Sequence[tuple[float, Twin]]) -> Twin:
    """Quantizing its result is part of a layer with weights, and else part of the next layer."""
    least, nearest = min(claimants, key=lambda claim: claim[0])
    if not layer.has_weights:
        return nearest
    # Where the error is larger than the bias, the product alone may be nearer by chance.
    about_as_near = (twin for apart, twin in claimants if apart <= 2 * least)
    whole = next((twin for twin in about_as_near if _adds_a_bias(twin.value, nearest)), nearest)
    return next((twin for _, twin in claimants if twin.requantizes is whole.value), whole)


def _adds_a_bias(value: TracedValue, product: Twin) -> bool:
    is_sum = value.node is not None and value.node.op_type == "Add"
    return is_sum and [each for each in value.parents if each.is_data] == [product.value]


def is_ordinary(array: Array) -> Array:
    """Not a score that attention has masked, for which each precision has a number of its own."""
    return np.asarray(np.isfinite(array) & (array > MASKED))


def _sketch(array: Array) -> Array:
    flat = array.reshape(-1)
    if flat.size > _SKETCH_LENGTH:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SKETCH_LENGTH)]
    return widen(flat)
