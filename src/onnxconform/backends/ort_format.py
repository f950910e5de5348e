"""onnxruntime's own file format, `.ort`, which only onnxruntime reads."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx

from onnxconform.backends.providers import CPU
from onnxconform.graph.reading import nodes, subgraphs

_FATAL_ONLY = 4


def is_ort_format(content: bytes) -> bool:
    """By its FlatBuffers identifier."""
    return content[4:8] == b"ORTM"


def from_ort_format(content: bytes, scratch: Path) -> onnx.ModelProto:
    """The graph as the file has it, with no further optimization."""
    import onnxruntime as ort

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(path := Path(folder, "model.onnx"))
        ort.InferenceSession(content, options, providers=[CPU])
        model = onnx.load(path)
    _name_graphs(model)
    return model


def _name_graphs(model: onnx.ModelProto) -> None:
    """The format keeps no name for a graph, and the checker wants one."""
    for graph in (model.graph, *(inner for node in nodes(model) for inner in subgraphs(node))):
        graph.name = graph.name or "graph"
