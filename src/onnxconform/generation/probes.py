"""A decoder's probes: calls that a decoding could make, each one step and so cheap on any model."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from onnxconform.core.sample import NamedValues, Sample
from onnxconform.generation.decoder import Caching, Decoder
from onnxconform.generation.facades import BRANCH, Arguments, is_cross_attention
from onnxconform.generation.prompts import padding_mask
from onnxconform.probes.domain import Domain
from onnxconform.probes.prober import Prober
from onnxconform.probes.series import GeneratedInputs
from onnxconform.verifier.axes import fixed_sizes
from onnxconform.verifier.coverage import CoverageTracker

BATCH, NEW, CACHED = "batch_size", "sequence_length", "past_sequence_length"
ENCODER_LENGTH = "encoder_sequence_length"
# The long prompt has this many tokens for each weight, within these bounds.
_PROMPT_WORK, _SHORTEST_LONG_PROMPT, _LONGEST_PROMPT = 1 << 33, 16, 520
_CACHE_BYTES, _LONGEST_CACHE = 1 << 25, 1 << 14
_MOST_LIMITS, _FURTHEST = 4, 1 << 24
_NAMES_OF_THE_CONTEXT = ("max_target_positions", "max_position_embeddings", "max_seq_len")


class _Sizes(NamedTuple):
    batch: int
    cached: int
    new: int
    encoded: int | None = None
    skipped: int = 0
    """By so much the positions are ahead, in place of a cache that would be too large."""

    def __str__(self) -> str:
        parts = [
            f"{self.new} token{'s' * (self.new > 1)}",
            self.cached and f"on a cache of {self.cached}",
            self.skipped and f"from position {self.cached + self.skipped}",
            self.batch > 1 and f"in each of {self.batch} rows",
            self.encoded and f"for a text of {self.encoded}",
        ]
        return " ".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True)
class DecoderProbes(GeneratedInputs):
    decoder: Decoder
    inputs_of: Callable[[Arguments, str], NamedValues]
    """It also takes the call's label."""
    domain: Domain
    vary_values: bool

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        prober = Prober(tracker)
        admitted = (self._nearest(sizes, tracker) for sizes in self._wanted(tracker))
        for sizes in dict.fromkeys(filter(self._is_served, admitted)):
            inputs = self.inputs_of(self._call(sizes, prober.rng), str(sizes))
            if sample := prober.accepted(str(sizes), inputs):
                yield replace(sample, is_typical=True)

    def advise(self, sample: Sample, tracker: CoverageTracker) -> str:
        ranges = f"{NEW!r}: (1, most), {CACHED!r}: (0, most)"
        return f"if the model is not meant for this length, narrow the check: sizes={{{ranges}}}"

    def _wanted(self, tracker: CoverageTracker) -> Iterator[_Sizes]:
        """The plainest come first."""
        prompt, context = self._longest_prompt, self._context
        other_text = 7 if self.decoder.prompt.encoder else None
        yield from (_Sizes(1, 0, 1, other_text and 1), _Sizes(1, 1, 1, other_text and 1))
        yield from (_Sizes(3, 0, 6, other_text), _Sizes(3, 6, 1, other_text), _Sizes(1, 4, 3))
        for limit in _limits(tracker, context or _FURTHEST):
            if limit < prompt:  # On this very step, `generate()` may read all the tokens again.
                yield from (_Sizes(1, limit, 1), _Sizes(1, 0, limit + 1))
            yield self._reaching(limit + 2)
        yield _Sizes(1, 0, min(prompt, context or prompt), other_text and prompt)
        yield self._reaching(context or self._longest_cache)
        for end in (0, -1):
            ends = {name: sizes[end] for name, sizes in self.domain.sizes.items()}
            yield from (_Sizes(ends[BATCH], n, 1) for n in (0, 1) if BATCH in ends)
            yield from (_Sizes(1, n, ends[NEW]) for n in (0, 1) if NEW in ends)
            yield from [_Sizes(1, ends[CACHED], 1)] if CACHED in ends else ()
            yield from (
                _Sizes(1, n, 1, ends[ENCODER_LENGTH]) for n in (0, 1) if ENCODER_LENGTH in ends
            )

    def _reaching(self, length: int) -> _Sizes:
        """The last step of a sequence of that length, or what comes nearest to it."""
        decoder = self.decoder
        cached = 0 if decoder.caching is Caching.NONE else min(length - 1, self._longest_cache)
        # The graphs that can take a left-padded batch are those that read the positions.
        can_skip = decoder.step.takes_positions and decoder.padding == "left"
        is_free = can_skip and not {NEW, CACHED} & self.domain.sizes.keys()
        return _Sizes(1, cached, 1, skipped=length - 1 - cached if is_free else 0)

    def _nearest(self, sizes: _Sizes, tracker: CoverageTracker) -> _Sizes:
        """That the graph and the caller's `sizes` admit."""
        fixed, tokens = fixed_sizes(tracker.model), self.decoder.name_of("input_ids")
        admitted: dict[str, Sequence[int]] = dict(self.domain.sizes)
        admitted |= {
            n: [fixed[tokens, a]] for a, n in enumerate((BATCH, NEW)) if (tokens, a) in fixed
        }

        def nearest(name: str, size: int) -> int:
            options = admitted.get(name, [size])
            return options[min(bisect.bisect_left(options, size), len(options) - 1)]

        has_open_text = any(axis.formula.text == ENCODER_LENGTH for axis in tracker.axes)
        encoded = sizes.encoded if self.decoder.prompt.is_text and has_open_text else None
        return sizes._replace(
            batch=nearest(BATCH, sizes.batch),
            cached=sizes.cached and nearest(CACHED, sizes.cached),
            new=nearest(NEW, sizes.new),
            encoded=encoded and nearest(ENCODER_LENGTH, encoded),
        )

    def _is_served(self, sizes: _Sizes) -> bool:
        caching = self.decoder.caching
        if not (sizes.batch and sizes.new):
            return False
        if not sizes.cached:
            return caching is not Caching.AFTER_THE_PROMPT
        # optimum traces a graph that follows the prompt with one token, and runs it so.
        takes_chunks = caching is Caching.ALWAYS and BRANCH not in self.decoder.dtypes
        # And GroupQueryAttention takes several on a cache only for one row.
        takes_chunks &= self.decoder.padding != "right" or sizes.batch == 1
        return caching is not Caching.NONE and (sizes.new == 1 or takes_chunks)

    def _call(self, sizes: _Sizes, rng: np.random.Generator) -> Arguments:
        decoder, shape = self.decoder, (sizes.batch, sizes.cached + sizes.new)
        prompt, _, returned = decoder.openings[0]
        if self.vary_values and "input_ids" not in self.domain.fixed:
            vocabulary = returned["logits"].shape[-1]
            drawn = rng.integers(vocabulary, size=shape)
            drawn[0, -2:] = (0, vocabulary - 1)[-shape[1] :]
            tokens = torch.from_numpy(self.domain.clipped("input_ids", drawn))
        else:
            tokens = torch.from_numpy(np.resize(prompt.tokens[prompt.mask != 0].cpu(), shape))
        tokens = tokens.to(prompt.tokens)
        can_pad = not prompt.encoder and (decoder.padding == "left" or not sizes.cached)
        mask = padding_mask(tokens, decoder.padding if can_pad else None)
        call = decoder.made_up(tokens, mask, sizes.cached, sizes.encoded)
        if sizes.skipped:
            call["position_ids"] = call["position_ids"] + sizes.skipped
        return call

    @functools.cached_property
    def _context(self) -> int | None:
        """How long a sequence the model is meant for."""
        config = self.decoder.model.config.get_text_config(decoder=True)
        found = (getattr(config, name, None) for name in _NAMES_OF_THE_CONTEXT)
        return next((each for each in found if isinstance(each, int) and each > 0), None)

    @functools.cached_property
    def _longest_prompt(self) -> int:
        weights = sum(weight.numel() for weight in self.decoder.model.parameters())
        return int(np.clip(_PROMPT_WORK // weights, _SHORTEST_LONG_PROMPT, _LONGEST_PROMPT))

    @functools.cached_property
    def _longest_cache(self) -> int:
        _, *cache = self.decoder.openings[0].returned.items()
        per_token = sum(x[0, :, 0].nbytes for name, x in cache if not is_cross_attention(name))
        return min(_CACHE_BYTES // per_token, _LONGEST_CACHE)


def _limits(tracker: CoverageTracker, most: int) -> list[int]:
    """The numbers that the model's code compares a length or a position with."""
    seen = tracker.usual
    numbers = {*(limit for _, limit in seen.size_limits), *seen.numbers.get("position_ids", ())}
    return sorted(int(n) for n in numbers if 1 < n <= most)[-_MOST_LIMITS:]
