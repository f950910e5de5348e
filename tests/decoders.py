"""Faults to plant in a folder of decoders."""

import shutil

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.graph.reading import nodes


def with_a_wrong_weight(source, copy, name, factor=1.5):
    """A copy of the folder in which one matrix of that file is scaled, or its scales are."""
    shutil.copytree(source, copy)
    model = onnx.load(source / name)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    operand = {"MatMul": 1, "Gemm": 1, "MatMulNBits": 2}
    used = [node.input[operand[node.op_type]] for node in nodes(model) if node.op_type in operand]
    *_, tensor, _ = (weights[each] for each in dict.fromkeys(used) if each in weights)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(values * np.float32(factor), tensor.name))
    onnx.save(model, copy / name)
    return copy


def ignore_the_mask(model):
    for node in model.graph.node:
        node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Equal", ["attention_mask"] * 2, ["ones"]))
    return model
