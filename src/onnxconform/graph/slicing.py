"""Looking inside a graph: its intermediate values, and what each is computed from."""

from __future__ import annotations

import copy
import math
import uuid
from collections.abc import Sequence

import onnx

from onnxconform.graph.reading import declared_dtype, values_read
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


def inferred_bytes(model: onnx.ModelProto) -> dict[str, int]:
    """Of the computed values whose dtype and sizes follow from the graph alone."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    found = {}
    for value in (*graph.value_info, *graph.output):
        axes, dtype = value.type.tensor_type.shape.dim, declared_dtype(value)
        if dtype is not None and axes and all(axis.HasField("dim_value") for axis in axes):
            found[value.name] = dtype.itemsize * math.prod(axis.dim_value for axis in axes)
    return found


def last_used(graph: onnx.GraphProto) -> list[list[str]]:
    """For each node of a sorted graph, the computed values that nothing needs after it."""
    last: dict[str, int] = {}
    for position, node in enumerate(graph.node):
        last |= {name: position for name in values_read(node) if name in last}
        last |= dict.fromkeys(filter(None, node.output), position)
    for output in graph.output:
        last.pop(output.name, None)
    spent: list[list[str]] = [[] for _ in graph.node]
    for name, position in last.items():
        spent[position].append(name)
    return spent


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
