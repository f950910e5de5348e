"""`onnxconform compare`: one ONNX file against another."""

from __future__ import annotations

import argparse
from typing import Any

from onnxconform.api.compare import CompareTask
from onnxconform.cli.file_checks import run_on_each_backend
from onnxconform.options.keywords import Options


def main(arguments: argparse.Namespace) -> int:
    def prepare(given: dict[str, Any]) -> tuple[CompareTask, Options]:
        task = CompareTask.of(arguments.reference, arguments.candidate, arguments.inputs, given)
        return task, task.options

    return run_on_each_backend(arguments, prepare, {})
