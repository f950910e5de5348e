"""`onnxconform replay`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxconform.api.replay import replay
from onnxconform.plugin.options import comma_separated


def main(arguments: argparse.Namespace) -> int:
    optimize = not arguments.no_optimize
    folder, passes = Path(arguments.folder), comma_separated(arguments.passes)
    result = replay(folder, arguments.backend, arguments.provider, passes, optimize=optimize)
    # No experiment is run, so there is no blame to print.
    print(result if result.ok else f"{result.verdict}: {result.details}")
    return 0 if result.ok else 1
