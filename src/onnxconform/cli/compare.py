"""`onnxconform compare`: one ONNX file against another."""

from __future__ import annotations

import argparse
from functools import partial

from onnxconform.api.compare import compare_task
from onnxconform.cli.checks import run_on_each_backend
from onnxconform.options.keywords import CompareOptions


def main(arguments: argparse.Namespace) -> int:
    task_for = partial(compare_task, arguments.reference, arguments.candidate, arguments.inputs)
    return run_on_each_backend(arguments, task_for, {}, CompareOptions)
