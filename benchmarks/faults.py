"""Faults to plant in a graph, derived from the schemas of its operators.

A fault is planted at every node of its operator at once, as a bug in an exporter would be.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.defs import OpSchema

from onnxconform.graph.reading import (
    STANDARD_DOMAINS,
    attributes,
    default_attributes,
    nodes,
    opset_of,
    subgraphs,
)

# Operators that are easily taken for one another. Each is replaced by the next of its group.
NEIGHBOURS = """
    Add Sub | Mul Div | Max Min | Sum Mean | Neg Abs | Floor Round Ceil | Exp Log | Sqrt Reciprocal
    Sin Cos Tan | Asin Acos Atan | Sinh Cosh | Asinh Acosh Atanh | Erf Tanh Sigmoid | Sign Identity
    Greater GreaterOrEqual | Less LessOrEqual | Equal LessOrEqual | And Or Xor | Not Identity
    BitwiseAnd BitwiseOr BitwiseXor | BitwiseNot Neg | IsNaN IsInf | Pow Mul | Mod Div
    Relu LeakyRelu | Elu Celu | Selu Elu | Softplus Softsign | HardSigmoid Sigmoid | HardSwish Mish
    Gelu Mish | ThresholdedRelu Relu | Softmax LogSoftmax | ArgMax ArgMin | Size Shape
    ReduceSum ReduceMean ReduceProd | ReduceMax ReduceMin | ReduceL1 ReduceL2 ReduceSumSquare
    ReduceLogSumExp ReduceLogSum | MaxPool AveragePool | GlobalAveragePool GlobalMaxPool
    Gather GatherElements | DepthToSpace SpaceToDepth | Conv ConvTranspose | MatMul Mul
    LayerNormalization RMSNormalization | HannWindow HammingWindow BlackmanWindow
    NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss | RandomNormalLike RandomUniformLike
"""
# Where a schema gives the choices for a text attribute only in prose.
TEXT_CHOICES = [
    ("NOTSET", "SAME_UPPER"),
    ("forward", "reverse"),
    ("constant", "edge", "reflect", "wrap"),
    ("nearest", "linear", "cubic"),
    ("bilinear", "bicubic"),
    ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    ("round_prefer_floor", "floor", "ceil", "round_prefer_ceil"),
    ("zeros", "border", "reflection"),
    ("none", "add", "mul", "max", "min"),
    ("none", "mean", "sum"),
    ("none", "tanh"),
    ("stretch", "not_larger"),
    ("LEFT", "RIGHT"),
    ("DCR", "CRD"),
    ("Tanh", "Relu", "Sigmoid"),
]
_OTHER_TYPE = {
    TensorProto.FLOAT: TensorProto.DOUBLE,
    TensorProto.INT64: TensorProto.INT32,
    TensorProto.BOOL: TensorProto.UINT8,
}

Change = Callable[[onnx.NodeProto, "Context"], list[onnx.NodeProto] | None]
"""Changes a node and returns any nodes to put after it; or returns None if it does not apply."""


@dataclass(frozen=True)
class Context:
    schema: OpSchema
    opset: int
    element_types: dict[str, int]


@dataclass(frozen=True, order=True)
class Fault:
    operator: str
    kind: str
    change: Change = field(compare=False)

    def __str__(self) -> str:
        return f"{self.operator}: {self.kind}"

    def planted_in(self, model: onnx.ModelProto) -> onnx.ModelProto | None:
        """A copy with the fault, or None if there is no place for it. Shapes must be inferred."""
        mutant = onnx.ModelProto()
        mutant.CopyFrom(model)
        opset = opset_of(model) or 1
        values = (v for body in _bodies(mutant) for v in (*body.value_info, *body.output))
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        context = Context(onnx.defs.get_schema(self.operator, opset), opset, types)
        planted = False
        for body in _bodies(mutant):
            for index in reversed(range(len(body.node))):
                node = body.node[index]
                if (
                    node.op_type == self.operator
                    and (added := self.change(node, context)) is not None
                ):
                    planted = True
                    for offset, new in enumerate(added, 1):
                        body.node.insert(index + offset, new)
            # A faulty exporter would declare the shapes and types that its fault gives.
            del body.value_info[:]
            for output in body.output:
                output.ClearField("type")
        return mutant if planted else None


def faults_in(model: onnx.ModelProto) -> set[Fault]:
    operators = {node.op_type for node in nodes(model) if node.domain in STANDARD_DOMAINS}
    opset = opset_of(model) or 1
    return {f for name in operators if onnx.defs.has(name) for f in _faults_of(name, opset)}


def says_the_default(fault: Fault, model: onnx.ModelProto) -> bool:
    """Whether the fault drops an attribute that this model only ever sets to its default."""
    dropped = re.fullmatch(r"attribute (\w+) dropped", fault.kind)
    if not dropped:
        return False
    schema = onnx.defs.get_schema(fault.operator, opset_of(model) or 1)
    default = default_attributes(schema).get(dropped[1])
    own = (attributes(node) for node in nodes(model) if node.op_type == fault.operator)
    return all(np.array_equal(values.get(dropped[1], default), default) for values in own)


@functools.cache
def _faults_of(operator: str, opset: int) -> list[Fault]:
    schema = onnx.defs.get_schema(operator, opset)
    changes: dict[str, Change] = {
        "output dtype changed": _recast,
        "output rank changed": _unsqueezed,
    }
    for name, attribute in schema.attributes.items():
        if attribute.type != OpSchema.AttrType.GRAPH:
            changes[f"attribute {name} dropped"] = functools.partial(_drop_attribute, name)
            changes[f"attribute {name} changed"] = functools.partial(_change_attribute, name)
    for position, formal in enumerate(schema.inputs):
        if formal.option == OpSchema.FormalParameterOption.Optional:
            changes[f"input {formal.name} dropped"] = functools.partial(_drop_input, position)
    if schema.max_input > len(schema.inputs):
        changes["first two operands swapped"] = functools.partial(_swap, 0)
    for position, (first, second) in enumerate(zip(schema.inputs, schema.inputs[1:], strict=False)):
        if first.types & second.types:
            changes[f"{first.name} and {second.name} swapped"] = functools.partial(_swap, position)
    for group in map(str.split, re.split(r"[|\n]", NEIGHBOURS)):
        if operator in group:
            other = group[(group.index(operator) + 1) % len(group)]
            changes[f"replaced by {other}"] = functools.partial(_replace, other)
    return [Fault(operator, kind, change) for kind, change in changes.items()]


def _bodies(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield from [model.graph, *(graph for node in nodes(model) for graph in subgraphs(node))]


def _drop_attribute(name: str, node: onnx.NodeProto, _: Context) -> list[onnx.NodeProto] | None:
    for index, attribute in enumerate(node.attribute):
        if attribute.name == name:
            del node.attribute[index]
            return []
    return None


def _change_attribute(
    name: str, node: onnx.NodeProto, context: Context
) -> list[onnx.NodeProto] | None:
    value = (default_attributes(context.schema) | attributes(node)).get(name)
    other = _other_value(name, value, context.schema.attributes[name].description)
    if other is None:
        return None
    _drop_attribute(name, node, context)
    node.attribute.append(helper.make_attribute(name, other))
    return []


def _other_value(name: str, value: Any, description: str) -> Any:
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(
            np.asarray(~value if value.dtype == bool else value + 1, value.dtype)
        )
    if isinstance(value, list):
        if name == "perm":
            return [*value[:-2], *value[:-3:-1]] if len(value) > 1 else None
        last = _other_value("", value[-1], description) if value else None
        if value and isinstance(value[-1], int):
            last = value[-1] + 1
        return None if last is None else [*value[:-1], last]
    if isinstance(value, str):
        if name == "equation":  # The last two axes of the result change places.
            return value[:-2] + value[:-3:-1] if re.search(r"->.*\w\w$", value) else None
        fitting = (group for group in TEXT_CHOICES if value in group)
        group = max(fitting, key=lambda g: sum(word in description for word in g), default=None)
        return group and group[group.index(value) - 1 if group.index(value) else 1]
    if isinstance(value, float):
        return value * 2 or 0.5
    if isinstance(value, int):
        if name in ("to", "dtype", "stash_type", "output_datatype", "softmax_precision"):
            return _OTHER_TYPE.get(value, TensorProto.FLOAT)
        return value - 1 if value else 1
    return None


def _drop_input(position: int, node: onnx.NodeProto, _: Context) -> list[onnx.NodeProto] | None:
    if position >= len(node.input) or not node.input[position]:
        return None
    node.input[position] = ""
    while node.input and not node.input[-1]:
        node.input.pop()
    return []


def _swap(position: int, node: onnx.NodeProto, _: Context) -> list[onnx.NodeProto] | None:
    pair = node.input[position : position + 2]
    if len(set(filter(None, pair))) < 2:
        return None
    node.input[position], node.input[position + 1] = pair[::-1]
    return []


def _replace(other: str, node: onnx.NodeProto, context: Context) -> list[onnx.NodeProto] | None:
    try:
        known = onnx.defs.get_schema(other, context.opset).attributes
    except onnx.defs.SchemaError:
        return None
    node.op_type = other
    for name in [attribute.name for attribute in node.attribute if attribute.name not in known]:
        _drop_attribute(name, node, context)
    return []


def _recast(node: onnx.NodeProto, context: Context) -> list[onnx.NodeProto] | None:
    if not (element_type := context.element_types.get(node.output[0])):
        return None
    inner, outer = _rename_output(node)
    return [helper.make_node("Cast", [inner], [outer], to=_OTHER_TYPE.get(element_type, 1))]


def _unsqueezed(node: onnx.NodeProto, context: Context) -> list[onnx.NodeProto] | None:
    if not context.element_types.get(node.output[0]):
        return None
    inner, outer = _rename_output(node)
    axes = helper.make_node("Constant", [], [f"{inner}/axes"], value_ints=[0])
    return [axes, helper.make_node("Unsqueeze", [inner, *axes.output], [outer])]


def _rename_output(node: onnx.NodeProto) -> tuple[str, str]:
    outer = node.output[0]
    node.output[0] = f"{outer}/sound"
    return node.output[0], outer
