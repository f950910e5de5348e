"""`onnxconform replay`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxconform.api.replay import replay


def main(arguments: argparse.Namespace) -> int:
    optimize = not arguments.no_optimize
    result = replay(
        Path(arguments.folder), arguments.backend, arguments.provider, optimize=optimize
    )
    # No experiment is run, so there is no blame to print.
    print(result if result.ok else f"{result.verdict}: {result.details}")
    return 0 if result.ok else 1
