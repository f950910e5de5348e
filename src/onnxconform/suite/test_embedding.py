"""Looking up rows of a table, singly and in bags."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn, randn, tensor
from torch.nn import functional as F

from onnxconform.suite.support import Conform, each, min_opset

each_mode = each("mode", sum="sum", mean="mean", max="max")


def table() -> Tensor:
    return randn(7, 4)


def sentences() -> Tensor:
    return tensor([[1, 6, 1], [0, 3, 2]])


def words() -> Tensor:
    return sentences().flatten()


class TestEmbedding:
    @each(
        "indices",
        matrix=sentences,
        scalar=lambda: tensor(5),
        int32=lambda: sentences().int(),
    )
    def test_embedding(self, conform: Conform, indices: Callable[[], Tensor]) -> None:
        conform(nn.Embedding(7, 4), indices())

    def test_embedding_keeps_its_padding_row(self, conform: Conform) -> None:
        # padding_idx stops gradients, and no more: a loaded row need not be zero.
        conform(nn.Embedding.from_pretrained(table(), padding_idx=1), sentences())

    def test_embedding_with_max_norm(self, conform: Conform) -> None:
        conform(nn.Embedding(7, 4, max_norm=0.5), sentences())

    def test_embedding_of_dynamic_size(self, conform: Conform) -> None:
        axes = {"indices": {0: "batch", 1: "length"}}
        conform(nn.Embedding(7, 4), sentences(), input_names=["indices"], dynamic_axes=axes)

    @each_mode
    def test_embedding_bag_per_row(self, conform: Conform, mode: str) -> None:
        conform(nn.EmbeddingBag(7, 4, mode=mode), sentences())

    @min_opset(11)
    @each_mode
    def test_embedding_bag_by_offsets(self, conform: Conform, mode: str) -> None:
        conform(
            nn.EmbeddingBag(7, 4, mode=mode),
            (words(), tensor([0, 1, 4])),
            test_with_inputs=[(words().flip(0), tensor([0, 3, 5]))],
        )

    @min_opset(11)
    @each_mode
    def test_empty_embedding_bag(self, conform: Conform, mode: str) -> None:
        conform(nn.EmbeddingBag(7, 4, mode=mode), (words(), tensor([0, 2, 2])))

    @min_opset(11)
    def test_embedding_bag_with_last_offset(self, conform: Conform) -> None:
        conform(nn.EmbeddingBag(7, 4, include_last_offset=True), (words(), tensor([0, 2, 6])))

    @min_opset(11)
    def test_embedding_bag_with_weights(self, conform: Conform) -> None:
        conform(nn.EmbeddingBag(7, 4, mode="sum"), (words(), tensor([0, 1, 4]), randn(6)))

    @min_opset(11)
    def test_embedding_bag_leaves_out_padding(self, conform: Conform) -> None:
        args = (words(), table(), tensor([0, 4]))
        conform(lambda i, rows, starts: F.embedding_bag(i, rows, starts, padding_idx=1), args)
