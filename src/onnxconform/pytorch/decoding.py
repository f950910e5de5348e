"""A transformers model as one step of decoding, with its cache as plain tensors.

The names are those of optimum's exports. One step serves for the prompt too, with an empty cache.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from onnxconform.core.errors import UsageError
from onnxconform.pytorch.facade import Facade

Arguments = dict[str, Any]
CACHE = "past_key_values"


class DecodingStep(Facade):
    """`arguments` has the model's own keyword arguments, and the cache as (key, value) pairs."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        self.tokens = "decoder_input_ids" if self.is_encoder_decoder else "input_ids"
        """The name of the argument that takes the new tokens."""
        parameters = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in parameters and not self.is_encoder_decoder
        # transformers renamed it in the course of version 5.
        self._cache_parameter = "cache" if "cache" in parameters else CACHE
        if self._cache_parameter not in parameters or _has_other_state(model):
            raise UsageError(no_plain_cache(model))

    @property
    def model(self) -> Any:
        return self._model

    def forward(self, **arguments: Any) -> Arguments:
        from transformers import DynamicCache, EncoderDecoderCache

        # Without a config every layer keeps all its tokens, and the mask makes a sliding window.
        cache = DynamicCache()
        for number, (key, value) in enumerate(arguments.pop(CACHE)):
            cache.update(key[:, :, :0], value[:, :, :0], number)
            cache.layers[number].keys, cache.layers[number].values = key, value
        whole = EncoderDecoderCache(cache, DynamicCache()) if self.is_encoder_decoder else cache
        logits = self.model(**arguments, **{self._cache_parameter: whole}, use_cache=True).logits
        tensors = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        names = self.cache_names("present", len(cache.layers))
        return {"logits": logits, **dict(zip(names, tensors, strict=True))}

    def cache_names(self, prefix: str, layers: int) -> list[str]:
        part = ".decoder" if self.is_encoder_decoder else ""
        return [f"{prefix}.{n}{part}.{kind}" for n in range(layers) for kind in ("key", "value")]

    def start(self, prompt: Tensor, mask: Tensor | None) -> Arguments:
        """The first call's arguments, but for the cache."""
        arguments = {self.model.main_input_name: prompt}
        if mask is not None:
            arguments["attention_mask"] = mask
        if self.is_encoder_decoder:
            first = torch.full((len(prompt), 1), _start_token(self.model), device=prompt.device)
            arguments[self.tokens] = first
        elif self.takes_positions:
            assert mask is not None
            arguments["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)
        return arguments

    def greedy(self, arguments: Arguments, returned: Arguments) -> Arguments:
        """The feedback that goes on with the likeliest token."""
        logits, *cache = returned.values()
        last = torch.full((len(logits),), logits.shape[1] - 1, device=logits.device)
        changes: Arguments = {CACHE: list(zip(cache[::2], cache[1::2], strict=True))}
        if not self.is_encoder_decoder:
            mask = arguments["attention_mask"]
            last = mask[:, -logits.shape[1] :].cumsum(-1).argmax(-1)  # Padding may follow it.
            changes["attention_mask"] = torch.cat([mask, torch.ones_like(mask[:, :1])], -1)
            if self.takes_positions:
                changes["position_ids"] = mask.sum(-1, keepdim=True).long()
        tokens = logits[torch.arange(len(logits)), last].argmax(-1, keepdim=True)
        return changes | {self.tokens: tokens.to(arguments[self.tokens].dtype)}


def no_plain_cache(model: Any) -> str:
    return (
        f"{type(model).__name__} keeps other state than keys and values; "
        "pass that state to check, with steps and feedback"
    )


def _has_other_state(model: Any) -> bool:
    """As a state-space or a linear-attention layer has."""
    from transformers import DynamicCache

    return any(getattr(DynamicCache(config=model.config), "is_linear", ()))


def _start_token(model: Any) -> int:
    configs = (model.generation_config, model.config)
    names = ("decoder_start_token_id", "bos_token_id")
    found = (getattr(config, name, None) for name in names for config in configs)
    if (token := next((each for each in found if isinstance(each, int)), None)) is None:
        raise UsageError("the model's generation_config has no decoder_start_token_id; set one")
    return token
