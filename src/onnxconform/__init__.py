"""A conformance test suite for PyTorch-to-ONNX exporters, ONNX optimizers and runtimes.

The command imports this before it starts pytest, which would warn of that but for this word:
PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxconform import graph
    from onnxconform.api.check import check, run_model_test
    from onnxconform.api.check_generation import check_generation
    from onnxconform.api.compare import compare
    from onnxconform.api.export_testcase import export_testcase
    from onnxconform.api.fix import fix
    from onnxconform.api.marks import max_opset, min_opset
    from onnxconform.api.run_node import random_inputs, run_node
    from onnxconform.api.testcase import TestCase, for_opsets
    from onnxconform.api.verify import verify
    from onnxconform.api.verify_generation import verify_generation
    from onnxconform.backends.onnxruntime import OnnxRuntime
    from onnxconform.backends.request import BackendRequest
    from onnxconform.core.accuracy import Accuracy
    from onnxconform.core.errors import Unsupported, UsageError
    from onnxconform.core.result import ConformanceError, ConformanceWarning, Result
    from onnxconform.core.verdicts import Blame, Verdict
    from onnxconform.exporters.dynamo import DynamoExporter
    from onnxconform.exporters.interface import Exporter, ExportRequest
    from onnxconform.exporters.torchscript import TorchScriptExporter
    from onnxconform.plugin.fixture import Conform
    from onnxconform.pytorch.annotations import annotate, apply_annotation, as_output, scoped_anchor

__all__ = [
    "Accuracy",
    "BackendRequest",
    "Blame",
    "Conform",
    "ConformanceError",
    "ConformanceWarning",
    "DynamoExporter",
    "ExportRequest",
    "Exporter",
    "OnnxRuntime",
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
    "check_generation",
    "compare",
    "export_testcase",
    "fix",
    "for_opsets",
    "graph",
    "max_opset",
    "min_opset",
    "random_inputs",
    "run_model_test",
    "run_node",
    "scoped_anchor",
    "verify",
    "verify_generation",
]

# Every pytest run in the environment imports this package, so nothing is imported until it is used.
_HOMES = {
    "api.check": ("check", "run_model_test"),
    "api.export_testcase": ("export_testcase",),
    "api.compare": ("compare",),
    "api.check_generation": ("check_generation",),
    "api.verify_generation": ("verify_generation",),
    "api.fix": ("fix",),
    "api.marks": ("max_opset", "min_opset"),
    "api.run_node": ("random_inputs", "run_node"),
    "api.testcase": ("TestCase", "for_opsets"),
    "api.verify": ("verify",),
    "backends.onnxruntime": ("OnnxRuntime",),
    "backends.request": ("BackendRequest",),
    "core.accuracy": ("Accuracy",),
    "core.errors": ("Unsupported", "UsageError"),
    "core.result": ("ConformanceError", "ConformanceWarning", "Result"),
    "core.verdicts": ("Blame", "Verdict"),
    "exporters.dynamo": ("DynamoExporter",),
    "exporters.interface": ("Exporter", "ExportRequest"),
    "exporters.torchscript": ("TorchScriptExporter",),
    "plugin.fixture": ("Conform",),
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
