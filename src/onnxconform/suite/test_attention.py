"""Scaled dot-product attention, and the layers that are built on it."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor, nn, randn, tensor
from torch.nn.functional import scaled_dot_product_attention as attend

from onnxconform.suite.support import Conform, each, min_opset, trained

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 3, 5, 8


def heads(key_heads: int = HEADS, queries: int = QUERIES) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values."""
    return (
        randn(BATCH, HEADS, queries, WIDTH),
        randn(BATCH, key_heads, KEYS, WIDTH),
        randn(BATCH, key_heads, KEYS, 6),
    )


def visible() -> Tensor:
    """Which keys each query may see: some, but never all."""
    return tensor([[1, 0, 1, 0, 0], [0, 1, 1, 1, 0], [1, 1, 0, 0, 1]]).bool()


def padded_keys() -> Tensor:
    return torch.arange(KEYS) >= tensor([[4], [2]])


def tokens(length: int, width: int = WIDTH) -> Tensor:
    return randn(BATCH, length, width)


def multi_head(**options: Any) -> nn.Module:
    return trained(nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options))


class TestAttention:
    @each(
        "options",
        plain={},
        scale={"scale": 0.8},
        negative_scale={"scale": -0.5},
        causal_with_more_keys={"is_causal": True},
    )
    def test_attention(self, conform: Conform, options: dict[str, Any]) -> None:
        conform(lambda q, k, v: attend(q, k, v, **options), heads())

    def test_causal_attention(self, conform: Conform) -> None:
        conform(lambda q, k, v: attend(q, k, v, is_causal=True), heads(queries=KEYS))

    @each(
        "mask",
        boolean=visible,
        boolean_over_keys=lambda: ~padded_keys()[:, None, None],
        additive=lambda: randn(BATCH, 1, QUERIES, KEYS),
        additive_infinity=lambda: randn(QUERIES, KEYS).masked_fill(~visible(), -inf),
        boolean_hiding_a_row=lambda: visible().index_fill(0, tensor(1), False),
        additive_hiding_a_row=lambda: randn(QUERIES, KEYS).index_fill(0, tensor(1), -inf),
    )
    def test_attention_mask(self, conform: Conform, mask: Callable[[], Tensor]) -> None:
        conform(lambda q, k, v, mask: attend(q, k, v, mask), (*heads(), mask()))

    def test_grouped_query_attention(self, conform: Conform) -> None:
        conform(lambda q, k, v: attend(q, k, v, enable_gqa=True), heads(key_heads=2))

    def test_attention_without_head_axis(self, conform: Conform) -> None:
        conform(lambda q, k, v: attend(q, k, v), (tokens(QUERIES), tokens(KEYS), tokens(KEYS, 6)))

    def test_attention_in_float64(self, conform: Conform) -> None:
        conform(lambda q, k, v: attend(q, k, v), [x.double() for x in heads()])

    def test_causal_attention_in_float16(self, conform: Conform) -> None:
        conform(lambda q, k, v: attend(q, k, v, is_causal=True), [x.half() for x in heads()])

    @min_opset(9)
    def test_causal_attention_of_dynamic_length(self, conform: Conform) -> None:
        axes = {name: {0: "batch", 2: "length"} for name in "qkv"}
        conform(
            lambda q, k, v: attend(q, k, v, is_causal=True), heads(queries=KEYS), dynamic_axes=axes
        )

    def test_multi_head_self_attention(self, conform: Conform) -> None:
        layer = trained(nn.MultiheadAttention(WIDTH, 2))
        conform(lambda x: layer(x, x, x), randn(KEYS, BATCH, WIDTH))

    def test_multi_head_cross_attention(self, conform: Conform) -> None:
        layer = multi_head(kdim=6, vdim=4, bias=False)
        conform(
            lambda q, k, v: layer(q, k, v, average_attn_weights=False),
            (tokens(QUERIES), tokens(KEYS, 6), tokens(KEYS, 4)),
        )

    def test_multi_head_attention_with_added_keys(self, conform: Conform) -> None:
        layer = multi_head(add_bias_kv=True, add_zero_attn=True)
        conform(lambda q, kv: layer(q, kv, kv), (tokens(QUERIES), tokens(KEYS)))

    @min_opset(9)
    @each("weights", with_weights=True, without_weights=False)
    def test_multi_head_attention_masks(self, conform: Conform, weights: bool) -> None:
        layer = multi_head()
        conform(
            lambda q, kv, padded, hidden: layer(q, kv, kv, padded, weights, hidden),
            (tokens(QUERIES), tokens(KEYS), padded_keys(), ~visible()),
        )

    @each("axis", batch=0, length=1)
    def test_multi_head_attention_of_dynamic_size(self, conform: Conform, axis: int) -> None:
        layer = multi_head()
        conform(lambda x: layer(x, x, x), tokens(KEYS), dynamic_axes={"x": [axis]})

    @each("options", norm_last={}, norm_first_gelu={"norm_first": True, "activation": "gelu"})
    def test_transformer_encoder_layer(self, conform: Conform, options: dict[str, Any]) -> None:
        layer = trained(nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True, **options))
        conform(
            lambda x, padded: layer(x, src_key_padding_mask=padded), (tokens(KEYS), padded_keys())
        )

    def test_transformer_decoder_layer(self, conform: Conform) -> None:
        layer = trained(nn.TransformerDecoderLayer(WIDTH, 2, 12, batch_first=True))
        future = nn.Transformer.generate_square_subsequent_mask(QUERIES)
        conform(
            lambda x, memory, mask: layer(x, memory, mask), (tokens(QUERIES), tokens(KEYS), future)
        )

    @min_opset(23)
    @each("interleaved", halves=False, interleaved=True)
    def test_rotary_embedding(self, conform: Conform, interleaved: bool) -> None:
        def model(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
            return torch.onnx.ops.rotary_embedding(
                x, cos, sin, positions, interleaved=interleaved, num_heads=2, rotary_embedding_dim=4
            )

        angles = randn(6, 2)
        conform(model, (tokens(3, 12), angles.cos(), angles.sin(), tensor([[0, 1, 2], [5, 3, 4]])))

    @min_opset(23)
    def test_attention_operator_of_onnx(self, conform: Conform) -> None:
        def model(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return torch.onnx.ops.attention(
                q, k, v, q_num_heads=4, kv_num_heads=2, scale=1.5, softcap=2.0
            )[0]

        conform(model, (tokens(QUERIES), tokens(KEYS, 4), tokens(KEYS, 6)))
