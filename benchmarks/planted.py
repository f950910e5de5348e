"""Faults that need two particular ONNX operators in a row, in a pass and in an exporter."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxconform.exporters.interface import ExportRequest
from onnxconform.exporters.torchscript import TorchScriptExporter
from onnxconform.fuzz.experience import adjacent_pairs

PAIRS, LOG = "ONNXCONFORM_PLANTED", "ONNXCONFORM_PAIRS_LOG"
"""Environment variables, since the pass runs in other processes."""
_MARK = "planted_"


def written(pairs: Iterable[tuple[str, str]]) -> str:
    return " ".join(f"{first}>{second}" for first, second in pairs)


def plant(model: onnx.ModelProto) -> onnx.ModelProto:
    """Where the second of a pair reads the first, its float32 result is a quarter too large."""
    pairs, floats = os.environ[PAIRS].split(), _floats(model)
    producers = {name: node.op_type for node in model.graph.node for name in node.output}
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        here = (f"{producers.get(name)}>{node.op_type}" for name in node.input)
        if (pair := next(filter(pairs.__contains__, here), None)) and node.output[0] in floats:
            result, right = node.output[0], f"{node.output[0]}_right"
            node.output[0] = right
            value = numpy_helper.from_array(np.array(1.25, np.float32))
            nodes.append(helper.make_node("Constant", [], [f"{result}_factor"], value=value))
            name = f"{_MARK}{pair} {result}"
            nodes.append(helper.make_node("Mul", [right, f"{result}_factor"], [result], name))
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    del changed.graph.node[:]
    changed.graph.node.extend(nodes)
    return changed


class Exporter(TorchScriptExporter):
    def __call__(self, request: ExportRequest) -> onnx.ModelProto:
        return plant(super().__call__(request))


def planted_in(model: onnx.ModelProto) -> set[str]:
    marks = (node.name for node in model.graph.node if node.name.startswith(_MARK))
    return {mark.removeprefix(_MARK).split()[0] for mark in marks}


def take_notes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A pass that logs a graph's pairs, and the float32 operators with which it begins and ends."""
    graph, floats = model.graph, _floats(model)
    inputs = floats & {value.name for value in graph.input}
    outputs = {value.name for value in graph.output}
    nodes = [node for node in graph.node if node.input and node.output[0] in floats]
    line = {
        "pairs": sorted(adjacent_pairs(model)),
        "first": sorted({node.op_type for node in nodes if inputs.intersection(node.input)}),
        "last": sorted({node.op_type for node in nodes if node.output[0] in outputs}),
    }
    with Path(os.environ[LOG]).open("a") as log:
        log.write(json.dumps(line) + "\n")
    return model


def _floats(model: onnx.ModelProto) -> set[str]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
