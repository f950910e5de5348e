"""A transformers model's encoder, and one step of its decoder, on tensors with optimum's names."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from onnxconform.core.errors import UsageError
from onnxconform.pytorch.facade import Facade

Arguments = dict[str, Tensor]
PAST, PRESENT = "past_key_values", "present"
ENCODED, ENCODER_STATES = "last_hidden_state", "encoder_hidden_states"
ENCODER_MASK = "encoder_attention_mask"
HISTORY = "history"
"""The tokens that are in the cache. `generate()` knows them, and no graph does."""
BRANCH = "use_cache_branch"


class Encoder(Facade):
    def forward(self, **arguments: Tensor) -> Arguments:
        return {ENCODED: self._model.get_encoder()(**arguments).last_hidden_state}


class DecodingStep(Facade):
    """With a `history` it is a step of `generate()`. Without, it is the `forward` to export."""

    def __init__(self, model: Any) -> None:
        from transformers import DynamicCache

        super().__init__(model)
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        parameters = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in parameters and not self.is_encoder_decoder
        self.encoder_width = 0
        """Of the states that stand in for the encoder's, once a cache has made those needless."""
        self.keeps_all_logits = True
        # transformers renamed it in the course of version 5.
        self._cache_parameter = "cache" if "cache" in parameters else PAST
        has_other_state = any(getattr(DynamicCache(config=model.config), "is_linear", ()))
        if self._cache_parameter not in parameters or has_other_state:
            raise no_plain_cache(model)

    def forward(self, **given: Tensor) -> Arguments:
        from transformers import EncoderDecoderCache

        tokens, own = given["input_ids"], ".decoder" if self.is_encoder_decoder else ""
        cache, cross = _cache_in(given, own), _cache_in(given, ".encoder")
        has_cached_the_encoder = bool(cross.layers) and cross.layers[0].keys.shape[2] > 0
        if self.is_encoder_decoder:
            cache = EncoderDecoderCache(cache, cross)
        keywords = {self._cache_parameter: cache, "use_cache": True} | self._context(given, cross)
        if HISTORY in given:
            keywords = self._as_generate_prepares(given[HISTORY], tokens, keywords)
        else:
            keywords["decoder_input_ids" if self.is_encoder_decoder else "input_ids"] = tokens

        out = self._model(**keywords)
        logits, cache = out.logits, out[self._cache_parameter]
        if HISTORY in given:  # The model may have chosen to start again from the first token.
            logits = logits[:, -tokens.shape[1] if self.keeps_all_logits else -1 :]
        parts = {own: cache.self_attention_cache if self.is_encoder_decoder else cache}
        if self.is_encoder_decoder and (BRANCH in given or not has_cached_the_encoder):
            parts[".encoder"] = cache.cross_attention_cache
        return {"logits": logits} | {
            f"{PRESENT}.{number}{part}.{kind}": tensor
            for number in range(len(parts[own].layers))
            for part, each in parts.items()
            for layer in [each.layers[number]]
            for kind, tensor in (("key", layer.keys), ("value", layer.values))
        }

    def _context(self, given: Arguments, cross: Any) -> dict[str, Any]:
        from transformers.modeling_outputs import BaseModelOutput

        if not self.is_encoder_decoder:
            names = ["attention_mask", *(["position_ids"] if self.takes_positions else [])]
            return {name: given[name] for name in names}
        states: Any = given.get(ENCODER_STATES)
        if states is None:
            keys = cross.layers[0].keys
            states = keys.new_zeros(keys.shape[0], keys.shape[2], self.encoder_width)
        mask = given.get(ENCODER_MASK)
        return {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask}

    def _as_generate_prepares(
        self, history: Tensor, tokens: Tensor, keywords: dict[str, Any]
    ) -> dict[str, Any]:
        from transformers import GenerationMixin

        sequence, past = torch.cat([history, tokens], 1), history.shape[1]
        if self.takes_positions:  # It gets those of the whole sequence.
            earlier = positions_for(keywords["attention_mask"])[:, :past].to(
                keywords["position_ids"]
            )
            keywords["position_ids"] = torch.cat([earlier, keywords["position_ids"]], 1)
        # Each version of transformers 5 has one of these, or both, to say which tokens are new.
        new = {
            "next_sequence_length": tokens.shape[1],
            "cache_position": torch.arange(past, sequence.shape[1], device=tokens.device),
        }
        known = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
        keywords |= {name: value for name, value in new.items() if name in known}
        prepare = self._model.prepare_inputs_for_generation
        return dict(prepare(sequence, is_first_iteration=not past, **keywords))


def _cache_in(given: Arguments, part: str) -> Any:
    """Without a config every layer keeps all its tokens, and the mask makes a sliding window."""
    from transformers import DynamicCache

    cache, number = DynamicCache(), 0
    while (name := f"{PAST}.{number}{part}") + ".key" in given:
        key, value = given[f"{name}.key"], given[f"{name}.value"]
        cache.update(key[:, :, :0], value[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = key, value
        number += 1
    return cache


def positions_for(mask: Tensor) -> Tensor:
    return (mask.cumsum(-1) - 1).clamp(min=0)


def is_cross_attention(name: str) -> bool:
    return ".encoder." in name


def as_input(output: str) -> str:
    """The name under which a later call takes that output."""
    return ENCODER_STATES if output == ENCODED else output.replace(PRESENT, PAST, 1)


def no_plain_cache(model: Any) -> UsageError:
    return UsageError(
        f"{type(model).__name__} keeps other state than keys and values; "
        "pass that state to check, with steps and feedback"
    )
