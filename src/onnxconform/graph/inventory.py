"""The operators of a graph, with the dtypes that they work on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx

from onnxconform.core.operators import Operators, merged, torch_operators_in
from onnxconform.graph.origins import traced_call
from onnxconform.graph.reading import nodes, operator_of, subgraphs

_UNKNOWN = "unknown"
# Their first input only steers them.
_NAMED_BY_THEIR_RESULT = ("Where", "If", "Loop", "ConstantOfShape")


def operators_in(model: onnx.ModelProto) -> Operators:
    """With those of PyTorch that the nodes stand for, where the exporter has recorded that."""
    # The checker says what is wrong with such a model. Here its dtypes show as unknown.
    with contextlib.suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model)
    every_node = list(nodes(model))
    graphs = [model.graph, *(graph for node in every_node for graph in subgraphs(node))]
    dtypes = {name: dtype for graph in graphs for name, dtype in _dtypes(graph)}
    own = ({operator_of(node): [dtypes.get(_operand(node), _UNKNOWN)]} for node in every_node)
    traced = {name: () for node in every_node for name in torch_operators_in(traced_call(node))}
    return merged([*own, traced])


def _operand(node: onnx.NodeProto) -> str:
    inputs = () if node.op_type in _NAMED_BY_THEIR_RESULT else node.input
    return next(filter(None, (*inputs, *node.output)), "")


def _dtypes(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    element_types = {weight.name: weight.data_type for weight in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind = value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else None
        element_types.setdefault(value.name, (kind or value.type).tensor_type.elem_type)
    for name, element_type in element_types.items():
        if element_type == onnx.TensorProto.STRING:
            yield name, "string"
        elif element_type in onnx.helper.get_all_tensor_dtypes():
            yield name, onnx.helper.tensor_dtype_to_np_dtype(element_type).name
