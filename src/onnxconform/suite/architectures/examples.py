"""The inputs that the architectures are exported with, and which of their axes are dynamic."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

VOCABULARY = 50
BOS, PAD, EOS = range(3)
# No two sizes are alike, or an exporter could take one for another and still be right.
BATCH, LENGTH, TARGET_LENGTH = 2, 11, 7
IMAGE_SIZE, PATCH_SIZE = 24, 8
MEL_BINS, FRAMES = 10, 26
# Short enough for each window to hold a word; see `_mask`.
_PADDING = 2
_SAMPLES = 130


@dataclass(frozen=True)
class Input:
    name: str
    """The parameter of `forward` that takes it."""
    draw: Callable[[], Tensor]
    axes: Mapping[int, str]
    """Those that are dynamic."""


def _mask(length: int, padding: int = _PADDING) -> Tensor:
    """Padded on the right, so that each position attends to something.

    What one that attends to nothing gives is a fault of its own, which `TestAttention` has.
    """
    mask = torch.ones(BATCH, length, dtype=torch.int64)
    mask[-1, -padding:] = 0
    return mask


def _ids(length: int) -> Tensor:
    ids = torch.randint(EOS + 1, VOCABULARY, (BATCH, length))
    return ids.masked_fill(_mask(length) == 0, PAD)


def _tokens(prefix: str, length: int, axis: str) -> tuple[Input, Input]:
    axes = {0: "batch", 1: axis}
    return (
        Input(f"{prefix}input_ids", lambda: _ids(length), axes),
        Input(f"{prefix}attention_mask", lambda: _mask(length), axes),
    )


def _floats(name: str, shape: tuple[int, ...], axes: Mapping[int, str]) -> tuple[Input]:
    return (Input(name, lambda: torch.randn(BATCH, *shape), axes),)


_BATCH_ONLY = {0: "batch"}
_SOUND = {0: "batch", 1: "samples"}
_SQUARE = (3, IMAGE_SIZE, IMAGE_SIZE)
_TARGET = _tokens("decoder_", TARGET_LENGTH, "target")

TEXT = _tokens("", LENGTH, "sequence")
TEXT_AND_TARGET = (*TEXT, *_TARGET)
IMAGE = _floats("pixel_values", _SQUARE, _BATCH_ONLY)
IMAGE_OF_ANY_SIZE = _floats("pixel_values", (3, 40, 56), {0: "batch", 2: "height", 3: "width"})
WAVEFORM = _floats("input_values", (_SAMPLES,), _SOUND)
PADDED_WAVEFORM = (*WAVEFORM, Input("attention_mask", lambda: _mask(_SAMPLES, 40), _SOUND))
SPECTROGRAM = _floats("input_values", (FRAMES, MEL_BINS), _BATCH_ONLY)
SPEECH_AND_TARGET = (*_floats("input_features", (MEL_BINS, FRAMES), _BATCH_ONLY), *_TARGET)
# Each text is compared with each image, so their numbers need not agree.
TEXTS_AND_IMAGES = (*TEXT, Input("pixel_values", lambda: torch.randn(5, *_SQUARE), {0: "images"}))
