"""What turns the check of an encoder or of one decoding step into a check of generation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from onnxconform.comparison.masks import by_leading_axes
from onnxconform.comparison.postprocess import Postprocess
from onnxconform.core.accuracy import ANY_NUMBERS
from onnxconform.core.compare import Output
from onnxconform.core.sample import NamedValues, Sample, converted
from onnxconform.core.steps import FirstStep, LaterStep
from onnxconform.core.tolerance import Array
from onnxconform.execution.folder import Outputs
from onnxconform.generation.decoder import Caching, Decoder
from onnxconform.generation.facades import (
    ENCODED,
    HISTORY,
    Arguments,
    as_input,
    is_cross_attention,
)
from onnxconform.generation.probes import BATCH, CACHED, ENCODER_LENGTH, NEW, DecoderProbes
from onnxconform.generation.prompts import PADDED, Prompt
from onnxconform.options.parsed import Options, chosen_comparator, chosen_probes
from onnxconform.probes.domain import Domain, renamed
from onnxconform.pytorch.calls.arguments import Call, tensors_like
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.modes.rounding import in_float32
from onnxconform.pytorch.state.copies import private_copy
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.pytorch.steps import EagerSteps
from onnxconform.verifier.check import Check
from onnxconform.verifier.inputs import Given, Inputs

_AXES = {name: name for name in (BATCH, NEW, CACHED, ENCODER_LENGTH)} | {
    "decoder_sequence_length": NEW,
    "past_decoder_sequence_length": CACHED,
}
_STEPS_OF_THE_PADDED_BATCH = 4


@contextlib.contextmanager
def as_in_generate() -> Iterator[None]:
    """With gradients, dynamo cannot export attention with a learned bias."""
    with as_for_a_check(), torch.no_grad():
        yield


def float32_copies(model: Any, prompt: Prompt) -> tuple[Any, Prompt]:
    return private_copy((model, prompt), in_float32)


def domain_of(options: Options, prompt: Prompt) -> Domain:
    """With one name for each axis, whatever the graphs call it."""
    inputs = prompt.encoder or ["input_ids"]
    return renamed(options.domain, _AXES, {name: name for name in inputs})


def options_for(options: Options, outputs: Sequence[str]) -> Options:
    """For the graph with these outputs. Its state counts by what it does to the next logits."""
    accept, is_encoder = options.accept, ENCODED in outputs

    def is_for_another_graph(name: Any) -> bool:
        return is_encoder != (name == ENCODED) or (
            name not in outputs and is_cross_attention(str(name))
        )

    if options.postprocess:  # Only its result counts, which is the decoder's.
        accept = {}
    if accept is not None:
        chosen = accept if isinstance(accept, Mapping) else {"logits": accept}
        own = {name: each for name, each in chosen.items() if not is_for_another_graph(name)}
        accept = dict.fromkeys((name for name in outputs if name != "logits"), ANY_NUMBERS) | own
    kept = [name for name in options.outputs or () if not is_for_another_graph(name)]
    unused: dict[str, Any] = {"sizes": {}, "values": {}, "probe": False, "postprocess": None}
    return options.but(accept=accept or None, outputs=kept or None, steps=1, **unused)


def encoding(check: Check, model: Any, prompt: Prompt, options: Options) -> Check:
    """`check` has the encoder as its reference."""
    eager, domain = _eager_of(check), domain_of(options, prompt)
    axes = check.contract.dynamic_axes
    can_pad = any(axis.axis == 0 for axis in axes) and 2 in domain.sizes.get(BATCH, [2])
    prompts = prompt.and_a_padded_batch("right" if can_pad else None)

    def read(drawn: Any, label: str) -> NamedValues:
        return _inputs_of(eager, Prompt.of(model, drawn).encoder, label)

    masks = eager.input_names[1:] if prompt.is_text else ()
    return check.but(
        inputs=[
            Given([_sample_of(eager, each.encoder, each.label) for each in prompts]),
            *chosen_probes(options, domain, read),
        ],
        masking=by_leading_axes(lambda inputs: inputs[masks[0]]) if masks else None,
    )


def generating(decoder: Decoder, example: Arguments) -> Eager:
    """A step of `generate()`, on the graph's names."""
    names = [decoder.name_of(name) for name in example]
    eager = Eager(decoder.step, Call.of(decoder.step, (), example), names, training=False)
    eager.needs_each_input = False  # A graph may work out positions, and has no history.
    return eager


def decoding(check: Check, decoder: Decoder, options: Options) -> Check:
    """`check` has `generating` as its reference."""
    eager, starts = _eager_of(check), []
    before = int(decoder.caching is Caching.AFTER_THE_PROMPT)
    for opening in decoder.openings:
        start = _sample_of(eager, decoder.first_call(opening), opening.prompt.label)
        starts.append(replace(start, inputs=FirstStep(start.inputs, before)))
    steps = EagerSteps(eager, options.steps - before, decoder.greedy)
    few = replace(steps, steps=min(steps.steps, _STEPS_OF_THE_PADDED_BATCH))
    given = Given(
        starts, later_steps=lambda x, notes: (few if x.label == PADDED else steps)(x, notes)
    )
    expected, notes = check.example.expected, list(check.notes)
    names = [_name_of(output.path) for output in expected]
    postprocess = _postprocess(options.postprocess, decoder, check.example)
    gate = options if postprocess else options_for(options, names)
    return check.but(
        inputs=[given, *_probes(eager, decoder, options)],
        comparator=chosen_comparator(gate, expected, names, notes, postprocess),
        masking=None if postprocess else partial(_counted, decoder),
        postprocess=postprocess,
        notes=notes,
    )


def fed_by(check: Check, earlier: Sequence[Outputs]) -> Check | None:
    """On what earlier graphs gave for each prompt, if it takes any of that. It has no probes."""
    given, starts, is_fed = check.inputs[0], [], False
    assert isinstance(given, Given)
    for start in given.given:
        if not isinstance(start.inputs, FirstStep):
            return None
        own = {
            name: x.astype(right.dtype)
            for outputs in earlier
            for output, x in outputs.get(start.label, {}).items()
            if (right := start.inputs.get(name := as_input(output))) is not None and right.size
        }
        starts.append(replace(start, inputs=start.inputs.with_own(own)))
        is_fed |= bool(own)
    return check.but(inputs=[replace(given, given=starts)]) if is_fed else None


def _probes(eager: Eager, decoder: Decoder, options: Options) -> list[Inputs]:
    domain, inputs_of = domain_of(options, decoder.prompt), partial(_inputs_of, eager)

    def read(drawn: Any, label: str) -> NamedValues:
        prompt = Prompt.of(decoder.model, drawn)
        past = prompt.tokens.shape[1] - 1 if decoder.caching is Caching.AFTER_THE_PROMPT else 0
        return inputs_of(decoder.made_up(prompt.tokens, prompt.mask, past), label)

    # The caller's function draws prompts, and an encoder-decoder's go to its encoder.
    if callable(options.probe) and not decoder.prompt.encoder:
        return chosen_probes(options, domain, read)
    probes = DecoderProbes(decoder, inputs_of, domain, vary_values=options.probe != "shapes")
    return [probes] if options.probe else []


def _counted(decoder: Decoder, sample: Sample) -> list[Output]:
    """The outputs, as far as a decoding reads them."""
    inputs, has_cached = sample.inputs, bool(sample.inputs[HISTORY].size)
    length = inputs[HISTORY].shape[1] + inputs[decoder.name_of("input_ids")].shape[1]
    shape = len(inputs[HISTORY]), length
    # A padded position attends to nothing, so what it holds is arbitrary.
    tokens = cached = inputs.get(decoder.name_of(decoder.mask_name), np.ones(shape)) != 0
    if decoder.padding == "right" and has_cached:  # Such a graph writes over the padding.
        cached = tokens & tokens.all(-1, keepdims=True)
    if decoder.caching is Caching.NONE and isinstance(inputs, LaterStep):
        tokens = tokens & (np.arange(length) == length - 1)  # The others have been counted.

    def counted(output: Output) -> Output:
        x = output.value
        if x.ndim == 3:
            mask = tokens[:, -x.shape[1] :]
        elif x.shape[2] == length and not is_cross_attention(output.path):
            mask = np.broadcast_to(cached[:, None], x.shape[:3])
        else:
            return output
        return output if mask.all() else replace(output, mask=mask)

    return list(map(counted, sample.expected))


def _postprocess(function: Any, decoder: Decoder, example: Sample) -> Postprocess | None:
    def of_a_step(inputs: dict[str, Array], outputs: dict[str, Array]) -> Any:
        """The logits of padding are arbitrary, so both sides have zeros there."""
        if (mask := inputs.get(decoder.name_of(decoder.mask_name))) is not None:
            outputs["logits"][mask[:, -outputs["logits"].shape[1] :] == 0] = 0
        return function(inputs, outputs)

    def by_name(outputs: Mapping[str, Array]) -> dict[str, Array]:
        return {_name_of(path): x for path, x in outputs.items()}

    if function is None:
        return None
    return Postprocess(of_a_step, lambda x: dict(converted(x, np.copy)), by_name, example)


def _name_of(path: str) -> str:
    return path.removeprefix('out["').removesuffix('"]')


def _eager_of(check: Check) -> Eager:
    assert isinstance(check.reference, Eager)
    return check.reference


def _inputs_of(eager: Eager, call: Arguments, label: str) -> NamedValues:
    return eager.inputs_of(tensors_like(eager.example, call, label, are_by_name=True))


def _sample_of(eager: Eager, call: Arguments, label: str) -> Sample:
    return eager.given_sample(label, tensors_like(eager.example, call, label, are_by_name=True))
