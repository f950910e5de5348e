"""`onnxconform replay`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxconform.bundles.replay import replay
from onnxconform.execution.task import RunPolicy
from onnxconform.options.flags import comma_separated, read_seconds


def main(arguments: argparse.Namespace) -> int:
    optimize = not arguments.no_optimize
    folder, passes = Path(arguments.folder), comma_separated(arguments.passes)
    timeout = read_seconds(arguments.onnx_timeout) if arguments.onnx_timeout else None
    policy = RunPolicy(
        isolate=True, timeout=timeout, debugging=arguments.onnx_no_isolation, diagnose=False
    )
    result = replay(
        folder, arguments.backend, arguments.provider, passes, optimize=optimize, policy=policy
    )
    # No experiment is run, so there is no blame to print.
    print(result if result.ok else f"{result.verdict}: {result.details}")
    return 0 if result.ok else 1
