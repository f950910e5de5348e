"""Pairing the values of two runs by what they hold, since names do not survive an optimizer."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import (
    Array,
    default_rtol,
    in_blocks,
    is_inexact,
    largest_magnitude,
    widen,
)
from onnxconform.verifier.references import Layer
from onnxconform.verifier.trace import Trace, TracedValue

_REACH = 64
# Beside a masked score of attention, no other element would count.
_LARGEST = 1e4
# Two values this far apart, as a share of the largest element, are unrelated.
_UNRELATED = 0.5
# Right values stay within this many units in the last place of the largest element.
_NOISE_ULPS = 64
# The first wrong value may be this many times closer to right than the output that it spoils.
_AMPLIFICATION = 100
_SKETCH_LENGTH = 32
# Attention fills what it masks with -10000 or less, beside which any error would look small.
MASKED = -9000
_TWIN_SKETCH_LENGTH = 4096
# Two values are unrelated if their difference is this long, as a share of the longer one.
_TWIN_UNRELATED = 0.9


class Shortlist:
    """A value that is right sums to about the same, and a wrong one comes about as far in."""

    def __init__(self, sketches: Array) -> None:
        """A row for each value of one form, in the order in which they were computed."""
        self._count = len(sketches)
        self._weights = np.random.default_rng(0).uniform(-1, 1, sketches.shape[1])
        sums = self._sum(sketches)
        self._by_sum = np.argsort(sums, kind="stable")
        self._sums = sums[self._by_sum]

    def rows_for(self, sketch: Array, progress: float) -> Array:
        """`progress` is the share of its own side's values of that form that came before it."""
        if self._count <= 4 * _REACH:
            return np.arange(self._count)
        similar = self._around(int(np.searchsorted(self._sums, self._sum(sketch))))
        as_far_in = self._around(int(progress * self._count))
        return np.sort(np.concatenate([self._by_sum[similar], as_far_in]))

    def _around(self, middle: int) -> Array:
        return np.arange(max(middle - _REACH, 0), min(middle + _REACH, self._count))

    def _sum(self, sketches: Array) -> Array:
        bounded = np.nan_to_num(sketches.real).clip(-_LARGEST, _LARGEST)
        return np.asarray((bounded * self._weights).sum(axis=-1))


class Nearest(NamedTuple):
    value: TracedValue | None
    """None if the other side has no value of this dtype and shape."""
    distance: float = math.inf


class Counterparts:
    """For each value of one trace, the nearest of another's; and so where the first goes wrong."""

    def __init__(self, own: Trace, other: Trace, output_error: float) -> None:
        """`output_error` is the `distance` of the wrong output from the right one."""
        self._own = own
        self._output_error = output_error
        self._others = _by_form(other)
        self._progress = {
            value: number / len(group)
            for group in _by_form(own).values()
            for number, value in enumerate(group)
        }
        self._sketches = functools.cache(self._sketches_of)
        self.nearest = functools.cache(self._nearest)

    def has_counterpart(self, value: TracedValue) -> bool:
        array = value.array
        return array is not None and self.nearest(value).distance <= self._allowance(array)

    def is_near_miss(self, value: TracedValue) -> bool:
        """Whether the other side has what is plainly this value, but wrong."""
        nearest = self.nearest(value)
        is_near = nearest.distance < _UNRELATED and nearest.value not in self._taken
        return is_near and not self.has_counterpart(value)

    def suspects(self, wrong_outputs: Collection[TracedValue]) -> list[TracedValue]:
        """In order, the values without a counterpart that lead to these outputs.

        A value may lack one only because the other side fused it away. That shows when something
        computed from it has a counterpart again, and it is then no suspect.
        """
        leads_there = set(wrong_outputs)
        cleared: set[TracedValue] = set()
        found = []
        for value in reversed(self._own.values):
            is_output = value in wrong_outputs
            is_right = not is_output and self.has_counterpart(value)
            if value.is_data and (value in cleared or (is_right and _is_telling(value))):
                cleared.update(value.parents)
            if value not in leads_there or not value.is_computed:
                continue
            if is_output or self._could_carry_the_error(value):
                leads_there.update(value.parents)
            if is_output or self.is_near_miss(value) or not (is_right or value in cleared):
                found.append(value)
        return found[::-1]

    @functools.cached_property
    def _taken(self) -> set[TracedValue | None]:
        """The other side's values that are some value's counterpart."""
        return {self.nearest(value).value for value in self._own.values if self._is_exact(value)}

    def _is_exact(self, value: TracedValue) -> bool:
        return value.array is not None and self.nearest(value).distance <= _noise(value.array)

    def _could_carry_the_error(self, value: TracedValue) -> bool:
        """An error may shrink to mere noise beside a large residual, and then grow again."""
        least = self._output_error / _AMPLIFICATION
        return not self._is_exact(value) or self.nearest(value).distance > least

    def _allowance(self, array: Array) -> float:
        if not is_inexact(array):
            return 0.0
        return min(default_rtol(array), max(_noise(array), self._output_error / _AMPLIFICATION))

    def _nearest(self, value: TracedValue) -> Nearest:
        array = value.array
        if array is None or not (alike := self._others.get(_form(array))):
            return Nearest(None)
        # A few elements of each give a least distance, which rules most of them out at once.
        sketch, (sketches, shortlist) = _sketch(array), self._sketches(_form(array))
        rows = shortlist.rows_for(sketch, self._progress.get(value, 0))
        with np.errstate(all="ignore"):
            gaps = np.abs(sketches[rows] - sketch)
            gaps = (
                gaps / np.maximum(np.abs(sketch), _scale(array)) if is_inexact(array) else gaps > 0
            )
        least = gaps.max(axis=1, initial=0)
        best = Nearest(alike[rows[least.argmin()]])
        for position in np.argsort(least, kind="stable"):
            if least[position] >= min(best.distance, _UNRELATED):
                break
            candidate = alike[rows[position]]
            assert candidate.array is not None
            if (apart := distance(array, candidate.array)) < best.distance:
                best = Nearest(candidate, apart)
            if best.distance <= _noise(array):
                break
        return best

    def _sketches_of(self, form: object) -> tuple[Array, Shortlist]:
        arrays = (value.array for value in self._others[form])
        sketches = np.stack([_sketch(array) for array in arrays if array is not None])
        return sketches, Shortlist(sketches)


def distance(first: Array, second: Array) -> float:
    """The largest difference, as a share of the first's largest element."""
    if _form(first) != _form(second):
        return math.inf
    if not is_inexact(first):
        return 0.0 if np.array_equal(first, second) else math.inf
    scale = _scale(first)
    return max(_distance(widen(x), widen(y), scale) for x, y in in_blocks(first, second))


def _distance(first: Array, second: Array, scale: float) -> float:
    finite = np.isfinite(first) & np.isfinite(second)
    if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return math.inf
    with np.errstate(all="ignore"):
        gaps = np.abs(first - second) / np.maximum(np.abs(first), scale)
    return float(np.max(gaps, initial=0, where=finite))


def behind(value: TracedValue, among: Iterable[TracedValue]) -> list[TracedValue]:
    """Those of `among`, which is in order, that lead to `value` by way of each other."""
    wanted, found = {value}, []
    for candidate in reversed(list(among)):
        if candidate in wanted:
            found.append(candidate)
            wanted.update(candidate.parents)
    return found[::-1]


def _by_form(trace: Trace) -> dict[object, list[TracedValue]]:
    groups: defaultdict[object, list[TracedValue]] = defaultdict(list)
    for value in trace.values:
        if value.array is not None:
            groups[_form(value.array)].append(value)
    return groups


def _noise(array: Array) -> float:
    if not is_inexact(array):
        return 0.0
    return min(default_rtol(array), _NOISE_ULPS * float(ml_dtypes.finfo(array.dtype).eps))


def _scale(array: Array) -> float:
    with np.errstate(all="ignore"):
        return max(largest_magnitude(x[x.real > MASKED]) for [x] in in_blocks(array)) or 1


def _form(array: Array) -> object:
    return array.dtype, array.shape


def _sketch(array: Array) -> Array:
    if array.dtype == object or not array.size:
        return np.zeros(0)
    spread = np.linspace(0, array.size - 1, _SKETCH_LENGTH).astype(int)
    return np.nan_to_num(widen(array.flat[spread]), nan=0, posinf=0, neginf=0)


def _is_telling(value: TracedValue) -> bool:
    """Zeros, masks and indices come out right from many a wrong input."""
    array = value.array
    return array is not None and is_inexact(array) and len(np.unique(_sketch(array))) > 2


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
        sketches = _ordinary(np.stack([_twin_sketch(results[number].array) for number in group]))
        shortlist = Shortlist(sketches)
        for place, twin in enumerate(by_size[size]):
            sketch = _twin_sketch(twin.array)
            rows = shortlist.rows_for(_ordinary(sketch), place / len(by_size[size]))
            apart = _distances(sketches[rows], sketch)
            if apart.min() < _TWIN_UNRELATED:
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


def _twin_sketch(array: Array) -> Array:
    flat = array.reshape(-1)
    if flat.size > _TWIN_SKETCH_LENGTH:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_TWIN_SKETCH_LENGTH)]
    return widen(flat)
