"""`onnxconform corpus`."""

from __future__ import annotations

import argparse

from onnxconform.cli.suite_runs import run_pytest, worker_count


def main(arguments: argparse.Namespace) -> int:
    return run_pytest(
        arguments, [f"--onnx-write-corpus={arguments.folder}"], worker_count(arguments)
    )
