"""`onnxconform list`."""

from __future__ import annotations

import argparse

from onnxconform.cli.suite_runs import run_pytest


def main(arguments: argparse.Namespace) -> int:
    return run_pytest(arguments, ["--onnx-list"])
