"""Looking inside a graph: its intermediate values, and what each is computed from."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Sequence

import onnx

from onnxconform.graph.reading import values_read
from onnxconform.graph.storage import StoredModel


def with_outputs(model: StoredModel, names: Sequence[str]) -> StoredModel:
    """The part of the model that computes these values, with them as its outputs."""
    proto = copy.deepcopy(model.proto)
    needed = ancestors(proto.graph, names)
    for index in reversed(range(len(proto.graph.node))):
        if index not in needed:
            del proto.graph.node[index]
    inferred = onnx.shape_inference.infer_shapes(proto).graph
    known = {value.name: value for value in (*inferred.value_info, *inferred.output)}
    del proto.graph.output[:]
    proto.graph.output.extend(known.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    # Beside the model, where any external weights are.
    path = model.path.with_name(f"{uuid.uuid4().hex}.onnx")
    onnx.save(proto, path)
    return StoredModel(proto, path)


def ancestors(graph: onnx.GraphProto, names: Sequence[str]) -> set[int]:
    """The positions of the nodes that these values depend on, their own included."""
    wanted = set(names)
    positions = set()
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if not wanted.isdisjoint(filter(None, node.output)):
            positions.add(position)
            wanted.update(values_read(node))
    return positions
