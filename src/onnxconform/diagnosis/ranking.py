"""Where accuracy goes: the error that each layer adds to what it is given.

Errors pass from layer to layer, so the first value that differs says little once every layer
rounds. Here the reference is run with each result replaced by the graph's own. Each layer then
gets the input that it has in the graph, and whatever still differs is its own doing.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.comparison.metrics import LOSSLESS_DB
from onnxconform.core.accuracy import decibels
from onnxconform.core.failure import Failure
from onnxconform.core.result import LayerError
from onnxconform.core.sample import NamedValues
from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import Array, widen
from onnxconform.diagnosis.counterparts import LayerResult, Twin, is_ordinary, paired, twins_in
from onnxconform.graph.origins import label_of
from onnxconform.graph.reading import has_16_bit_floats, is_quantized
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.check import Check
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.references import INPUTS, Internals, Layer
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.trace import Trace, TracedValue, trace_of_graph

_LAYERS_SHOWN = 5
# With fewer layers that lose accuracy, a graph in full precision simply has a fault.
_MANY = 3
# Behind a layer that is far off, values can be paired only once its result has been replaced.
# A pair that was made before that is a guess, which a later round may correct.
_ROUNDS = 3
_MOST_MEASURED = 1 << 22
_LARGEST_BESIDE_THE_MEDIAN = 4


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
    layers = rank_layers(check.reference.internals, sample.inputs, graph, mask)
    if check.passes and sum(row.layer != INPUTS.name for row in layers) < 2:
        # A function or a scripted model shows no layers, but its export has nodes.
        export = OnnxModel(models[0], check.backend, scratch, {}, contract=check.contract)
        layers = rank_layers(export.internals, sample.inputs, graph, mask)
    lossy = sum(row.sqnr_db < LOSSLESS_DB for row in layers)
    least = 1 if is_by_metrics or has_reduced_precision(model, failure) else _MANY
    return tuple(layers) if lossy >= least else ()


def describe_ranking(layers: Sequence[LayerError]) -> str:
    shown = [row for row in layers[:_LAYERS_SHOWN] if row.sqnr_db < math.inf]
    lines = [f"{layers[0].layer} adds the most error"]
    lines += [f"nodes: {layers[0].node}"] if layers[0].node else []
    lines.append(f"the worst {len(shown)} of {len(layers)} layers, by the SQNR of each alone:")
    return "\n".join(lines + [f"{row.sqnr_db:7.1f} dB  {row.layer}" for row in shown])


def rank_layers(
    reference: Internals, inputs: NamedValues, graph: Trace, mask: Array | None
) -> list[LayerError]:
    """The worst first. `mask` has the positions that count, in values with those leading axes."""
    results, pairs = _resynchronised(reference, inputs, list(twins_in(graph)))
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


def _resynchronised(
    reference: Internals, inputs: NamedValues, twins: Sequence[Twin]
) -> tuple[dict[int, LayerResult], dict[int, Twin]]:
    """The reference's results where each earlier one is the graph's, and their twins."""
    pairs: dict[int, Twin] = {}
    results = _run(reference, inputs, pairs)
    for _ in range(_ROUNDS):
        found = paired(results, twins)
        if all(pairs.get(number) is twin for number, twin in found.items()):
            break
        pairs |= found
        results = _run(reference, inputs, pairs)
    return results, pairs


def _run(
    reference: Internals, inputs: NamedValues, pairs: Mapping[int, Twin]
) -> dict[int, LayerResult]:
    """By their order of coming, the results; a value that is only passed on is left out."""
    results: dict[int, LayerResult] = {}
    seen: set[bytes] = set()
    count = 0

    def visit(layer: Layer, array: Array) -> Array | None:
        nonlocal count
        count += 1
        if (digest := _digest(array)) in seen or array.dtype.kind == "c":
            return None
        seen.add(digest)
        results[count] = LayerResult(layer, Kept(array))
        twin = pairs.get(count)
        if twin is None or twin.array.size != array.size:
            return None
        own = twin.array.reshape(array.shape).astype(array.dtype)
        np.copyto(own, array, where=~(is_ordinary(array) & np.isfinite(own)))
        seen.add(_digest(own))
        return own

    reference.run_by_layer(inputs, visit)
    return results


def _fused_layer(number: int, results: Mapping[int, LayerResult], pairs: Container[int]) -> Layer:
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
    counts = is_ordinary(wanted)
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


def _digest(array: Array) -> bytes:
    return hashlib.sha1(array.ravel().view(np.uint8).data, usedforsecurity=False).digest()


def _node(twin: Twin) -> str:
    node = (twin.requantizes or twin.value).node
    return label_of(node) if node else ""
