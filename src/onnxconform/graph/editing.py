"""Graphs made from other graphs: sorted, cut, or changed to show what a check wants to know.

Only the sorting is left to onnx-ir. Its `extract` takes ten times as long as `with_outputs`, walks
the whole graph even for one node, and orders the initializers differently each time.
"""

from __future__ import annotations

import contextlib
import copy
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxconform.core.sample import MASKED
from onnxconform.core.tolerance import Array
from onnxconform.graph.reading import (
    IR_WITH_PLAIN_INITIALIZERS,
    STANDARD_DOMAINS,
    subgraphs,
    values_read,
)
from onnxconform.graph.storage import StoredModel

# Times this, a float32 overflows where a float16 does. As a power of two it rounds nothing.
_TO_THE_EDGE = np.array(2.0**112, np.float32)
_SPAN = 100


def in_order(model: StoredModel, scratch: Path) -> StoredModel:
    """Itself if it is sorted, or if it has a cycle and so cannot be."""
    if _is_sorted(model.proto.graph):
        return model
    import onnx_ir  # It is slow to import, and seldom needed.

    try:
        editable = onnx_ir.serde.deserialize_model(copy.deepcopy(model.proto))
        editable.graph.sort()
    except (ValueError, onnx_ir.serde.SerdeError):  # The checker says what is wrong with it.
        return model
    return model.variant(onnx_ir.serde.serialize_model(editable), scratch)


def _is_sorted(graph: onnx.GraphProto) -> bool:
    to_come = {name for node in graph.node for name in node.output if name}
    for node in graph.node:
        if not to_come.isdisjoint(values_read(node)):
            return False
        to_come.difference_update(node.output)
    return all(_is_sorted(body) for node in graph.node for body in subgraphs(node))


def with_outputs(model: StoredModel, names: Sequence[str]) -> StoredModel:
    """The part of the model that computes these values, with all else that the file declares."""
    proto = copy.deepcopy(model.proto)
    needed = ancestors(proto.graph, names)
    for index in reversed(range(len(proto.graph.node))):
        if index not in needed:
            del proto.graph.node[index]
    inferred = with_inferred_types(proto).graph
    known = {value.name: value for value in (*inferred.value_info, *inferred.output)}
    del proto.graph.output[:]
    proto.graph.output.extend(known.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    # Beside the model, where any external weights are.
    path = model.path.with_name(f"{uuid.uuid4().hex}.onnx")
    onnx.save(proto, path)
    return StoredModel(proto, path)


def with_inferred_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """As it is, if its weights contradict its declarations. A runtime may run it all the same."""
    try:
        return onnx.shape_inference.infer_shapes(model)
    except onnx.shape_inference.InferenceError:
        return model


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


def cut_out(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    weights: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """Some of its nodes as a model of their own. The rest of its graph is not looked at."""
    return helper.make_model(
        helper.make_graph(nodes, model.graph.name, inputs, outputs, weights),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )


def model_of(
    node: onnx.NodeProto, values: Mapping[str, Array], opset: int, constants: Collection[str] = ()
) -> onnx.ModelProto:
    """`values` has one for each input. Those named in `constants` become initializers."""
    inputs = [declared_like(name, x) for name, x in values.items() if name not in constants]
    weights = [numpy_helper.from_array(values[name], name) for name in constants]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = [helper.make_opsetid("", opset)]
    ir_version = max(helper.find_min_ir_version_for(opsets), IR_WITH_PLAIN_INITIALIZERS)
    if node.domain not in STANDARD_DOMAINS:
        opsets.append(helper.make_opsetid(node.domain, _version_of_foreign(node)))
    graph = helper.make_graph([node], node.op_type, inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
    return onnx.shape_inference.infer_shapes(model)


def _version_of_foreign(node: onnx.NodeProto) -> int:
    with contextlib.suppress(onnx.defs.SchemaError):
        return int(onnx.defs.get_schema(node.op_type, node.domain).since_version)
    return 1


def smallest_model(opset: int = 17) -> onnx.ModelProto:
    """One that every runtime should load."""
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(header + "smallest (float[2] x) => (float[2] y) { y = Relu(x) }")


def declared_like(name: str, value: Array) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape)


def show_conditions(model: onnx.ModelProto, branches: Sequence[int]) -> None:
    """Add the conditions of the `If` nodes at these positions to the outputs."""
    graph = model.graph
    for position in branches:
        name = f"onnxconform.condition.{position}"
        graph.node.append(helper.make_node("Identity", [graph.node[position].input[0]], [name]))
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.BOOL, None))


def freeze_conditions(model: onnx.ModelProto, outcomes: Mapping[int, bool]) -> None:
    for position, outcome in outcomes.items():
        name = model.graph.node[position].input[0] = f"onnxconform.outcome.{position}"
        model.graph.initializer.append(numpy_helper.from_array(np.array(outcome), name))


def unmask_rows(model: onnx.ModelProto, seed: int) -> None:
    """Give arbitrary weights to each row of a `Softmax` in which every key is masked."""
    edited = []
    for position, node in enumerate(model.graph.node):
        if node.op_type == "Softmax":
            scores, floor, raised = node.input[0], *(f"onnxconform.{x}.{position}" for x in "ab")
            span: dict[str, Any] = {"low": MASKED, "high": MASKED + _SPAN, "seed": float(seed)}
            edited.append(helper.make_node("RandomUniformLike", [scores], [floor], **span))
            edited.append(helper.make_node("Max", [scores, floor], [raised]))
            node.input[0] = raised
        edited.append(node)
    set_nodes(model.graph, edited)


def overflow_as_float16(model: onnx.ModelProto) -> list[tuple[str, onnx.NodeProto]]:
    """Make each float16 value overflow as it really would, though a runtime keeps it in float32.

    Returns those values with their nodes. The largest and the smallest of each become outputs.
    """
    graph, weights = model.graph, {weight.name for weight in model.graph.initializer}
    # onnxruntime's converter declares a weight as float16 even where it leaves it in float32.
    others = [value for value in graph.value_info if value.name not in weights]
    del graph.value_info[:]
    graph.value_info.extend(others)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    typed = (*inferred.value_info, *inferred.output)
    halves = {x.name for x in typed if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
    edge, make = "onnxconform.edge", helper.make_node
    edited = [make("Constant", [], [edge], value=numpy_helper.from_array(_TO_THE_EDGE))]
    found = []
    for node in graph.node:
        edited.append(node)
        before = onnx.NodeProto(name=node.name, op_type=node.op_type, output=node.output)
        for n, name in enumerate(before.output):
            if name not in halves or node.op_type == "Constant":
                continue
            parts = ("own", "wide", "up", "down", "most", "least")
            own, wide, up, down, most, least = (f"{name}.onnxconform.{x}" for x in parts)
            node.output[n] = own
            edited += [
                # What a cast was given may be finite still.
                make(
                    "Cast",
                    node.input if node.op_type == "Cast" else [own],
                    [wide],
                    to=TensorProto.FLOAT,
                ),
                make("Mul", [wide, edge], [up]),
                make("Div", [up, edge], [down]),
                make("Cast", [down], [name], to=TensorProto.FLOAT16),
                make("ReduceMax", [wide], [most], keepdims=0),
                make("ReduceMin", [wide], [least], keepdims=0),
            ]
            for end in (most, least):
                graph.output.append(helper.make_tensor_value_info(end, TensorProto.FLOAT, []))
            found.append((name, before))
    set_nodes(graph, edited)
    return found


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """They are copied first, so they may be the graph's own."""
    edited = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(edited.node)


def without_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """It keeps only the ranks of the outputs, which the checker insists on."""
    del model.graph.value_info[:]
    for value in model.graph.output:
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()
    return model
