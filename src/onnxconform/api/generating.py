"""`check_generation`: greedy decoding with a transformers model and its cache."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch

from onnxconform.api.exports import ExportTask
from onnxconform.api.keywords import GenerationOptions, Options
from onnxconform.api.prompts import Prompts, require_generating_model
from onnxconform.backends.providers import CPU
from onnxconform.core.accuracy import ANY_NUMBERS
from onnxconform.core.compare import Output
from onnxconform.core.result import Result
from onnxconform.core.sample import Sample
from onnxconform.execution.runner import run_task
from onnxconform.pytorch.arguments import tensors_like
from onnxconform.pytorch.copying import private_copy
from onnxconform.pytorch.decoding import CACHE, DecodingStep
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.half_precision import in_float32
from onnxconform.pytorch.stepping import EagerSteps
from onnxconform.verifier.case import Case
from onnxconform.verifier.inputs import Given, Inputs, generated_heading
from onnxconform.verifier.survey import Survey
from onnxconform.verifier.workspace import Workspace

_WIDENED = "onnxruntime cannot run bfloat16 on the CPU, so a float32 copy of the model was checked"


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
    return run_task(GenerationTask(model, input_ids, attention_mask, parsed), parsed.policy)


def generation_options(given: Mapping[str, Any], steps: int) -> Options:
    options = Options.parse({**given, "probe": given.get("probe") or False}, GenerationOptions)
    return dataclasses.replace(options, steps=steps)


@dataclass(frozen=True)
class GenerationTask(ExportTask):
    """Its `args` are the prompt, and its `kwargs` the prompt's mask."""

    def __post_init__(self) -> None:
        require_generating_model(self.model)

    @property
    def is_a_plain_check(self) -> bool:
        return False

    @contextlib.contextmanager
    def process_state(self) -> Iterator[None]:
        """As in `generate`. With gradients, dynamo cannot export attention with a learned bias."""
        with super().process_state(), torch.no_grad():
            yield

    def case(self, workspace: Workspace) -> Case:
        workspace.report(Eager.activity)
        model, notes = self._runnable_model()
        step = DecodingStep(model)
        prompts = Prompts(step, self.args, self.kwargs)
        options = self._options_for(step, prompts)
        export = ExportTask(step, (), prompts.traced, options, warm=self.warm)
        case = export.case(workspace)
        eager = case.reference
        assert isinstance(eager, Eager)
        starts = [
            eager.given_sample(label, tensors_like(eager.example, arguments, label))
            for label, arguments in prompts.starts.items()
        ]
        given = Given(starts, later_steps=EagerSteps(eager, self.options.steps, step.greedy))
        return case.but(
            inputs=[given, _SeveralTokensOnACache(), *case.inputs[1:]],
            masking=None if step.is_encoder_decoder else _without_padding,
            notes=[*notes, *case.notes],
        )

    def _runnable_model(self) -> tuple[Any, list[str]]:
        """With notes. transformers loads many checkpoints in bfloat16, whatever the device."""
        backend = self.options.resolved_backend()
        is_on_the_cpu = all(name == CPU for name, _ in backend.providers)
        if self.model.dtype != torch.bfloat16 or not (
            backend.name == "onnxruntime" and is_on_the_cpu
        ):
            return self.model, []
        return private_copy(self.model, in_float32), [_WIDENED]

    def _options_for(self, step: DecodingStep, prompts: Prompts) -> Options:
        layers = len(prompts.traced[CACHE])
        pasts, presents = (step.cache_names(name, layers) for name in (CACHE, "present"))
        axes = prompts.dynamic_axes | dict.fromkeys(pasts, prompts.cache_axes)
        accept = self.options.accept
        if accept is not None:  # An error in the cache counts by what it does to the next logits.
            chosen = accept if isinstance(accept, Mapping) else {"logits": accept}
            accept = dict.fromkeys(presents, ANY_NUMBERS) | dict(chosen)
        return dataclasses.replace(
            self.options,
            input_names=[*prompts.dynamic_axes, *pasts],
            output_names=["logits", *presents],
            dynamic_axes=axes | prompts.output_axes(presents),
            accept=accept,
        )


class _SeveralTokensOnACache(Inputs):
    """The call that was exported, which greedy decoding never makes."""

    def samples(self, survey: Survey) -> Iterator[Sample]:
        label = "several tokens on a filled cache"
        yield dataclasses.replace(survey.example, label=label, generated=True)

    def describe(self, sample: Sample, survey: Survey) -> str:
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
