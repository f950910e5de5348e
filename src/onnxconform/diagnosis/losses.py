"""For a model in which many layers lose some accuracy, a ranking takes the place of a location."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from onnxconform.comparison.pool import LOSSLESS_DB
from onnxconform.core.failure import Failure
from onnxconform.core.layers import LayerError
from onnxconform.diagnosis.ranking import rank_layers
from onnxconform.graph.precision import has_16_bit_floats, is_quantized
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.case import Case
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.references import INPUTS
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.trace import trace_of_graph

_LAYERS_SHOWN = 5
# With fewer layers that lose accuracy, a graph in full precision simply has a fault.
_MANY = 3


def has_reduced_precision(model: StoredModel, failure: Failure) -> bool:
    """Whether the graph computes in fewer bits than the output that failed has."""
    assert failure.sample is not None
    is_wide = failure.sample.expected[failure.position].value.itemsize > 2
    return is_quantized(model.proto) or (is_wide and has_16_bit_floats(model.proto))


def ranking_for(
    case: Case, models: Sequence[StoredModel], failure: Failure, scratch: Path
) -> tuple[LayerError, ...]:
    """Empty where the first wrong place says more. `models` are those before and after passes."""
    sample, model = failure.sample, models[-1]
    is_by_metrics = bool(case.comparator.criteria)
    is_converted = case.passes or isinstance(case.source, OnnxFile)
    if sample is None or failure.kind != "values" or not (is_converted or is_by_metrics):
        return ()
    graph = trace_of_graph(model, case.backend, case.contract.feeds(model.proto, sample.inputs))
    mask = case.expected_for(sample)[failure.position].mask
    layers = rank_layers(case.reference, sample.inputs, graph, mask)
    if case.passes and sum(row.layer != INPUTS.name for row in layers) < 2:
        # A function or a scripted model shows no layers, but its export has nodes.
        export = OnnxModel(models[0], case.backend, scratch, {}, contract=case.contract)
        layers = rank_layers(export, sample.inputs, graph, mask)
    lossy = sum(row.sqnr_db < LOSSLESS_DB for row in layers)
    least = 1 if is_by_metrics or has_reduced_precision(model, failure) else _MANY
    return tuple(layers) if lossy >= least else ()


def describe_ranking(layers: Sequence[LayerError]) -> str:
    shown = [row for row in layers[:_LAYERS_SHOWN] if row.sqnr_db < math.inf]
    lines = [f"{layers[0].layer} adds the most error"]
    lines += [f"nodes: {layers[0].node}"] if layers[0].node else []
    lines.append(f"the worst {len(shown)} of {len(layers)} layers, by the SQNR of each alone:")
    return "\n".join(lines + [f"{row.sqnr_db:7.1f} dB  {row.layer}" for row in shown])
