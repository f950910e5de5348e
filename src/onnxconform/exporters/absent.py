"""The place of the exporter in a target whose models are built from ONNX nodes directly."""

from __future__ import annotations

from onnxconform.core.errors import UsageError
from onnxconform.exporters.interface import Exporter, ExportRequest
from onnxconform.graph.storage import ModelSource


class NoExporter(Exporter):
    name = "node"

    def __call__(self, request: ExportRequest) -> ModelSource:
        raise UsageError(
            "a test of single nodes has no exporter; give your test a class of its own"
        )
