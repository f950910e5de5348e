"""A conformance test suite for PyTorch-to-ONNX exporters, ONNX optimizers and runtimes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxconform import graph
    from onnxconform.backends.interface import BackendRequest
    from onnxconform.backends.nodes import random_inputs, run_node
    from onnxconform.core.errors import ConformanceError, Unsupported, UsageError
    from onnxconform.core.result import Blame, Result, Verdict
    from onnxconform.exporters.dynamo import DynamoExporter
    from onnxconform.exporters.interface import Exporter, ExportRequest
    from onnxconform.exporters.torchscript import TorchScriptExporter
    from onnxconform.harness.api import check, export_testcase, run_model_test
    from onnxconform.harness.marks import max_opset, min_opset
    from onnxconform.harness.testcase import TestCase, for_opsets
    from onnxconform.pytorch.annotations import (
        annotate,
        apply_annotation,
        as_output,
        scoped_anchor,
    )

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
    "annotate",
    "apply_annotation",
    "as_output",
    "check",
    "export_testcase",
    "for_opsets",
    "graph",
    "max_opset",
    "min_opset",
    "random_inputs",
    "run_model_test",
    "run_node",
    "scoped_anchor",
]

# Every pytest run in the environment imports this package, so nothing is imported until it is used.
_HOMES = {
    "backends.interface": ("BackendRequest",),
    "backends.nodes": ("random_inputs", "run_node"),
    "core.errors": ("ConformanceError", "Unsupported", "UsageError"),
    "core.result": ("Blame", "Result", "Verdict"),
    "exporters.dynamo": ("DynamoExporter",),
    "exporters.interface": ("Exporter", "ExportRequest"),
    "exporters.torchscript": ("TorchScriptExporter",),
    "harness.api": ("check", "export_testcase", "run_model_test"),
    "harness.marks": ("max_opset", "min_opset"),
    "harness.testcase": ("TestCase", "for_opsets"),
    "pytorch.annotations": ("annotate", "apply_annotation", "as_output", "scoped_anchor"),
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
