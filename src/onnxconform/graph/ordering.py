"""Graphs whose nodes are not in the order in which they have to run."""

from __future__ import annotations

from pathlib import Path

import onnx

from onnxconform.graph.reading import subgraphs, values_read
from onnxconform.graph.storage import StoredModel


def in_order(model: StoredModel, scratch: Path) -> StoredModel:
    """Itself if it is sorted, or if it has a cycle and so cannot be."""
    if _is_sorted(model.proto.graph):
        return model
    import onnx_ir  # It is slow to import, and seldom needed.

    try:
        editable = onnx_ir.serde.deserialize_model(model.whole_copy())
        editable.graph.sort()
    except (ValueError, onnx_ir.serde.SerdeError):  # The checker says what is wrong with it.
        return model
    return StoredModel.of(onnx_ir.serde.serialize_model(editable), scratch)


def _is_sorted(graph: onnx.GraphProto) -> bool:
    to_come = {name for node in graph.node for name in node.output if name}
    for node in graph.node:
        if not to_come.isdisjoint(values_read(node)):
            return False
        to_come.difference_update(node.output)
    return all(_is_sorted(body) for node in graph.node for body in subgraphs(node))
