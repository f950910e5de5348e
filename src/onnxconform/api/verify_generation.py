"""`verify_generation`: decode with ONNX files that exist already, against their model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import onnx
import torch

from onnxconform.api.verify import verify_task
from onnxconform.core.errors import UsageError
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
    generating,
    options_for,
    widened,
)
from onnxconform.generation.decoder import Caching, Decoder
from onnxconform.generation.facades import ENCODED, PAST, Encoder
from onnxconform.generation.probes import BATCH
from onnxconform.generation.prompts import STEPS, PaddingSide, Prompt
from onnxconform.graph.reading import declared_dtype, declared_shape, fed_inputs, nodes
from onnxconform.options.keywords import CommonOptions
from onnxconform.options.parsed import Options, chosen_comparator
from onnxconform.pytorch.eager import Eager
from onnxconform.verifier.axes import declared_axes
from onnxconform.verifier.check import Check
from onnxconform.verifier.onnx_file import interface_of, open_model
from onnxconform.verifier.ports import (
    OutputSelection,
    Port,
    Side,
    chosen_outputs,
    match_inputs,
    narrowed,
)
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Workspace

_NAMES_SHOWN = 3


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
    task = verify_generation_task(path, model, input_ids, attention_mask, parsed, decoder_input_ids)
    return run_task(task, parsed.policy)


def verify_generation_task(
    path: Any, model: Any, main: Any, mask: Any, options: Options, decoder_tokens: Any = None
) -> Task:
    prompt = Prompt.of(model, main, mask, decoder_tokens)
    layout = layouts.find_layout(path, has_an_encoder=bool(prompt.encoder))
    return dataclasses.replace(
        verify_task(path, model, (), None, options),
        build=partial(_build, layout, model, prompt, options),
        conditions=as_in_generate,
    )


def _build(
    layout: layouts.Layout, model: Any, prompt: Prompt, options: Options, workspace: Workspace
) -> Folder:
    workspace.report(Eager.activity)
    notes = [f"not checked: {', '.join(layout.unchecked)}"] if layout.unchecked else []
    if model.dtype in (torch.bfloat16, torch.float16):
        model, prompt = widened(model, prompt)
        notes.append("the files were held to a float32 copy of the model")
    checks = {}
    for role, file in layout.files.items():
        if role == layouts.ENCODER:
            checks[file.name] = partial(_encoder, file, model, prompt, options)
        else:
            checks[file.name] = partial(_decoder, file, role, layout.names, model, prompt, options)
    return Folder(checks, fed_by, notes)


def _encoder(
    file: Path, model: Any, prompt: Prompt, options: Options, workspace: Workspace
) -> Check:
    task = verify_task(file, Encoder(model), (), prompt.encoder, options_for(options, [ENCODED]))
    return encoding(task.build(workspace), model, prompt, options)


def _decoder(
    file: Path,
    role: str,
    names: Mapping[str, str],
    model: Any,
    prompt: Prompt,
    options: Options,
    workspace: Workspace,
) -> Check:
    stored = open_model(file, file.name, workspace.scratch)
    proto, usual_names, notes = (
        stored.proto,
        {own: usual for usual, own in names.items()},
        list[str](),
    )
    inputs = {usual_names.get(x.name, x.name): x for x in fed_inputs(proto)}
    outputs = {usual_names.get(x.name, x.name): x for x in proto.graph.output}
    if "input_ids" not in inputs or "logits" not in outputs:
        raise UsageError(f"{file.name} is no decoder: it has to take input_ids and give logits")
    caching = Caching.ALWAYS if any(name.startswith(PAST) for name in inputs) else Caching.NONE
    if role == layouts.WITH_PAST:
        caching = Caching.AFTER_THE_PROMPT
    dtypes = {name: _dtype_of(value) for name, value in inputs.items()}
    decoder = Decoder(model, prompt, caching, None, dtypes, names)
    decoder = dataclasses.replace(decoder, padding=_padding(proto, decoder, inputs, options, notes))
    decoder.step.keeps_all_logits = (declared_shape(outputs["logits"]) or [])[1:2] != [1]

    workspace.report(Eager.activity)
    call, returned = decoder.first_call(decoder.openings[0]), list(decoder.openings[0].returned)
    _require_known(f"{file.name} takes", inputs.keys() - call.keys(), model)
    _require_known(f"{file.name} gives", outputs.keys() - set(returned), model)
    eager = generating(decoder, call)
    example = eager.given_sample("the prompt", eager.example.tensors)
    own = options_for(options, list(outputs))
    paths = [output.path for output in example.expected]
    order = [paths.index(f'out["{name}"]') for name in outputs]
    compared = chosen_outputs(own.outputs, [paths[n] for n in order], list(outputs))
    eager.selection = OutputSelection(order, set(range(len(order))) - compared)
    example = dataclasses.replace(example, expected=eager.selection(example.expected))

    sides = partial(Side.declared, file.name, may_be_narrowed=options.expects_less_precision)
    takes, gives = sides(inputs.values()), sides(outputs.values())
    fed = Side("the model", [Port.holding(name, x) for name, x in example.inputs.items()])
    given = Side("the model", [Port.holding(x.path, x.value) for x in example.expected])
    halves = narrowed(takes, fed, match_inputs(takes, fed, ""))
    halves += narrowed(gives, given, range(len(order)))
    axes = declared_axes(
        proto, {name: example.inputs[name] for name in map(decoder.name_of, inputs)}
    )
    check = Check(
        source=OnnxFile(stored),
        passes=options.resolved_passes(),
        backend=options.resolved_backend(),
        contract=interface_of(proto, example, axes, halves),
        reference=eager,
        example=example,
        inputs=[],
        comparator=chosen_comparator(own, example.expected, list(outputs), notes),
        notes=notes,
    )
    return decoding(check, decoder, options)


def _padding(
    proto: onnx.ModelProto,
    decoder: Decoder,
    inputs: Mapping[str, onnx.ValueInfoProto],
    options: Options,
    notes: list[str],
) -> PaddingSide | None:
    rows, *_ = declared_shape(inputs["input_ids"]) or [BATCH]
    if isinstance(rows, int) or 2 not in options.domain.sizes.get(BATCH, [2]):
        return None
    if decoder.prompt.encoder:
        return "left"
    # Of the mask, this operator gets only the number of tokens in each row.
    if any(node.op_type == "GroupQueryAttention" for node in nodes(proto)):
        return "right"
    needed = ["attention_mask", *(["position_ids"] * decoder.step.takes_positions)]
    if lacking := [name for name in needed if name not in inputs]:
        notes.append(f"no padded batch was tried, since the graph takes no {lacking[0]}")
    return None if lacking else "left"


def _dtype_of(value: onnx.ValueInfoProto) -> torch.dtype:
    dtype = declared_dtype(value)
    return (
        torch.from_numpy(np.empty(0, dtype)).dtype if dtype and dtype.kind in "bif" else torch.long
    )


def _require_known(what: str, unknown: set[str], model: Any) -> None:
    if unknown:
        names = ", ".join(sorted(unknown)[:_NAMES_SHOWN]) + ", ..." * (len(unknown) > _NAMES_SHOWN)
        raise UsageError(
            f"{what} {names}, which a step of this {type(model).__name__} does not; "
            "pass the model that it was exported from, or use verify with steps and feedback"
        )
