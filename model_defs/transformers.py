"""Transformers, which take (batch, sequence) tensors of token ids."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

KeysAndValues = tuple[Tensor, Tensor]
"""One layer's cache. Each is (batch, heads, tokens so far, width / heads)."""

_LONGEST_SEQUENCE = 32


class TextEncoder(nn.Module):
    """Encodes each token, and each text as the mean over its tokens. Token 0 is padding."""

    def __init__(self, vocabulary: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(_LONGEST_SEQUENCE, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, activation="gelu", batch_first=True)
            for _ in range(layers)
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        padding = tokens == 0
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        weights = (~padding).unsqueeze(-1).to(x.dtype)
        return x, (x * weights).sum(1) / weights.sum(1)


class _DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(
        self, x: Tensor, past: KeysAndValues, visible: Tensor
    ) -> tuple[Tensor, KeysAndValues]:
        projected = self.project(x).view(*x.shape[:2], 3, *self.head_shape)
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        keys, values = torch.cat((past[0], keys), dim=2), torch.cat((past[1], values), dim=2)
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x), (keys, values)


class CachedDecoder(nn.Module):
    """Scores what follows each new token, and returns the cache with those tokens added."""

    def __init__(self, vocabulary: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(_LONGEST_SEQUENCE, width)
        self.layers = nn.ModuleList(_DecoderLayer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(
        self, tokens: Tensor, cache: Sequence[KeysAndValues]
    ) -> tuple[Tensor, list[KeysAndValues]]:
        seen = cache[0][0].shape[2]
        total = seen + tokens.shape[1]
        positions = torch.arange(seen, total)
        visible = torch.arange(total) <= positions[:, None]
        x = self.tokens(tokens) + self.positions(positions)
        extended = []
        for layer, past in zip(self.layers, cache, strict=True):
            x, present = layer(x, past, visible)
            extended.append(present)
        return functional.linear(self.norm(x), self.tokens.weight), extended
