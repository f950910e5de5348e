"""Labels on nodes. They are metadata, since an extra attribute would make the model invalid."""

from __future__ import annotations

import json
from collections.abc import Mapping

import onnx

Label = str | bool | int | float | list[str | bool | int | float]

_PREFIX = "onnxconform.annotation."


def annotations(node: onnx.NodeProto) -> dict[str, Label]:
    """The labels that `annotate` or `scoped_anchor` put on a node, each with its own type."""
    return {
        entry.key.removeprefix(_PREFIX): json.loads(entry.value)
        for entry in node.metadata_props
        if entry.key.startswith(_PREFIX)
    }


def add_labels(node: onnx.NodeProto, labels: Mapping[str, Label]) -> None:
    for name, value in labels.items():
        node.metadata_props.add(key=_PREFIX + name, value=json.dumps(value))
