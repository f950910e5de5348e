"""`verify_generation`: decode with ONNX files that exist already, against their model."""

from __future__ import annotations

import dataclasses
import os
from functools import partial
from typing import Any, Unpack

import torch

from onnxconform.api.verify import verify_task
from onnxconform.core.result import Result
from onnxconform.execution.folder import Folder
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.generation.checks import (
    as_in_generate,
    encoding,
    fed_by,
    float32_copies,
    options_for,
)
from onnxconform.generation.facades import ENCODED, Encoder
from onnxconform.generation.files import DecoderFile
from onnxconform.generation.layouts import ENCODER, Layout, find_layout
from onnxconform.generation.prompts import STEPS, Prompt
from onnxconform.options.keywords import CommonOptions
from onnxconform.options.parsed import Options
from onnxconform.pytorch.eager import Eager
from onnxconform.verifier.check import Check
from onnxconform.verifier.onnx_file import open_model
from onnxconform.verifier.workspace import Workspace


def verify_generation(
    path: str | os.PathLike[str],
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    decoder_input_ids: Any = None,
    steps: int = STEPS,
    **options: Unpack[CommonOptions],
) -> Result:
    """Decode greedily with a decoder's file or a folder of graphs, and compare each step.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    """
    parsed = Options.parse(options, CommonOptions).but(steps=steps)
    prompt = Prompt.of(model, input_ids, attention_mask, decoder_input_ids)
    return run_task(verify_generation_task(path, model, prompt, parsed), parsed.policy)


def verify_generation_task(path: Any, model: Any, prompt: Prompt, options: Options) -> Task:
    layout = find_layout(path, has_an_encoder=bool(prompt.encoder))
    return dataclasses.replace(
        verify_task(path, model, (), None, options),
        build=partial(_build, layout, model, prompt, options),
        conditions=as_in_generate,
    )


def _build(
    layout: Layout, model: Any, prompt: Prompt, options: Options, workspace: Workspace
) -> Folder:
    workspace.report(Eager.activity)
    notes = [f"not checked: {', '.join(layout.unchecked)}"] if layout.unchecked else []
    if model.dtype in (torch.bfloat16, torch.float16):
        model, prompt = float32_copies(model, prompt)
        notes.append("the files were held to a float32 copy of the model")
    checks = {
        file.name: partial(
            _encoder if role == ENCODER else _decoder, layout, role, model, prompt, options
        )
        for role, file in layout.files.items()
    }
    return Folder(checks, fed_by, notes)


def _encoder(
    layout: Layout, role: str, model: Any, prompt: Prompt, options: Options, workspace: Workspace
) -> Check:
    own = options_for(options, [ENCODED])
    task = verify_task(layout.files[role], Encoder(model), (), prompt.encoder, own)
    return encoding(task.build(workspace), model, prompt, options)


def _decoder(
    layout: Layout, role: str, model: Any, prompt: Prompt, options: Options, workspace: Workspace
) -> Check:
    stored = open_model(layout.files[role], "the decoder", workspace.scratch)
    workspace.report(Eager.activity)
    return DecoderFile(stored, layout, role, options).check_against(model, prompt)
