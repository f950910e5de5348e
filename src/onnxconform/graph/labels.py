"""Labels on nodes. They are metadata, since an extra attribute would make the model invalid."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxconform.core.errors import UsageError

Label = str | bool | int | float | list[str | bool | int | float]

_PREFIX = "onnxconform.annotation."


def annotations(node: onnx.NodeProto) -> dict[str, Label]:
    """The labels that `annotate` or `scoped_anchor` put on a node, each with its own type."""
    return {
        entry.key.removeprefix(_PREFIX): json.loads(entry.value)
        for entry in node.metadata_props
        if entry.key.startswith(_PREFIX)
    }


def as_labels(given: Mapping[str, Any]) -> dict[str, Label]:
    return {
        name: [_plain(name, x) for x in value]
        if isinstance(value, list | tuple)
        else _plain(name, value)
        for name, value in given.items()
    }


def add_labels(node: onnx.NodeProto, labels: Mapping[str, Label]) -> None:
    for name, value in labels.items():
        node.metadata_props.add(key=_PREFIX + name, value=json.dumps(value))


def _plain(name: str, value: Any) -> str | bool | int | float:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | bool | int | float):
        raise UsageError(
            f"the label {name} must be text, a number or a list of them, "
            f"not a {type(value).__name__}"
        )
    return value
