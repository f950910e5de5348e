"""The calls that one decoder graph gets: for a prompt, for each next token, and at any size."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnxconform.generation.facades import (
    BRANCH,
    ENCODED,
    ENCODER_MASK,
    ENCODER_STATES,
    HISTORY,
    PAST,
    Arguments,
    DecodingStep,
    Encoder,
    as_input,
    is_cross_attention,
    no_plain_cache,
    positions_for,
)
from onnxconform.generation.prompts import PaddingSide, Prompt
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.eager import rejection
from onnxconform.pytorch.state.copies import private_copy, returned_by


class Caching(Enum):
    """Which steps a graph serves."""

    NONE = auto()
    """It takes no cache, so it reads the whole sequence in each."""
    ALWAYS = auto()
    """All of them, from an empty cache on."""
    AFTER_THE_PROMPT = auto()
    """Those that go on from the cache which another graph has filled."""


class Opening(NamedTuple):
    """Eager's first step from a prompt."""

    prompt: Prompt
    context: Arguments
    """What the decoder gets from the encoder."""
    returned: Arguments


@dataclass(frozen=True)
class Decoder:
    model: Any
    prompt: Prompt
    caching: Caching
    padding: PaddingSide | None = "left"
    """Where the graph expects it in its own tokens. None if it takes no padded batch."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """Of the graph's inputs. Those that eager does not need, it gets only if they are here."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The graph's own, where they are not optimum's."""

    @functools.cached_property
    def step(self) -> DecodingStep:
        return DecodingStep(self.model)

    def name_of(self, name: str) -> str:
        return self.names.get(name, name)

    @property
    def mask_name(self) -> str:
        return "decoder_attention_mask" if self.prompt.encoder else "attention_mask"

    @functools.cached_property
    def openings(self) -> list[Opening]:
        side = self.padding and ("right" if self.prompt.encoder else self.padding)
        step, encoder = private_copy((self.step, Encoder(self.model)))
        found = [self._opened(step, encoder, each) for each in self.prompt.and_a_padded_batch(side)]
        _, *cache = found[0].returned.values()
        if not cache or not all(torch.is_tensor(x) and x.ndim == 4 for x in cache):
            raise no_plain_cache(self.model)
        return found

    def first_call(self, opening: Opening) -> Arguments:
        prompt, context, returned = opening
        empty = {name: x[:, :, :0] for name, x in self._cache_in(returned).items()}
        first = self._call(prompt.tokens, prompt.mask, 0, context | empty)
        resumes = self.caching is Caching.AFTER_THE_PROMPT
        return self.greedy(first, returned) if resumes else first

    def greedy(self, last: Arguments, returned: Arguments) -> Arguments:
        """The call that goes on with the likeliest token."""
        logits, sequence = returned["logits"], torch.cat([last[HISTORY], last["input_ids"]], 1)
        mask = last.get(self.mask_name, torch.ones_like(sequence))
        final = mask[:, -logits.shape[1] :].cumsum(-1).argmax(-1)  # Padding may follow it.
        tokens = logits[torch.arange(len(logits)), final].argmax(-1, keepdim=True)
        carried = {name: x for name, x in last.items() if name.startswith(("encoder_", PAST))}
        # After its first step, a merged decoder returns placeholders for cross-attention's cache.
        carried |= {
            name: x
            for name, x in self._cache_in(returned).items()
            if not (is_cross_attention(name) and last[HISTORY].shape[1])
        }
        return self._call(
            torch.cat([sequence, tokens.to(sequence.dtype)], 1),
            torch.cat([mask, torch.ones_like(mask[:, :1])], 1),
            0 if self.caching is Caching.NONE else sequence.shape[1],
            carried,
        )

    def made_up(
        self, sequence: Tensor, mask: Tensor, past: int, encoded: int | None = None
    ) -> Arguments:
        """A call with a cache like the prompt's, so that no model has to read `past` tokens.

        `encoded` is the length of the encoder's text.
        """
        prompt, context, returned = self.openings[0]
        carried, generator = {}, torch.Generator().manual_seed(0)
        for name, x in (context | self._cache_in(returned)).items():
            is_cache = name.startswith(PAST)
            is_own = is_cache and not is_cross_attention(name)
            axis = 2 if is_cache else 1
            length = (prompt.is_text and encoded) or x.shape[axis]
            length = past if is_own or (is_cache and not past) else length
            x = _cycled(_cycled(x, 0, len(sequence)), axis, length)
            if is_own:  # Among equal keys, it would not matter which are attended to.
                x = x * (0.5 + torch.rand(x.shape, generator=generator)).to(x)
            carried[name] = x
        if prompt.is_text and ENCODER_MASK in carried:
            carried[ENCODER_MASK] = torch.ones_like(carried[ENCODER_MASK])
            carried[ENCODER_MASK][1:2, 1:][:, -1:] = 0
        return self._call(sequence, mask, past, carried)

    def _call(self, sequence: Tensor, mask: Tensor, past: int, carried: Arguments) -> Arguments:
        device, step = sequence.device, self.step
        derived = {
            "input_ids": sequence[:, past:],
            self.mask_name: mask,
            "position_ids": positions_for(mask)[:, past:],
            "cache_position": torch.arange(past, sequence.shape[1], device=device),
            BRANCH: torch.tensor([past > 0], device=device),
            "num_logits_to_keep": torch.tensor(0, device=device),  # Which stands for all.
        }
        needed = {"input_ids", "attention_mask", *(["position_ids"] * step.takes_positions)}
        taken = {name: x for name, x in derived.items() if name in needed or name in self.dtypes}
        call = taken | carried | {HISTORY: sequence[:, :past].long()}
        return {
            name: (
                x if x.is_floating_point() else x.to(self.dtypes.get(name, x.dtype))
            ).contiguous()
            for name, x in call.items()
        }

    def _cache_in(self, returned: Arguments) -> Arguments:
        cache = {as_input(name): x for name, x in returned.items() if name != "logits"}
        return {} if self.caching is Caching.NONE else cache

    def _opened(self, step: DecodingStep, encoder: Encoder, prompt: Prompt) -> Opening:
        def run(facade: torch.nn.Module, arguments: Arguments) -> Arguments:
            try:
                return dict(returned_by(facade.eval(), Call.of(facade, (), arguments))[0])
            except Exception as error:
                raise rejection(prompt.label, error) from error

        context = {}
        if prompt.encoder:
            context[ENCODER_STATES] = run(encoder, prompt.encoder)[ENCODED]
        if "attention_mask" in prompt.encoder:
            context[ENCODER_MASK] = prompt.encoder["attention_mask"]
        return Opening(
            prompt, context, run(step, self._call(prompt.tokens, prompt.mask, 0, context))
        )


def _cycled(x: Tensor, axis: int, length: int) -> Tensor:
    return x.index_select(axis, torch.arange(length, device=x.device) % x.shape[axis])
