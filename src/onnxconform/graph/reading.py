"""Reading a ModelProto, with its subgraphs and functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.core.errors import UsageError
from onnxconform.core.tolerance import Array

STANDARD_DOMAINS = ("", "ai.onnx")
NO_NAME = ("", "?", "None")
"""What files have in place of an axis's name. Two axes with these need not have one size."""
# Before this IR version, every initializer has to be an input too.
IR_WITH_PLAIN_INITIALIZERS = 4
_IN_NAMES = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node in order, each followed by those of its subgraphs; then those of functions."""
    require_model(model)
    return with_nested(node for body in (model.graph, *model.functions) for node in body.node)


def require_model(model: object) -> None:
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"expected an onnx.ModelProto, not a {type(model).__name__}")


def with_nested(outer: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in outer:
        yield node
        for graph in subgraphs(node):
            yield from with_nested(graph.node)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def values_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and all that its subgraphs read."""
    yield from node.input
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from values_read(inner)


def makes_sequence(node: onnx.NodeProto) -> bool:
    reads_one = ("ConcatFromSequence", "ReverseSequence", "SequenceAt", "SequenceLength")
    return "Sequence" in node.op_type and node.op_type not in reads_one


def operator_of(node: onnx.NodeProto) -> str:
    """`Add` for a standard operator, `domain::Name` for any other."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}::{node.op_type}"


def operators(model: onnx.ModelProto) -> list[str]:
    """The operator of every node, in order."""
    return [operator_of(node) for node in nodes(model)]


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), None)


def require_known_opset(opset: object) -> int:
    newest = onnx.defs.onnx_opset_version()
    if isinstance(opset, bool) or not isinstance(opset, int):
        raise UsageError(f"an opset is a whole number, not {opset!r}")
    if not 1 <= opset <= newest:
        nearest = min(max(opset, 1), newest)
        raise UsageError(f"unknown opset {opset}; the nearest that onnx defines is {nearest}")
    return opset


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values: text as str, tensors as arrays."""
    stated = (attribute for attribute in node.attribute if not attribute.ref_attr_name)
    return {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in stated}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def schema_of(node: onnx.NodeProto, model: onnx.ModelProto) -> onnx.defs.OpSchema | None:
    """At the model's opset; None for an operator that ONNX does not define."""
    domain = "" if node.domain in STANDARD_DOMAINS else node.domain
    versions = {opset.domain: opset.version for opset in model.opset_import}
    version = versions.get(domain) if domain else opset_of(model)
    if version is None or not onnx.defs.has(node.op_type, version, domain):
        return None
    return onnx.defs.get_schema(node.op_type, version, domain)


def default_attributes(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    return attributes(onnx.NodeProto(attribute=[value for value in defaults if value.type]))


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and every tensor held in an attribute."""
    yield from model.graph.initializer
    for node in nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for graph in subgraphs(node):
            yield from graph.initializer


def constants(model: onnx.ModelProto) -> dict[str, Array]:
    """The value of every initializer and Constant node, by name."""
    every_node = nodes(model)
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in every_node:
        if operator_of(node) == "Constant" and not node.attribute[0].ref_attr_name:
            [(form, value)] = attributes(node).items()
            values[node.output[0]] = np.asarray(value, np.float32 if "float" in form else None)
        for graph in subgraphs(node):
            values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return values


def scalar_constants(model: onnx.ModelProto) -> list[Array]:
    """The stored tensors that have one element, without reading the weights."""
    scalars = (t for t in stored_tensors(model) if all(size == 1 for size in t.dims))
    return [numpy_helper.to_array(t).reshape(()) for t in scalars if not t.external_data]


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must supply: those without an initializer."""
    initializers = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializers]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """A size for each static axis and a name, perhaps empty, for each dynamic one."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param
        for axis in tensor.shape.dim
    ]


def fits_shape(shape: Sequence[int], declared: Sequence[int | str]) -> bool:
    return len(shape) == len(declared) and all(
        isinstance(size, str) or size == actual
        for actual, size in zip(shape, declared, strict=True)
    )


def declared_dtype(value: onnx.ValueInfoProto) -> np.dtype[Any] | None:
    """None for a sequence or an optional, and where the graph does not say."""
    element_type = value.type.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(element_type) if element_type else None


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(part in node.op_type for node in nodes(model) for part in _IN_NAMES)


def has_16_bit_floats(model: onnx.ModelProto) -> bool:
    return not _element_types(model).isdisjoint(_HALVES)


def has_float16(model: onnx.ModelProto) -> bool:
    return onnx.TensorProto.FLOAT16 in _element_types(model)


def _element_types(model: onnx.ModelProto) -> set[int]:
    casts = (a.i for node in nodes(model) for a in node.attribute if a.name == "to")
    declared = (value.type.tensor_type.elem_type for value in model.graph.output)
    stored = (tensor.data_type for tensor in stored_tensors(model))
    return {*casts, *declared, *stored}
