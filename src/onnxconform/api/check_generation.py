"""`check_generation`: greedy decoding with a transformers model and its cache."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from onnxconform.api.check import export_check, export_task
from onnxconform.api.torch_model import TorchModel
from onnxconform.backends.request import CPU
from onnxconform.core.accuracy import ANY_NUMBERS
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result
from onnxconform.core.sample import Sample
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.options.keywords import GenerationOptions
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import Call, tensors_like
from onnxconform.pytorch.calls.tree import is_from_transformers
from onnxconform.pytorch.decoding import CACHE, Arguments, DecodingStep, no_plain_cache
from onnxconform.pytorch.eager import Eager, rejection
from onnxconform.pytorch.modes.rounding import in_float32
from onnxconform.pytorch.state.copies import private_copy, returned_by
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.pytorch.steps import EagerSteps
from onnxconform.verifier.check import Check
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.inputs import Given, Inputs, generated_heading
from onnxconform.verifier.workspace import Workspace

_WIDENED = "onnxruntime cannot run bfloat16 on the CPU, so a float32 copy of the model was checked"
Axes = dict[int, str]
# The sizes of the call that is exported. Exporters take a size of 0 or 1 for a fixed one, and
# equal sizes for one and the same.
_BATCH, _NEW, _PAST, _ENCODED = 2, 3, 4, 5


def check_generation(
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    steps: int = 16,
    **options: Unpack[GenerationOptions],
) -> Result:
    """Export a transformers model with its cache, and compare `steps` steps of greedy decoding.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    """
    parsed = generation_options(options, steps)
    return run_task(
        generation_task(model, input_ids, attention_mask, parsed, warm=True), parsed.policy
    )


def generation_options(given: Mapping[str, Any], steps: int) -> Options:
    options = Options.parse({**given, "probe": given.get("probe") or False}, GenerationOptions)
    return options.but(steps=steps)


def generation_task(model: Any, prompt: Any, mask: Any, options: Options, *, warm: bool) -> Task:
    _require_generating_model(model)
    return dataclasses.replace(
        export_task(model, (), None, options, is_plain=False),
        build=partial(_build, model, prompt, mask, options, warm),
        conditions=_as_in_generate,
    )


@contextlib.contextmanager
def _as_in_generate() -> Iterator[None]:
    """With gradients, dynamo cannot export attention with a learned bias."""
    with as_for_a_check(), torch.no_grad():
        yield


def _build(
    model: Any, prompt: Any, mask: Any, options: Options, warm: bool, workspace: Workspace
) -> Check:
    workspace.report(Eager.activity)
    model, notes = _runnable(model, options)
    step = DecodingStep(model)
    prompts = Prompts(step, prompt, mask)
    subject = TorchModel.of(step, (), prompts.traced, _options_for(step, prompts, options))
    check = export_check(subject, workspace, warm=warm)
    eager = check.reference
    assert isinstance(eager, Eager)
    starts = [
        eager.given_sample(label, tensors_like(eager.example, arguments, label))
        for label, arguments in prompts.starts.items()
    ]
    given = Given(starts, later_steps=EagerSteps(eager, options.steps, step.greedy))
    return check.but(
        inputs=[given, _SeveralTokensOnACache(), *check.inputs[1:]],
        masking=None if step.is_encoder_decoder else _without_padding,
        notes=[*notes, *check.notes],
    )


def _runnable(model: Any, options: Options) -> tuple[Any, list[str]]:
    """With notes. transformers loads many checkpoints in bfloat16, whatever the device."""
    backend = options.resolved_backend()
    is_on_the_cpu = all(name == CPU for name, _ in backend.providers)
    if model.dtype != torch.bfloat16 or not (backend.name == "onnxruntime" and is_on_the_cpu):
        return model, []
    return private_copy(model, in_float32), [_WIDENED]


def _options_for(step: DecodingStep, prompts: Prompts, options: Options) -> Options:
    layers = len(prompts.traced[CACHE])
    pasts, presents = (step.cache_names(name, layers) for name in (CACHE, "present"))
    axes = prompts.dynamic_axes | dict.fromkeys(pasts, prompts.cache_axes)
    accept = options.accept
    if accept is not None:  # An error in the cache counts by what it does to the next logits.
        chosen = accept if isinstance(accept, Mapping) else {"logits": accept}
        accept = dict.fromkeys(presents, ANY_NUMBERS) | dict(chosen)
    return options.but(
        input_names=[*prompts.dynamic_axes, *pasts],
        output_names=["logits", *presents],
        dynamic_axes=axes | prompts.output_axes(presents),
        accept=accept,
    )


class _SeveralTokensOnACache(Inputs):
    """The call that was exported, which greedy decoding never makes."""

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        label = "several tokens on a filled cache"
        yield dataclasses.replace(tracker.example, label=label, generated=True)

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        return generated_heading(sample)


def _without_padding(sample: Sample) -> list[Output]:
    """A padded position attends to nothing, so what it holds is arbitrary, and is never read."""
    mask = sample.inputs["attention_mask"] != 0
    if mask.all():
        return list(sample.expected)
    logits, *cache = sample.expected
    return [
        dataclasses.replace(logits, mask=mask[:, -logits.value.shape[1] :]),
        *(
            dataclasses.replace(each, mask=np.broadcast_to(mask[:, None], each.value.shape[:3]))
            if each.value.shape[2] == mask.shape[1]
            else each
            for each in cache
        ),
    ]


def _require_generating_model(model: Any) -> None:
    if not is_from_transformers(model):
        raise UsageError(
            f"check_generation takes a model of transformers, not a {type(model).__name__}; "
            "install onnxconform[transformers], or use check with steps and feedback"
        )
    if not model.can_generate():
        raise UsageError(
            f"{type(model).__name__} has no language-model head; "
            "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )


class Prompts:
    def __init__(self, step: DecodingStep, prompt: Any, mask: Any) -> None:
        self._step = step
        self._is_text = step.model.main_input_name == "input_ids"
        prompt, mask = self._checked(prompt, mask)
        self.traced = self._traced(prompt, mask)
        """The arguments to export with: a few tokens, on a cache of a few others."""
        self.starts = {"the prompt": self._start(prompt, mask)}
        """By label, the first call of each decoding."""
        if self._is_text and mask is not None and mask.all():
            self.starts["a padded batch"] = self._start(*self._padded(prompt[0], mask.dtype))

    @property
    def dynamic_axes(self) -> dict[str, Axes]:
        """For each argument but the cache."""
        step, new = self._step, self._new
        whole = "encoder_sequence_length" if step.is_encoder_decoder else f"{self._past} + {new}"
        lengths = {"input_ids": whole, "attention_mask": whole} if self._is_text else {}
        lengths |= {step.tokens: new, "position_ids": new}
        return {
            name: {0: "batch_size"} | ({1: lengths[name]} if name in lengths else {})
            for name in self.traced
            if name != CACHE
        }

    @property
    def cache_axes(self) -> Axes:
        return {0: "batch_size", 2: self._past}

    def output_axes(self, presents: Sequence[str]) -> dict[str, Axes]:
        grown = {0: "batch_size", 2: f"{self._past} + {self._new}"}
        return {"logits": {0: "batch_size", 1: self._new}} | dict.fromkeys(presents, grown)

    @property
    def _new(self) -> str:
        return "decoder_sequence_length" if self._step.is_encoder_decoder else "sequence_length"

    @property
    def _past(self) -> str:
        return f"past_{self._new}"

    def _checked(self, prompt: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
        if not isinstance(prompt, Tensor):
            hint = "; pass its input_ids and attention_mask" if isinstance(prompt, Mapping) else ""
            raise UsageError(f"input_ids must be a tensor, not a {type(prompt).__name__}{hint}")
        if not isinstance(mask, Tensor | None):
            raise UsageError(f"attention_mask must be a tensor, not a {type(mask).__name__}")
        if not self._is_text:
            return prompt, mask
        if prompt.ndim != 2 or not prompt.numel() or prompt.is_floating_point():
            raise UsageError(
                "input_ids must be integers of the shape (batch, length), with at least one token, "
                f"not {prompt.dtype} of the shape {tuple(prompt.shape)}"
            )
        mask = torch.ones_like(prompt) if mask is None else mask.long()
        if mask.shape != prompt.shape:
            raise UsageError(
                f"attention_mask has the shape {tuple(mask.shape)}, "
                f"and input_ids {tuple(prompt.shape)}"
            )
        if not mask.any(-1).all():
            raise UsageError("attention_mask hides a whole row, so there is nothing to go on from")
        return prompt, mask

    def _start(self, prompt: Tensor, mask: Tensor | None) -> Arguments:
        empty = [
            tuple(x.new_empty(len(prompt), x.shape[1], 0, x.shape[3]) for x in layer)
            for layer in self.traced[CACHE]
        ]
        return self._step.start(prompt, mask) | {CACHE: empty}

    def _padded(self, row: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The row and a part of it, padded on the side that such a model's users pad."""
        rows = (row if len(row) > 1 else row.repeat(2)).repeat(2, 1)
        mask, hidden = torch.ones_like(rows, dtype=dtype), rows.shape[1] // 2
        mask[1, slice(-hidden, None) if self._step.is_encoder_decoder else slice(hidden)] = 0
        pad = getattr(self._step.model.generation_config, "pad_token_id", None)
        return rows.masked_fill(mask == 0, pad if isinstance(pad, int) and pad >= 0 else 0), mask

    def _traced(self, prompt: Tensor, mask: Tensor | None) -> Arguments:
        step, rows = self._step, torch.zeros(_BATCH, dtype=torch.long)
        if self._is_text:
            assert mask is not None
            length = _ENCODED if step.is_encoder_decoder else _PAST + _NEW
            prompt = prompt[mask != 0].repeat(_BATCH * length)[: _BATCH * length].view(_BATCH, -1)
            mask = torch.ones_like(prompt, dtype=mask.dtype)
            # Or a tracer could freeze the shortcut that transformers takes where nothing is padded.
            mask[1, -1 if step.is_encoder_decoder else 0] = 0
        else:
            prompt, mask = prompt[rows], None if mask is None else mask[rows]
        whole = step.start(prompt, mask)
        if step.is_encoder_decoder:
            whole[step.tokens] = whole[step.tokens].repeat(1, _PAST + _NEW)
        per_token = {step.tokens, "position_ids"} & whole.keys()
        before = per_token | (set() if step.is_encoder_decoder else {"attention_mask"})
        cache = self._cache_after(whole | {name: whole[name][:, :_PAST] for name in before})
        return whole | {name: whole[name][:, _PAST:].clone() for name in per_token} | {CACHE: cache}

    def _cache_after(self, arguments: Arguments) -> list[tuple[Tensor, Tensor]]:
        step = private_copy(self._step).eval()
        try:
            returned, _ = returned_by(step, Call.of(step, (), arguments | {CACHE: []}))
        except Exception as error:
            raise rejection("the prompt", error) from error
        _, *cache = returned.values()
        if not cache or not all(torch.is_tensor(x) and x.ndim == 4 for x in cache):
            raise UsageError(no_plain_cache(step.model))
        return list(zip(cache[::2], cache[1::2], strict=True))
