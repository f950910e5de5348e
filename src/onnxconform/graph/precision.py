"""Whether a graph computes in fewer bits than float32."""

from __future__ import annotations

import onnx

from onnxconform.graph.reading import nodes, stored_tensors

_IN_NAMES = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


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
