"""`onnxconform verify`: an ONNX file against its PyTorch model."""

from __future__ import annotations

import argparse
from typing import Any

from onnxconform.api.verify import VerifyTask
from onnxconform.cli.builders import build
from onnxconform.cli.file_checks import run_on_each_backend
from onnxconform.options.keywords import EXPORT_ONLY, Options, VerifyOptions


def main(arguments: argparse.Namespace) -> int:
    model, args, kwargs, built = build(arguments.builder)
    # One builder is to serve both `check` and this command.
    unused = sorted(EXPORT_ONLY & built.keys())

    def prepare(given: dict[str, Any]) -> tuple[VerifyTask, Options]:
        options = Options.parse(given, VerifyOptions)
        return VerifyTask(model, args, kwargs, options, arguments.model), options

    defaults = {name: value for name, value in built.items() if name not in unused}
    status = run_on_each_backend(arguments, prepare, defaults)
    if unused:
        print(f"note: the builder's {', '.join(unused)} cannot apply to a file, and went unused")
    return status
