"""`onnxconform verify`: an ONNX file against its PyTorch model."""

from __future__ import annotations

import argparse
from functools import partial

from onnxconform.api.verify import verify_task
from onnxconform.cli.builders import build
from onnxconform.cli.checks import run_on_each_backend
from onnxconform.options.keywords import EXPORT_ONLY, VerifyOptions


def main(arguments: argparse.Namespace) -> int:
    model, args, kwargs, built = build(arguments.builder)
    # One builder is to serve both `check` and this command.
    unused = sorted(EXPORT_ONLY & built.keys())
    defaults = {name: value for name, value in built.items() if name not in unused}
    task_for = partial(verify_task, arguments.model, model, args, kwargs)
    status = run_on_each_backend(arguments, task_for, defaults, VerifyOptions)
    if unused:
        print(f"note: the builder's {', '.join(unused)} cannot apply to a file, and went unused")
    return status
