"""`onnxconform verify`: an ONNX file, or a folder of decoders, against its PyTorch model."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onnxconform.api.verify import verify_task
from onnxconform.api.verify_generation import verify_generation_task
from onnxconform.cli.builders import build
from onnxconform.cli.checks import run_on_each_backend
from onnxconform.core.errors import UsageError
from onnxconform.execution.task import Task
from onnxconform.generation.prompts import STEPS, Prompt
from onnxconform.options.keywords import EXPORT_ONLY, CommonOptions, VerifyOptions
from onnxconform.options.parsed import Options


def main(arguments: argparse.Namespace) -> int:
    model, args, kwargs, built = build(arguments.builder)
    # One builder is to serve both `check` and this command.
    unused = sorted(EXPORT_ONLY & built.keys())
    defaults = {name: value for name, value in built.items() if name not in unused}
    task_for: Callable[[Options], Task] = partial(verify_task, arguments.model, model, args, kwargs)
    keywords: Any = VerifyOptions
    if arguments.steps is not None or Path(arguments.model).is_dir():
        steps = defaults.pop("steps", STEPS)
        steps = steps if arguments.steps is None else arguments.steps
        prompt = _prompt_in(model, args, kwargs)
        task_for, keywords = (
            partial(_decoding, arguments.model, model, prompt, steps),
            CommonOptions,
        )
    status = run_on_each_backend(arguments, task_for, defaults, keywords)
    if unused:
        print(f"note: the builder's {', '.join(unused)} cannot apply to a file, and went unused")
    return status


def _decoding(path: str, model: Any, prompt: Prompt, steps: int, options: Options) -> Task:
    return verify_generation_task(path, model, prompt, options.but(steps=steps))


def _prompt_in(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Prompt:
    names = (getattr(model, "main_input_name", "input_ids"), "attention_mask", "decoder_input_ids")
    args = args if isinstance(args, tuple | list) else [args]
    given = dict(zip(names, args, strict=False)) | dict(kwargs or {})
    if len(args) > len(names) or not given.keys() <= set(names):
        raise UsageError(f"for decoding, the builder's arguments can only be {', '.join(names)}")
    main, mask, decoder_tokens = map(given.get, names)
    return Prompt.of(model, main, mask, decoder_tokens)
