"""Edits that make a graph show, or do otherwise, one thing that a check wants to know about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxconform.core.sample import MASKED

# Times this, a float32 overflows where a float16 does. As a power of two it rounds nothing.
_TO_THE_EDGE = np.array(2.0**112, np.float32)
_SPAN = 100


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
    _set_nodes(model.graph, edited)


def overflow_as_float16(model: onnx.ModelProto) -> list[tuple[str, onnx.NodeProto]]:
    """Make each float16 value overflow as it really would, though a runtime keeps it in float32.

    Returns those values with their nodes. The largest and the smallest of each become outputs.
    """
    graph, inferred = model.graph, onnx.shape_inference.infer_shapes(model).graph
    typed = (*inferred.value_info, *inferred.output)
    halves = {x.name for x in typed if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
    edge, make = "onnxconform.edge", helper.make_node
    edited = [make("Constant", [], [edge], value=numpy_helper.from_array(_TO_THE_EDGE))]
    found = []
    for node in graph.node:
        edited.append(own := onnx.NodeProto.FromString(node.SerializeToString()))
        for n, name in enumerate(node.output if node.op_type != "Constant" else ()):
            if name in halves:
                parts = ("own", "wide", "up", "down", "most", "least")
                own.output[n], wide, up, down, most, least = (
                    f"{name}.onnxconform.{x}" for x in parts
                )
                edited += [
                    make("Cast", [own.output[n]], [wide], to=TensorProto.FLOAT),
                    make("Mul", [wide, edge], [up]),
                    make("Div", [up, edge], [down]),
                    make("Cast", [down], [name], to=TensorProto.FLOAT16),
                    make("ReduceMax", [wide], [most], keepdims=0),
                    make("ReduceMin", [wide], [least], keepdims=0),
                ]
                ends = (
                    helper.make_tensor_value_info(x, TensorProto.FLOAT, []) for x in (most, least)
                )
                graph.output.extend(ends)
                found.append(
                    (name, onnx.NodeProto(name=node.name, op_type=node.op_type, output=node.output))
                )
    _set_nodes(graph, edited)
    return found


def _set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    edited = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(edited.node)
