"""`torch.onnx.export(dynamo=True)`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from onnxconform.exporters.interface import Exporter, ExportRequest
from onnxconform.exporters.registries import newest_dynamo_opset, torchlib_functions
from onnxconform.graph.storage import ModelSource, load_if_small


class DynamoExporter(Exporter):
    name = "dynamo"
    opsets = range(17, newest_dynamo_opset() + 1)
    features = frozenset({"control_flow", "folding", "training", "translations"})

    @property
    def operators(self) -> Collection[str]:
        return torchlib_functions()

    def __call__(self, request: ExportRequest) -> ModelSource:
        return load_if_small(_written(request, keywords(request)))

    def with_weights_apart(self, request: ExportRequest) -> Path:
        """The same model, without its weights ever being in a proto."""
        return _written(request, keywords(request) | {"external_data": True})


def _written(request: ExportRequest, options: dict[str, Any]) -> Path:
    """A file, since only saving honours keep_initializers_as_inputs."""
    path, args = request.scratch / "model.onnx", request.args
    if args and isinstance(args[-1], dict) and not request.kwargs:
        args += ({},)  # Or that dict would be taken for the keyword arguments.
    torch.onnx.export(request.model, args, path, **options)
    return path


def keywords(request: ExportRequest) -> dict[str, Any]:
    """Those of `torch.onnx.export`."""
    options = {
        "kwargs": request.kwargs,
        "opset_version": request.opset_version,
        "input_names": request.input_names,
        "output_names": request.output_names,
        **_dynamic_options(request.as_written()),
        "optimize": request.do_constant_folding,
        "keep_initializers_as_inputs": request.keep_initializers_as_inputs,
        "external_data": False,
        "verbose": False,
        **request.export_options,
    }
    return dict(dynamo=True, **options)  # It raises if an option would choose the other exporter.


def _dynamic_options(request: ExportRequest) -> dict[str, Any]:
    if not request.dynamic_axes:
        return {"dynamic_shapes": request.dynamic_shapes}
    is_flat = not request.kwargs and all(map(torch.is_tensor, request.args))
    names = {*request.input_names, *(request.output_names or ())}
    if not is_flat or not names.issuperset(request.dynamic_axes):
        return {"dynamic_axes": request.dynamic_axes}
    # torch's own conversion forgets the names of the axes.
    return {"dynamic_shapes": tuple(map(request.dynamic_axes.get, request.input_names))}
