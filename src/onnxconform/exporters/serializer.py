"""TorchScript's last step, with the weights going straight to a file.

torch would copy them into a proto, that into a string, and that into Python's bytes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch

from onnxconform.graph.weights import appended, point_to
from onnxconform.pytorch.state.weight_file import bytes_in, is_dense

_LEAST_BYTES = 1 << 16


@contextlib.contextmanager
def weights_written_to(file: Path) -> Iterator[None]:
    """The file must lie beside the model that is exported in the block."""
    serialize = getattr(torch.Graph, "_export_onnx", None)
    if serialize is None:  # Another torch then writes them in its own way.
        yield
        return

    def without_weights(graph: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        weights = {name: x for name, x in tensors.items() if _is_a_weight(x)}
        stand_ins = {name: x.new_empty(0) for name, x in weights.items()}
        content, *rest = serialize(graph, tensors | stand_ins, *args, **kwargs)
        model = onnx.load_model_from_string(content)
        for tensor in model.graph.initializer:
            if (weight := weights.get(tensor.name)) is not None:
                tensor.dims[:] = weight.shape
                point_to(tensor, file.name, *appended(file, bytes_in(weight, weight.dtype)))
        return model.SerializeToString(), *rest

    with mock.patch.object(torch.Graph, "_export_onnx", without_weights):
        yield


def _is_a_weight(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_dense(value) and value.nbytes >= _LEAST_BYTES
