"""Exports PyTorch models for a device that plans all its memory before it runs."""

import io
from typing import Any

import onnx
import torch

# How much these produce, or which nodes run, is known only from the data.
_DYNAMIC = {"Compress", "If", "Loop", "NonZero", "Unique"}


class NotStatic(Exception):
    """The model needs an operator that the device does not have."""


def export(model: torch.nn.Module, args: tuple[Any, ...], **options: Any) -> onnx.ModelProto:
    stream: Any = io.BytesIO()
    torch.onnx.export(model, args, stream, dynamo=False, **options)
    exported = onnx.load_model_from_string(stream.getvalue())
    if found := _DYNAMIC.intersection(node.op_type for node in exported.graph.node):
        raise NotStatic(f"the device has no {min(found)}")
    return exported
