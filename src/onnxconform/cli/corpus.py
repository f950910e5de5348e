"""`onnxconform corpus`."""

from __future__ import annotations

import argparse

from onnxconform.cli.suite_runs import run_pytest, spreading


def main(arguments: argparse.Namespace) -> int:
    return run_pytest(arguments, [f"--onnx-write-corpus={arguments.folder}", *spreading(arguments)])
