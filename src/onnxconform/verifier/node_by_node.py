"""Running a graph one node at a time, so that each result can be seen and replaced."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxconform.backends.interface import Backend, Session
from onnxconform.backends.request import Feeds
from onnxconform.core.spilling import LARGEST_IN_MEMORY
from onnxconform.core.tolerance import is_inexact
from onnxconform.graph.dataflow import last_used
from onnxconform.graph.editing import cut_out, declared_like, in_order
from onnxconform.graph.origins import label_of, module_path
from onnxconform.graph.reading import values_read
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value
from onnxconform.verifier.references import INPUTS, Layer, LayerVisitor


class NodeByNode:
    def __init__(self, model: StoredModel, backend: Backend, scratch: Path) -> None:
        self._model = in_order(model, scratch)
        self._backend = backend.unoptimized
        self._scratch = scratch
        self._sessions: dict[object, Session] = {}

    def run(self, feeds: Feeds, visit: LayerVisitor) -> None:
        graph = self._model.proto.graph
        values: dict[str, Any] = {weight.name: weight for weight in graph.initializer}
        values |= {name: _visited(INPUTS, x, visit) for name, x in feeds.items()}
        data, spent = set(feeds), last_used(graph)
        for position, node in enumerate(graph.node):
            read = {
                name: self._at_hand(values[name]) for name in values_read(node) if name in values
            }
            names = list(filter(None, node.output))
            results: list[Any] = self.results_of(node, read)
            if not data.isdisjoint(read):
                weights = (x for name, x in read.items() if name not in data)
                layer = Layer(_name(node), any(getattr(x, "ndim", 0) > 1 for x in weights))
                data.update(names)
                results = [_visited(layer, x, visit) for x in results]
            values |= zip(names, results, strict=True)
            for name in spent[position]:
                del values[name]

    def results_of(self, node: onnx.NodeProto, read: Feeds) -> list[Value]:
        """Of any of the model's nodes, given all the values that it reads."""
        forms = ((x.dtype, x.ndim) for x in read.values() if isinstance(x, np.ndarray))
        key = node.SerializeToString(), *forms
        session = self._sessions.pop(key, None) or self._load(node, read)
        results = session.outputs(read)
        if all(getattr(x, "nbytes", 0) <= LARGEST_IN_MEMORY for x in results):
            self._sessions[key] = session  # It keeps the memory of its results.
        return results

    def _at_hand(self, value: Any) -> Any:
        """A weight is read only for the nodes that use it."""
        return self._model.values_of(value) if isinstance(value, onnx.TensorProto) else value

    def _load(self, node: onnx.NodeProto, read: Feeds) -> Session:
        inputs = [_declared(name, x) for name, x in read.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        part = cut_out(self._model.proto, [node], inputs, outputs)
        inferred = onnx.shape_inference.infer_shapes(part)
        return self._backend.load(self._model.variant(inferred, self._scratch))


def _visited(layer: Layer, value: Any, visit: LayerVisitor) -> Any:
    other = visit(layer, value) if isinstance(value, np.ndarray) and is_inexact(value) else None
    return value if other is None else other


def _name(node: onnx.NodeProto) -> str:
    path = module_path(node)
    inside = f" of {path}" if path else ""
    return f"node {label_of(node)}{inside}"


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    """Without its sizes, which a later run may change."""
    if isinstance(value, list):
        element_type = helper.np_dtype_to_tensor_dtype(np.asarray(value[0] if value else 0.0).dtype)
        return helper.make_tensor_sequence_value_info(name, element_type, None)
    declared = declared_like(name, value)
    for axis in declared.type.tensor_type.shape.dim:
        axis.Clear()
    return declared
