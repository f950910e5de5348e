"""`check_generation`: export a transformers model for decoding, and decode with the graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

import torch

from onnxconform.api.check import export_check, export_task
from onnxconform.api.torch_model import TorchModel
from onnxconform.backends.request import CPU
from onnxconform.core.result import Result
from onnxconform.execution.folder import Folder
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.generation import layouts
from onnxconform.generation.checks import (
    as_in_generate,
    decoding,
    encoding,
    fed_by,
    float32_copies,
    generating,
    options_for,
)
from onnxconform.generation.decoder import Caching, Decoder
from onnxconform.generation.facades import (
    ENCODED,
    ENCODER_STATES,
    HISTORY,
    Encoder,
    is_cross_attention,
)
from onnxconform.generation.probes import BATCH, ENCODER_LENGTH
from onnxconform.generation.prompts import STEPS, Prompt, padding_mask
from onnxconform.options.keywords import GenerationOptions
from onnxconform.options.parsed import Options
from onnxconform.pytorch.eager import Eager
from onnxconform.verifier.check import Check
from onnxconform.verifier.workspace import Workspace

# The sizes of the call that is exported. Exporters take a size of 0 or 1 for a fixed one, and
# equal sizes for one and the same.
_ROWS, _NEW, _PAST, _ENCODED = 2, 3, 4, 5


def check_generation(
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    decoder_input_ids: Any = None,
    steps: int = STEPS,
    **options: Unpack[GenerationOptions],
) -> Result:
    """Export a transformers model with its cache, and compare `steps` steps of greedy decoding.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    """
    parsed = Options.parse(options, GenerationOptions).but(steps=steps)
    prompt = Prompt.of(model, input_ids, attention_mask, decoder_input_ids)
    return run_task(generation_task(model, prompt, parsed, warm=True), parsed.policy)


def generation_task(model: Any, prompt: Prompt, options: Options, *, warm: bool) -> Task:
    return dataclasses.replace(
        export_task(model, (), None, options, is_plain=False),
        build=partial(_build, model, prompt, options, warm),
        conditions=as_in_generate,
    )


def _build(
    model: Any, prompt: Prompt, options: Options, warm: bool, workspace: Workspace
) -> Folder:
    workspace.report(Eager.activity)
    backend, notes = options.resolved_backend(), list[str]()
    is_on_the_cpu = all(name == CPU for name, _ in backend.providers)
    # transformers loads many checkpoints in bfloat16, whatever the device.
    if model.dtype == torch.bfloat16 and backend.name == "onnxruntime" and is_on_the_cpu:
        model, prompt = float32_copies(model, prompt)
        notes.append(
            "onnxruntime cannot run bfloat16 on the CPU, so a float32 copy of the model was checked"
        )
    checks, decoders = {}, {layouts.SINGLE: Caching.ALWAYS}
    if prompt.encoder:
        checks[f"{layouts.ENCODER}.onnx"] = partial(_encoder, model, prompt, options, warm)
        decoders = {layouts.FIRST: Caching.NONE, layouts.WITH_PAST: Caching.AFTER_THE_PROMPT}
    for role, caching in decoders.items():
        checks[f"{role}.onnx"] = partial(_decoder, model, prompt, caching, options, warm)
    return Folder(checks, fed_by, notes, names_its_files=len(checks) > 1)


def _encoder(
    model: Any, prompt: Prompt, options: Options, warm: bool, workspace: Workspace
) -> Check:
    example = {name: x[[0] * _ROWS] for name, x in prompt.encoder.items()}
    axes = {0: BATCH}
    if prompt.is_text:
        tokens = _some_of(prompt.encoder["input_ids"], _ENCODED)
        example = {"input_ids": tokens, "attention_mask": padding_mask(tokens, "right")}
        axes[1] = ENCODER_LENGTH
    settings = _named(options, dict.fromkeys(example, axes), {ENCODED: axes})
    subject = TorchModel.of(Encoder(model), (), example, settings)
    return encoding(export_check(subject, workspace, warm=warm), model, prompt, options)


def _decoder(
    model: Any, prompt: Prompt, caching: Caching, options: Options, warm: bool, workspace: Workspace
) -> Check:
    workspace.report(Eager.activity)
    decoder, past = Decoder(model, prompt, caching), 0 if caching is Caching.NONE else _PAST
    tokens = _some_of(prompt.tokens, past + _NEW)
    # With padding, or a tracer could freeze the shortcut that transformers takes without.
    mask = padding_mask(tokens, None if prompt.encoder else "left")
    example = decoder.made_up(tokens, mask, past, _ENCODED)
    taken = {name: x for name, x in example.items() if name != HISTORY}
    outputs = list(decoder.openings[0].returned)
    if prompt.encoder and past:
        decoder.step.encoder_width = taken.pop(ENCODER_STATES).shape[-1]
        outputs = [name for name in outputs if not is_cross_attention(name)]
    axes = partial(_axes_of, decoder)
    settings = _named(options, {x: axes(x) for x in taken}, {x: axes(x) for x in outputs})
    check = export_check(TorchModel.of(decoder.step, (), taken, settings), workspace, warm=warm)

    eager = generating(decoder, example)
    assert isinstance(check.reference, Eager)
    eager.selection = check.reference.selection
    sample = eager.given_sample("the example", eager.example.tensors)
    return decoding(check.but(reference=eager, example=sample), decoder, options)


def _some_of(tokens: torch.Tensor, length: int) -> torch.Tensor:
    return tokens.flatten().repeat(_ROWS * length)[: _ROWS * length].view(_ROWS, length)


def _axes_of(decoder: Decoder, name: str) -> dict[int, str]:
    prompt = decoder.prompt
    new = "decoder_sequence_length" if prompt.encoder else "sequence_length"
    whole = new if decoder.caching is Caching.NONE else f"past_{new} + {new}"
    if "encoder" in name:
        return {0: BATCH} | ({2 if "." in name else 1: ENCODER_LENGTH} if prompt.is_text else {})
    if "." in name:
        return {0: BATCH, 2: whole if name.startswith("present") else f"past_{new}"}
    return {0: BATCH, 1: whole if name == "attention_mask" else new}


def _named(options: Options, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Options:
    """`inputs` and `outputs` have the dynamic axes of each."""
    return options_for(options, list(outputs)).but(
        input_names=list(inputs), output_names=list(outputs), dynamic_axes={**inputs, **outputs}
    )
