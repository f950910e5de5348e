"""Where in the PyTorch model a node came from, as far as its exporter recorded that."""

from __future__ import annotations

import ast
import re

import onnx

from onnxconform.graph.reading import operator_of

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in \S+(?:\n +(?P<code>\S.*))?')
_LIBRARY_FILE = re.compile(r"[/\\](torch|onnxconform[/\\]pytorch)[/\\]|^<")


def module_path(node: onnx.NodeProto) -> str:
    """The dotted name of the innermost submodule that made the node, else an empty string."""
    if scopes := _metadata(node, "pkg.torch.onnx.name_scopes"):
        try:
            *_, innermost, _own_name = ast.literal_eval(scopes)
        except (ValueError, SyntaxError, TypeError):
            return ""
        return str(innermost)
    return _path_in_name(node.name)


def label_of(node: onnx.NodeProto) -> str:
    return f"{node.name or node.output[0]} ({operator_of(node)})"


def source_line(node: onnx.NodeProto) -> str:
    """The innermost line of the user's own code on the way to the node, else an empty string."""
    frames = _FRAME.finditer(_metadata(node, "pkg.torch.onnx.stack_trace"))
    own = [frame for frame in frames if not _LIBRARY_FILE.search(frame["file"])]
    if not own:
        return ""
    return f"{own[-1]['file']}:{own[-1]['line']}: {own[-1]['code'] or ''}".rstrip(": ")


def traced_call(node: onnx.NodeProto) -> str:
    """The call in PyTorch's graph that the node translates, as text; else an empty string."""
    call = _metadata(node, "pkg.torch.onnx.fx_node")
    return call.partition("target=")[2].partition("]")[0]


def _metadata(node: onnx.NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")


def _path_in_name(name: str) -> str:
    """TorchScript names a node `/blocks/blocks.0/fc/Gemm`, repeating a container's name."""
    if not name.startswith("/"):
        return ""
    path: list[str] = []
    previous = ""
    for scope in name.split("/")[1:-1]:
        path.append(scope.removeprefix(f"{previous}.") if previous else scope)
        previous = scope
    return ".".join(path)
