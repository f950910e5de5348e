"""What a decoding starts from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from onnxconform.core.errors import UsageError
from onnxconform.generation.facades import Arguments
from onnxconform.pytorch.calls.tree import is_from_transformers

PaddingSide = Literal["left", "right"]
STEPS = 16
PADDED = "a padded batch"


@dataclass(frozen=True)
class Prompt:
    label: str
    tokens: Tensor
    """The decoder's."""
    mask: Tensor
    encoder: Arguments
    """Its arguments, if the model has one."""
    pad_token: int

    @classmethod
    def of(cls, model: Any, main: Any, mask: Any = None, decoder_tokens: Any = None) -> Prompt:
        """`main` is text, or what the model takes in its place."""
        _require_generating_model(model)
        if not isinstance(main, Tensor):
            hint = "; pass its input_ids and attention_mask" if isinstance(main, Mapping) else ""
            raise UsageError(f"input_ids must be a tensor, not a {type(main).__name__}{hint}")
        if not isinstance(mask, Tensor | None):
            raise UsageError(f"attention_mask must be a tensor, not a {type(mask).__name__}")
        if model.main_input_name == "input_ids":
            _require_tokens("input_ids", main)
            mask = _mask_for(main, mask)
        pad = getattr(model.generation_config, "pad_token_id", None)
        pad = pad if isinstance(pad, int) and pad >= 0 else 0
        if not model.config.is_encoder_decoder:
            if decoder_tokens is not None:
                raise UsageError(
                    f"{type(model).__name__} has no encoder, so its prompt is input_ids; "
                    "leave out decoder_input_ids"
                )
            return cls("the prompt", main, mask, {}, pad)
        encoder = {model.main_input_name: main} | ({} if mask is None else {"attention_mask": mask})
        tokens = _decoder_prompt(model, decoder_tokens, len(main)).to(main.device)
        return cls("the prompt", tokens, torch.ones_like(tokens), encoder, pad)

    @property
    def is_text(self) -> bool:
        return not self.encoder or "input_ids" in self.encoder

    def and_a_padded_batch(self, side: PaddingSide | None) -> list[Prompt]:
        """Its first row and a part of that, unless it has padding of its own."""
        text = self.encoder.get("input_ids", self.tokens)
        if not (side and self.is_text and self.encoder.get("attention_mask", self.mask).all()):
            return [self]
        rows = text[:1].repeat(2, 1 if text.shape[1] > 1 else 2)
        mask = padding_mask(rows, side)
        rows, batch = rows.masked_fill(mask == 0, self.pad_token), replace(self, label=PADDED)
        if not self.encoder:
            return [self, replace(batch, tokens=rows, mask=mask)]
        encoder = {"input_ids": rows, "attention_mask": mask}
        tokens = self.tokens[[0, 0]]
        return [self, replace(batch, tokens=tokens, mask=torch.ones_like(tokens), encoder=encoder)]


def padding_mask(tokens: Tensor, side: PaddingSide | None) -> Tensor:
    """It hides half of the second row, if there is one."""
    mask, hidden = torch.ones_like(tokens, dtype=torch.long), tokens.shape[1] // 2
    if side and hidden:
        mask[1:2, slice(hidden) if side == "left" else slice(-hidden, None)] = 0
    return mask


def _require_generating_model(model: Any) -> None:
    if not is_from_transformers(model):
        raise UsageError(
            f"a generation check takes a model of transformers, not a {type(model).__name__}; "
            "install onnxconform[transformers], or use check with steps and feedback"
        )
    if not model.can_generate():
        raise UsageError(
            f"{type(model).__name__} has no language-model head; "
            "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )


def _require_tokens(name: str, tokens: Any) -> None:
    if not isinstance(tokens, Tensor):
        raise UsageError(f"{name} must be a tensor, not a {type(tokens).__name__}")
    if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
        raise UsageError(
            f"{name} must be integers of the shape (batch, length), with at least one token, "
            f"not {tokens.dtype} of the shape {tuple(tokens.shape)}"
        )


def _mask_for(tokens: Tensor, given: Tensor | None) -> Tensor:
    mask = (torch.ones_like(tokens) if given is None else given).long()
    if mask.shape != tokens.shape:
        raise UsageError(
            f"attention_mask has the shape {tuple(mask.shape)}, and input_ids {tuple(tokens.shape)}"
        )
    if not mask.any(-1).all():
        raise UsageError("attention_mask hides a whole row, so there is nothing to go on from")
    return mask


def _decoder_prompt(model: Any, given: Any, rows: int) -> Tensor:
    """As in `generate()`, the start token goes in front unless it is there."""
    configs = (model.generation_config, model.config)
    names = ("decoder_start_token_id", "bos_token_id")
    found = (getattr(config, name, None) for name in names for config in configs)
    if (token := next((each for each in found if isinstance(each, int)), None)) is None:
        raise UsageError("the model's generation_config has no decoder_start_token_id; set one")
    start = torch.full((rows, 1), token)
    if given is None:
        return start
    _require_tokens("decoder_input_ids", given)
    if len(given) not in (1, rows):
        raise UsageError(f"decoder_input_ids has {len(given)} rows, and the encoder's input {rows}")
    tokens: Tensor = given.cpu().long().repeat(rows // len(given), 1)
    return tokens if (tokens[:, 0] == token).any() else torch.cat([start, tokens], 1)
