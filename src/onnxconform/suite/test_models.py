"""Small versions of the models that people ship, where operators meet as they do in practice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, randn

from onnxconform.model_defs import CachedDecoder, ResidualCnn, TextEncoder, UpsamplingNetwork
from onnxconform.suite.support import Conform, each, min_opset, trained

VOCABULARY, WIDTH, HEADS = 11, 12, 3
BATCH = {0: "batch"}
IMAGES = {0: "batch", 2: "height", 3: "width"}
TOKENS = {0: "batch", 1: "sequence"}
CACHE = {0: "batch", 2: "seen"}


def decoder_inputs(layers: int, seen: int, new: int) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    shape = (2, HEADS, seen, WIDTH // HEADS)
    cache = [(randn(shape), randn(shape)) for _ in range(layers)]
    return torch.randint(VOCABULARY, (2, new)), cache


class TestModels:
    @each("axes", static={}, dynamic=IMAGES)
    def test_residual_cnn(self, conform: Conform, axes: dict[int, str]) -> None:
        model = trained(ResidualCnn(width=4, classes=5))
        conform(model, randn(2, 3, 13, 18), dynamic_axes={"images": axes})

    @min_opset(11)
    @each("axes", static={}, dynamic=IMAGES)
    def test_upsampling_network(self, conform: Conform, axes: dict[int, str]) -> None:
        model = trained(UpsamplingNetwork(width=4))
        conform(model, randn(2, 3, 7, 10), dynamic_axes={"images": axes})

    @min_opset(9)
    @each("axes", static={}, dynamic_batch=BATCH, dynamic_sequence=TOKENS)
    def test_text_encoder(self, conform: Conform, axes: dict[int, str]) -> None:
        model = trained(TextEncoder(VOCABULARY, WIDTH, HEADS, layers=1))
        tokens = torch.tensor([[4, 9, 1, 10, 4], [7, 2, 5, 0, 0]])
        conform(model, tokens, dynamic_axes={"tokens": axes})

    @min_opset(9)
    @each("layers, seen, new", prompt=(1, 0, 5), next_token=(2, 5, 1))
    def test_static_decoder(self, conform: Conform, layers: int, seen: int, new: int) -> None:
        model = trained(CachedDecoder(VOCABULARY, WIDTH, HEADS, layers))
        conform(model, decoder_inputs(layers, seen, new))

    @min_opset(9)
    def test_one_decoder_serves_prompt_and_next_token(self, conform: Conform) -> None:
        options: dict[str, Any] = {
            "input_names": ["tokens", "keys", "values"],
            "dynamic_axes": {"tokens": TOKENS, "keys": CACHE, "values": CACHE},
            "test_with_inputs": [decoder_inputs(1, 0, 7), decoder_inputs(1, 7, 1)],
        }
        model = trained(CachedDecoder(VOCABULARY, WIDTH, HEADS, layers=1))
        conform(model, decoder_inputs(1, 5, 6), **options)
