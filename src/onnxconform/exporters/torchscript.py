"""`torch.onnx.export(dynamo=False)`."""

from __future__ import annotations

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import torch

from onnxconform.exporters.interface import Exporter, ExportRequest
from onnxconform.exporters.registries import newest_torchscript_opset, symbolic_functions
from onnxconform.exporters.serializer import weights_written_to
from onnxconform.graph.storage import ModelSource, load_if_small
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.dynamic_shapes import DynamicAxes, axes_from_shapes
from onnxconform.pytorch.reachability import tensor_bytes

_LARGEST_IN_MEMORY = 1 << 24
_NAME = "model.onnx"


class TorchScriptExporter(Exporter):
    name = "torchscript"
    opsets = range(7, newest_torchscript_opset() + 1)
    # torch 2.16 has the exporter, but no longer a way to script a module.
    features = frozenset(
        {"folding", "fallthrough", "symbolics", "training"}
        | ({"scripting"} if hasattr(torch.jit, "script") else set())
    )

    @property
    def operators(self) -> Collection[str]:
        return symbolic_functions()

    def __call__(self, request: ExportRequest) -> ModelSource:
        call = Call.of(request.model, request.args, request.kwargs)
        # Memory is quicker, but only a file can have its weights beside it.
        path, stream = request.scratch / _NAME, io.BytesIO()
        is_large = tensor_bytes(request.model) > _LARGEST_IN_MEMORY
        destination: Any = str(path) if is_large else stream
        torch.onnx.export(request.model, call.args, destination, **keywords(request, call))
        return load_if_small(path) if is_large else onnx.load_model_from_string(stream.getvalue())

    def with_weights_apart(self, request: ExportRequest) -> Path:
        """The same model, without its weights ever being in a proto."""
        call, path = Call.of(request.model, request.args, request.kwargs), request.scratch / _NAME
        with weights_written_to(path.with_suffix(".data")):
            torch.onnx.export(request.model, call.args, str(path), **keywords(request, call))
        return path


def keywords(request: ExportRequest, call: Call) -> dict[str, Any]:
    """Those of `torch.onnx.export`."""
    options = {
        # With None, a last argument that is a dict would be taken for the keyword arguments.
        "kwargs": call.kwargs if call.args or call.kwargs else None,
        "opset_version": request.opset_version,
        "input_names": request.traced_input_names,
        "output_names": request.output_names,
        "dynamic_axes": _dynamic_axes(request, call),
        "do_constant_folding": request.do_constant_folding,
        "keep_initializers_as_inputs": request.keep_initializers_as_inputs,
        **({"training": torch.onnx.TrainingMode.TRAINING} if request.training else {}),
        **request.export_options,
    }
    return dict(dynamo=False, **options)  # It raises if an option would choose the other exporter.


def _dynamic_axes(request: ExportRequest, call: Call) -> DynamicAxes | None:
    request = request.as_written()
    if request.dynamic_shapes is None:
        return request.dynamic_axes
    return axes_from_shapes(request.dynamic_shapes, request.input_names, request.model, call)
