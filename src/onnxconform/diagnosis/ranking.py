"""Where accuracy goes: the error that each layer adds to what it is given.

Errors pass from layer to layer, so the first value that differs says little once every layer
rounds. Here the reference is run with each result replaced by the graph's own. Each layer then
gets the input that it has in the graph, and whatever still differs is its own doing.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxconform.comparison.metrics import LOSSLESS_DB
from onnxconform.core.accuracy import decibels
from onnxconform.core.failure import Failure
from onnxconform.core.result import LayerError
from onnxconform.core.sample import NamedValues
from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.diagnosis.counterparts import MASKED, Shortlist, shortlists, sketch
from onnxconform.graph.reading import has_16_bit_floats, is_quantized
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.check import Check
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.references import INPUTS, Internals, Layer
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.trace import Trace, TracedValue, trace_of_graph

_LAYERS_SHOWN = 5
_LONGEST_TEXT = 900
# With fewer layers that lose accuracy, a graph in full precision simply has a fault.
_MANY = 3
_GROSS_DB = 20
# Behind a layer that is far off, values can be paired only once its result has been replaced.
# A pair that was made before that is a guess, which a later round may correct.
_ROUNDS = 3
_SKETCH_LENGTH = 4096
# Two values are unrelated if their difference is this long, as a share of the longer one.
_UNRELATED = 0.9
_MOST_MEASURED = 1 << 22
_LARGEST_BESIDE_THE_MEDIAN = 4
_APPLIES_WEIGHTS = re.compile(r"MatMul|Gemm|Conv|LSTM|GRU|RNN|Attention|Gather|Einsum")
_IS_QUANTIZED = re.compile(r"^Q|Quantize|Integer|NBits|Bnb4")
_QUANTIZERS_SUFFIX = re.compile(r"_(quant|Q\d|Bnb4)$")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast")


class _LayerResult(NamedTuple):
    """One that the reference has computed."""

    number: int
    """In the order of coming."""
    layer: Layer
    kept: Kept

    @property
    def array(self) -> Array:
        return self.kept.array


class _Twin(NamedTuple):
    """A value of the graph, as real numbers."""

    kept: Kept
    value: TracedValue
    requantizes: TracedValue | None = None
    """The value of which it is only the quantized form."""

    @property
    def array(self) -> Array:
        return self.kept.array


def has_reduced_precision(model: StoredModel, failure: Failure) -> bool:
    """Whether the graph computes in fewer bits than the output that failed has."""
    assert failure.sample is not None
    is_wide = failure.sample.expected[failure.position].value.itemsize > 2
    return is_quantized(model.proto) or (is_wide and has_16_bit_floats(model.proto))


def ranking_for(
    check: Check, models: Sequence[StoredModel], failure: Failure, scratch: Path
) -> tuple[LayerError, ...]:
    """Empty where the first wrong place says more. `models` are those before and after passes."""
    sample, model = failure.sample, models[-1]
    is_by_metrics = bool(check.comparator.criteria)
    is_converted = check.passes or isinstance(check.source, OnnxFile)
    if sample is None or failure.kind != "values" or not (is_converted or is_by_metrics):
        return ()
    graph = trace_of_graph(model, check.backend, check.contract.feeds(model.proto, sample.inputs))
    mask = check.expected_for(sample)[failure.position].mask
    layers = _rank_layers(check.reference.internals, sample.inputs, graph, mask)
    if check.passes and sum(row.layer != INPUTS.name for row in layers) < 2:
        # A function or a scripted model shows no layers, but its export has nodes.
        export = OnnxModel(models[0], check.backend, scratch, {}, contract=check.contract)
        layers = _rank_layers(export.internals, sample.inputs, graph, mask)
    is_expected = is_by_metrics or has_reduced_precision(model, failure)
    has_a_loss = any(row.sqnr_db < LOSSLESS_DB for row in layers)
    return tuple(layers) if (is_expected and has_a_loss) or is_lossy_all_over(layers) else ()


def is_lossy_all_over(layers: Sequence[LayerError]) -> bool:
    """As opposed to a graph with one fault, behind which layers may be paired wrongly."""
    lossy = [row for row in layers if row.sqnr_db < LOSSLESS_DB]
    return len(lossy) >= _MANY and sum(row.sqnr_db > _GROSS_DB for row in lossy) > len(lossy) / 2


def describe_ranking(layers: Sequence[LayerError]) -> str:
    """Names are there to be copied, so where they are long, fewer layers are listed."""
    head = [f"{layers[0].layer} adds the most error"]
    head += [f"nodes: {layers[0].node}"] if layers[0].node else []
    rows = [_row(layer) for layer in layers[:_LAYERS_SHOWN] if layer.sqnr_db < math.inf]
    while True:
        title = f"the worst {len(rows)} of {len(layers)} layers, by the SQNR of each alone:"
        text = "\n".join([*head, title, *rows])
        if len(text) <= _LONGEST_TEXT or len(rows) <= 1:
            return text
        rows.pop()


def _row(layer: LayerError) -> str:
    is_said = not layer.node or layer.layer.startswith(f"node {layer.node} ")
    return f"{layer.sqnr_db:7.1f} dB  {layer.layer}" + ("" if is_said else f"  {layer.node}")


def _rank_layers(
    reference: Internals, inputs: NamedValues, graph: Trace, mask: Array | None
) -> list[LayerError]:
    """The worst first. `mask` has the positions that count, in values with those leading axes."""
    results, pairs = _resynchronised(reference, inputs, list(_twins_in(graph)))
    rows: dict[str, LayerError] = {}
    makers: dict[TracedValue | None, Layer] = {}
    paired = {twin.value for number, twin in pairs.items() if number in results}
    for number, twin in sorted(pairs.items()):
        if number in results:
            # Where a ReLU is folded into a layer's quantization, the error is that layer's.
            layer = makers.get(twin.requantizes) or _fused_layer(number, results, pairs)
            makers[twin.value] = layer
            error = _error(results[number].array, twin.array, mask)
            row = LayerError(layer.name, *error, _node(layer, twin, paired))
            rows[row.layer] = min(row, rows.get(row.layer, row), key=lambda each: each.sqnr_db)
    return sorted(rows.values(), key=lambda row: row.sqnr_db)


def _resynchronised(
    reference: Internals, inputs: NamedValues, twins: Sequence[_Twin]
) -> tuple[dict[int, _LayerResult], dict[int, _Twin]]:
    """The reference's results where each earlier one is the graph's, and their twins."""
    pairs: dict[int, _Twin] = {}
    results = _run(reference, inputs, pairs)
    for _ in range(_ROUNDS):
        found = _paired(results, twins)
        if all(pairs.get(number) is twin for number, twin in found.items()):
            break
        pairs |= found
        results = _run(reference, inputs, pairs)
    return results, pairs


def _run(
    reference: Internals, inputs: NamedValues, pairs: Mapping[int, _Twin]
) -> dict[int, _LayerResult]:
    """By their order of coming, the results; a value that is only passed on is left out."""
    results: dict[int, _LayerResult] = {}
    seen: set[bytes] = set()
    count = 0

    def visit(layer: Layer, array: Array) -> Array | None:
        nonlocal count
        count += 1
        if (digest := _digest(array)) in seen or array.dtype.kind == "c":
            return None
        seen.add(digest)
        results[count] = _LayerResult(count, layer, Kept(array))
        twin = pairs.get(count)
        if twin is None or twin.array.size != array.size:
            return None
        own = twin.array.reshape(array.shape).astype(array.dtype)
        np.copyto(own, array, where=~(_is_ordinary(array) & np.isfinite(own)))
        seen.add(_digest(own))
        return own

    reference.run_by_layer(inputs, visit)
    return results


def _twins_in(graph: Trace) -> Iterator[_Twin]:
    for value in graph.values:
        if not value.is_data or (kept := value.kept) is None:
            continue
        node, array = value.node, kept.array
        if is_inexact(array) and array.dtype.kind != "c":
            is_dequantized = node is not None and node.op_type == "DequantizeLinear"
            yield _Twin(
                kept, value, _before_quantization(value.parents[0]) if is_dequantized else None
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
            yield _Twin(Kept(real), operand, _before_quantization(operand))


def _paired(results: Mapping[int, _LayerResult], twins: Sequence[_Twin]) -> dict[int, _Twin]:
    """Each twin goes to the result that it is nearest to, and each result takes its nearest.

    So a result that the graph has fused away, such as a convolution's before its batch norm,
    gets none.
    """
    claims: defaultdict[_LayerResult, list[tuple[float, _Twin]]] = defaultdict(list)
    for twin, shortlist in shortlists(twins, results.values(), np.size, _sketch):
        apart = _distances(twin, shortlist)
        if apart.min() < _UNRELATED:
            claims[shortlist.candidates[int(apart.argmin())]].append((apart.min(), twin))
    return {result.number: _chosen(result.layer, each) for result, each in claims.items()}


def _sketch(array: Array) -> Array:
    elements = sketch(array, _SKETCH_LENGTH)
    return np.where(_is_ordinary(elements), elements, 0)


def _distances(twin: _Twin, shortlist: Shortlist[_LayerResult]) -> Array:
    """The length of each difference, as a share of the longer of the two values."""
    own, others = shortlist.own_sketch, shortlist.sketches
    if (overflowed := ~np.isfinite(sketch(twin.array, _SKETCH_LENGTH))).any():
        others = np.where(overflowed, 0, others)
    lengths = np.maximum(np.linalg.norm(others, axis=1), np.linalg.norm(own))
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.linalg.norm(others - own, axis=1) / lengths, nan=1))


def _chosen(layer: Layer, claimants: Sequence[tuple[float, _Twin]]) -> _Twin:
    """Quantizing its result is part of a layer with weights, and else part of the next layer."""
    least, nearest = min(claimants, key=lambda claim: claim[0])
    if not layer.has_weights:
        return nearest
    # Where the error is larger than the bias, the product alone may be nearer by chance.
    about_as_near = (twin for apart, twin in claimants if apart <= 2 * least)
    whole = next((twin for twin in about_as_near if _adds_a_bias(twin.value, nearest)), nearest)
    return next((twin for _, twin in claimants if twin.requantizes is whole.value), whole)


def _adds_a_bias(value: TracedValue, product: _Twin) -> bool:
    is_sum = value.node is not None and value.node.op_type == "Add"
    return is_sum and [each for each in value.parents if each.is_data] == [product.value]


def _fused_layer(number: int, results: Mapping[int, _LayerResult], pairs: Container[int]) -> Layer:
    """Where the graph has one value for a layer with weights and what follows it, that layer."""
    size = results[number].array.size
    for earlier in filter(results.__contains__, range(number, 0, -1)):
        if (earlier != number and earlier in pairs) or results[earlier].array.size != size:
            break
        if results[earlier].layer.has_weights:
            return results[earlier].layer
    return results[number].layer


def _error(expected: Array, actual: Array, mask: Array | None) -> tuple[float, float]:
    """The SQNR and the largest error."""
    some, actual = _thinning(expected), actual.reshape(expected.shape)
    wanted, got = widen(expected[some]), widen(actual[some])
    counts = _is_ordinary(wanted)
    if mask is not None and expected.shape[: mask.ndim] == mask.shape:
        counts[~mask[some[: mask.ndim]]] = False
    with np.errstate(all="ignore"):
        signal, error = np.where(counts, wanted, 0), np.where(counts, got - wanted, 0)
    if not np.isfinite(error).all():
        return -math.inf, math.inf
    return _sqnr(_by_channel(signal), _by_channel(error)), float(np.abs(error).max())


def _thinning(array: Array) -> tuple[Any, ...]:
    """An index that takes all of it, or of a huge one evenly spaced slices of the longest axis."""
    if array.size <= _MOST_MEASURED:
        return (...,)
    longest, step = np.argmax(array.shape), -(-array.size // _MOST_MEASURED)
    return tuple(slice(None, None, step if axis == longest else 1) for axis in range(array.ndim))


def _sqnr(signal: Array, error: Array) -> float:
    """A few huge values would hide what their scale does to the rest, so they are scaled down.

    An outlier weight makes a whole channel huge. A transformer also has huge values at a few
    tokens, which do matter to the layers after it, so those go only half of the way.
    """
    channels = _damping(np.quantile(np.abs(signal), 0.75, axis=0))
    rows = _damping(np.linalg.norm(signal * channels, axis=1))
    weights = channels * np.sqrt(rows)[:, None]
    return decibels(*(float(((x * weights) ** 2).sum()) for x in (signal, error)))


def _damping(sizes: Array) -> Array:
    largest = _LARGEST_BESIDE_THE_MEDIAN * np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.asarray(largest / np.maximum(sizes, largest))


def _by_channel(array: Array) -> Array:
    """With a column for each channel: the second axis of images, and the last of all else."""
    channels_last = np.atleast_1d(np.moveaxis(array, 1, -1) if array.ndim > 3 else array)
    return channels_last.reshape(-1, channels_last.shape[-1])


def _is_ordinary(array: Array) -> Array:
    """Not a score that attention has masked, for which each precision has a number of its own."""
    return np.asarray(np.isfinite(array) & (array > MASKED))


def _digest(array: Array) -> bytes:
    return hashlib.sha1(array.ravel().view(np.uint8).data, usedforsecurity=False).digest()


def _node(layer: Layer, twin: _Twin, paired: Container[TracedValue]) -> str:
    """The name by which a quantizer is told to leave the layer as it is."""
    result = twin.requantizes or twin.value
    value = (layer.has_weights and _product_behind(result, paired)) or _unconverted(result)
    if (node := value.node) is None:
        return ""
    # The rest of the name is what onnxruntime looks for, with any `_MatMul` that it gave a Gemm.
    return (
        _QUANTIZERS_SUFFIX.sub("", node.name) if _IS_QUANTIZED.search(node.op_type) else node.name
    )


def _product_behind(result: TracedValue, paired: Container[TracedValue]) -> TracedValue | None:
    """The nearest value to which weights were applied, short of the results of other layers."""
    pending = [result]
    for value in pending:
        has_weights = any(each is None or not each.is_data for each in value.operands[:2])
        if value.node and has_weights and _APPLIES_WEIGHTS.search(value.node.op_type):
            return value
        pending += [x for x in value.parents if x.is_data and x not in paired and x not in pending]
    return None


def _unconverted(value: TracedValue) -> TracedValue:
    while value.node and value.node.op_type in _CONVERSIONS and value.parents:
        value = value.parents[0]
    return value
