"""Where in the PyTorch model a node came from, as far as its exporter recorded that."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

import onnx

from onnxconform.core.places import Site
from onnxconform.graph.reading import operator_of

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)')


def module_path(node: onnx.NodeProto) -> str:
    """The dotted name of the innermost submodule that made the node, else an empty string."""
    if scopes := _metadata(node, "pkg.torch.onnx.name_scopes"):
        try:
            *_, innermost, _own_name = ast.literal_eval(scopes)
        except (ValueError, SyntaxError, TypeError):
            return ""
        return str(innermost)
    return joined_scopes(node.name.split("/")[1:-1]) if node.name.startswith("/") else ""


def label_of(node: onnx.NodeProto) -> str:
    return f"{node.name or node.output[0]} ({operator_of(node)})"


def stack_of(node: onnx.NodeProto) -> list[Site]:
    """The frames that led to the node, the outermost first. Only dynamo records them."""
    return frames_in(_metadata(node, "pkg.torch.onnx.stack_trace"))


def frames_in(text: str) -> list[Site]:
    return [Site(frame["file"], int(frame["line"])) for frame in _FRAME.finditer(text)]


def traced_call(node: onnx.NodeProto) -> str:
    """The call in PyTorch's graph that the node translates, as text; else an empty string."""
    call = _metadata(node, "pkg.torch.onnx.fx_node")
    return call.partition("target=")[2].partition("]")[0]


def _metadata(node: onnx.NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")


def joined_scopes(scopes: Iterable[str]) -> str:
    """TorchScript names a node `/blocks/blocks.0/fc/Gemm`, repeating a container's name."""
    path: list[str] = []
    previous = ""
    for scope in filter(None, scopes):
        path.append(scope.removeprefix(f"{previous}.") if previous else scope)
        previous = scope
    return ".".join(path)
