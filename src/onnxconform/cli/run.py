"""`onnxconform run`."""

from __future__ import annotations

import argparse

from onnxconform.cli.suite_runs import run_pytest, worker_count


def main(arguments: argparse.Namespace) -> int:
    return run_pytest(arguments, [], worker_count(arguments))
