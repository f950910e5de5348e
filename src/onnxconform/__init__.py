"""A conformance test suite for PyTorch-to-ONNX exporters, ONNX optimizers and runtimes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxconform import graph
    from onnxconform.backends.interface import BackendRequest
    from onnxconform.core.errors import ConformanceError, Unsupported, UsageError
    from onnxconform.core.result import Blame, Result, Verdict
    from onnxconform.exporters.dynamo import DynamoExporter
    from onnxconform.exporters.interface import Exporter, ExportRequest
    from onnxconform.exporters.torchscript import TorchScriptExporter
    from onnxconform.harness.api import check, run_model_test
    from onnxconform.harness.marks import max_opset, min_opset
    from onnxconform.harness.testcase import TestCase, for_opsets

__all__ = [
    "BackendRequest",
    "Blame",
    "ConformanceError",
    "DynamoExporter",
    "ExportRequest",
    "Exporter",
    "Result",
    "TestCase",
    "TorchScriptExporter",
    "Unsupported",
    "UsageError",
    "Verdict",
    "check",
    "for_opsets",
    "graph",
    "max_opset",
    "min_opset",
    "run_model_test",
]

# Every pytest run in the environment imports this package, so nothing is imported until it is used.
_HOMES = {
    "backends.interface": ("BackendRequest",),
    "core.errors": ("ConformanceError", "Unsupported", "UsageError"),
    "core.result": ("Blame", "Result", "Verdict"),
    "exporters.dynamo": ("DynamoExporter",),
    "exporters.interface": ("Exporter", "ExportRequest"),
    "exporters.torchscript": ("TorchScriptExporter",),
    "harness.api": ("check", "run_model_test"),
    "harness.marks": ("max_opset", "min_opset"),
    "harness.testcase": ("TestCase", "for_opsets"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("graph", "model_defs", "suite"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
