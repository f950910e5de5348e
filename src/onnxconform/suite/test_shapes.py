"""Rearranging, joining and splitting tensors."""

from __future__ import annotations

import torch
from torch import randn, tensor
from torch.nn import functional

from onnxconform.suite.support import Conform, Function, cube, each, min_opset, since


class TestShapes:
    @each(
        "reshape",
        view=lambda x: x.view(6, -1, 2),
        of_transposed=lambda x: x.transpose(0, 2).reshape(4, 15),
        to_0d=lambda x: x[:1, :1, :1].reshape(()),
        flatten=lambda x: x.flatten(),
        flatten_to_matrix=lambda x: (x.flatten(1), x.flatten(0, -2)),
        flatten_middle=lambda x: x[..., None].flatten(1, 2),
        unflatten=lambda x: x.unflatten(-2, (2, -1)),
    )
    def test_reshape(self, conform: Conform, reshape: Function) -> None:
        conform(reshape, cube())

    @min_opset(14)
    def test_reshape_to_size_zero(self, conform: Conform) -> None:
        """Without `allowzero`, ONNX reads a size of 0 as "the size that it had"."""
        conform(lambda x: x.reshape(4, 0), randn(0, 4))

    def test_size_after_unflattening_a_dynamic_axis(self, conform: Conform) -> None:
        conform(
            lambda x: x * x.unflatten(0, (1, -1)).size(1), randn(4), dynamic_axes={"x": {0: "n"}}
        )

    @each(
        "change",
        squeeze_all=lambda x: x.squeeze(),
        squeeze_one=lambda x: (x.squeeze(0), x.squeeze(2), x.squeeze(-1)),
        squeeze_several=lambda x: x.squeeze((0, -1)),
        squeeze_longer_axis=lambda x: x.squeeze(1),
        unsqueeze=lambda x: (x.unsqueeze(1), x.unsqueeze(4), x.unsqueeze(-3)),
    )
    def test_axis_of_size_one(self, conform: Conform, change: Function) -> None:
        conform(change, randn(1, 3, 1, 4, 1))

    @min_opset(9)
    def test_size_after_squeezing_beside_a_dynamic_axis(self, conform: Conform) -> None:
        conform(
            lambda x: torch.ones_like(x.squeeze()),
            randn(3, 1),
            dynamic_axes={"x": {0: "rows"}},
            test_with_inputs=[randn(5, 1)],
            probe=False,  # A probe of one row would squeeze that axis too.
        )

    @min_opset(10)
    def test_size_after_flipping_an_empty_tensor(self, conform: Conform) -> None:
        conform(lambda x: torch.ones_like(x.flip(0, 1)), randn(0, 2))

    def test_cat_of_empty_tensors(self, conform: Conform) -> None:
        constant = randn(0, 3)
        conform(lambda x: torch.cat([x, constant], 1), randn(0, 2))

    @min_opset(11)
    def test_squeeze_dynamic_axis(self, conform: Conform) -> None:
        conform(lambda x: x.squeeze(1), randn(3, 1, 4), dynamic_axes={"x": {0: "batch"}})

    @each(
        "reorder",
        transpose=lambda x: (x.transpose(0, 1), x.transpose(-1, 1)),
        permute=lambda x: x.permute(2, 0, 1),
        permute_negative_axis=lambda x: x.permute(1, -1, 0),
        movedim=lambda x: x.movedim((0, 1), (-1, 0)),
        matrix_transpose=lambda x: x.mT,
    )
    def test_reorder_axes(self, conform: Conform, reorder: Function) -> None:
        conform(reorder, cube())

    def test_size_after_moving_a_negative_axis(self, conform: Conform) -> None:
        # Only read, since TorchScript gets it from stray memory and would allocate that much.
        conform(lambda x: x * x.movedim(-1, 0).size(0), cube())

    @each(
        "spread",
        expand=since(8, lambda x: x.expand(2, -1, 4, 2)),
        expand_as=since(8, lambda x: x[0].expand_as(x)),
        broadcast_tensors=since(8, lambda x: torch.broadcast_tensors(x, x[:, 0])),
        repeat=lambda x: x.repeat(2, 3, 1),
        repeat_adds_axes=lambda x: x.repeat(2, 1, 3, 2),
        tile_with_fewer_counts=lambda x: x.tile((2, 3)),
        repeat_interleave=lambda x: x.repeat_interleave(2, 0),
        repeat_interleave_negative_axis=lambda x: x.repeat_interleave(3, -1),
        repeat_interleave_flat=lambda x: x.repeat_interleave(2),
    )
    def test_expand_and_repeat(self, conform: Conform, spread: Function) -> None:
        conform(spread, randn(3, 1, 2))

    @each(
        "use",
        as_value=lambda x: torch.full_like(x.repeat_interleave(2, -1), -1),
        as_index=lambda x: x[-1].repeat_interleave(2, -1),
    )
    def test_repeat_interleave_beside_another_minus_one(
        self, conform: Conform, use: Function
    ) -> None:
        conform(use, randn(3, 4))

    @min_opset(11)
    def test_repeat_interleave_by_tensor(self, conform: Conform) -> None:
        conform(lambda x, n: x.repeat_interleave(n, 1), (randn(2, 3), tensor([2, 0, 3])))

    def test_repeat_interleave_by_constant_with_zero(self, conform: Conform) -> None:
        conform(lambda x: x.repeat_interleave(tensor([0, 2, 1]), 1), randn(1, 3))

    @min_opset(11)
    def test_repeat_interleave_beside_dynamic_axis(self, conform: Conform) -> None:
        # dynamo's graph needs memory in the cube of the rows, which is 4 GB at a thousand.
        rows, columns = torch.export.Dim("rows", max=100), torch.export.Dim("columns")
        conform(
            lambda x, n: x.repeat_interleave(n, 0),
            (randn(2, 1, 3), tensor([2, 1])),
            dynamic_shapes=({0: rows, 2: columns}, {0: rows}),
        )

    @each(
        "join",
        cat=lambda x, y: (torch.cat((x, y[1:])), torch.cat((y[:, :1], x, y), 1)),
        cat_negative_axis=lambda x, y: torch.cat((x, y[..., :2]), -1),
        cat_promotes=lambda x, y: torch.cat((x, y.double())),
        cat_with_empty=lambda x, y: torch.cat((x, y[:, :0], y), 1),
        cat_passes_over_empty_vector=lambda x, y: torch.cat((tensor([]), x, y), 1),
        stack=lambda x, y: (torch.stack((x, y)), torch.stack((y, x), 2), torch.stack((x, y), -1)),
        hstack_and_vstack=lambda x, y: (torch.hstack((x, y)), torch.vstack((x[0, 0], y[0]))),
        hstack_of_vectors=lambda x, y: torch.hstack((x[0, 0], y[0, 0, :2])),
        vstack_of_scalars=lambda x, y: torch.vstack((x[0, 0, 0], y[0, 0, 0])),
        dstack=lambda x, y: torch.dstack((x[0], y[0])),
    )
    def test_join(self, conform: Conform, join: Function) -> None:
        conform(join, (cube(), cube()))

    @each(
        "split",
        evenly=lambda x: x.split(2, 1),
        with_remainder=lambda x: x.split(2, -1),
        by_sizes=lambda x: x.split([1, 3, 1], 2),
        chunk=lambda x: x.chunk(2, -1),
        fewer_chunks_than_asked=lambda x: x.chunk(3, 1),
        tensor_split=lambda x: x.tensor_split(3, 1),
        tensor_split_at_indices=lambda x: x.tensor_split([1, 4], -1),
        unbind=lambda x: (x.unbind(), x.unbind(-2)),
    )
    def test_split(self, conform: Conform, split: Function) -> None:
        conform(split, cube())

    @each(
        "move",
        flip=since(10, lambda x: x.flip(1)),
        flip_two_axes=since(10, lambda x: x.flip(0, -1)),
        rot90=since(10, lambda x: x.rot90(1, (1, 2))),
        roll=lambda x: x.roll(1, 1),
        roll_back_on_two_axes=lambda x: x.roll((-1, 2), (0, 2)),
        roll_negative_axis=lambda x: x.roll(2, -1),
        roll_flat=lambda x: x.roll(7),
        roll_past_the_size=lambda x: x.roll(7, 0),
    )
    def test_flip_and_roll(self, conform: Conform, move: Function) -> None:
        conform(move, cube())

    @each(
        "cut",
        overlapping=lambda x: x.unfold(1, 3, 1),
        stepped=lambda x: x.unfold(2, 2, 3),
        negative_axis=lambda x: x.unfold(-1, 2, 3),
        as_strided=lambda x: x.as_strided((2, 3), (7, 2), 1),
    )
    def test_sliding_windows(self, conform: Conform, cut: Function) -> None:
        conform(cut, cube())

    @min_opset(8)
    @each("indexing", matrix="ij", cartesian="xy")
    def test_meshgrid(self, conform: Conform, indexing: str) -> None:
        args = (randn(2), randn(3), randn(4))
        conform(lambda x, y, z: torch.meshgrid(x, y, z, indexing=indexing), args)

    @min_opset(8)
    def test_meshgrid_with_0d_tensor(self, conform: Conform) -> None:
        conform(lambda x, y: torch.meshgrid(x, y, indexing="ij"), (randn(3), tensor(2.5)))

    @each(
        "shuffle",
        pixel_shuffle=lambda x: functional.pixel_shuffle(x, 2),
        pixel_shuffle_unbatched=lambda x: functional.pixel_shuffle(x[0], 2),
        pixel_unshuffle=lambda x: functional.pixel_unshuffle(x, 2),
        channel_shuffle=lambda x: functional.channel_shuffle(x, 3),
    )
    def test_shuffle(self, conform: Conform, shuffle: Function) -> None:
        conform(shuffle, randn(2, 12, 4, 6))

    @min_opset(14)
    @each("part", lower=torch.tril, upper=torch.triu)
    def test_triangle(self, conform: Conform, part: Function) -> None:
        conform(lambda x: (part(x), part(x, 2), part(x, -1)), cube())

    @min_opset(9)
    @each(
        "diagonal",
        above=lambda x: x.diagonal(1),
        below_on_negative_axes=lambda x: x.diagonal(-1, -1, -2),
        of_a_matrix=lambda x: x[0].diagonal(-1),
        embed=lambda x: x[0].diag_embed(1),
    )
    def test_diagonal(self, conform: Conform, diagonal: Function) -> None:
        conform(diagonal, cube())

    @min_opset(9)
    def test_diagonal_beside_infinity(self, conform: Conform) -> None:
        """Picking the diagonal by a product with the identity would give NaN."""
        conform(torch.diagonal, tensor([[1.0, float("-inf")], [2.0, 3.0]]))

    @min_opset(9)
    @each("dtype", float16=torch.float16, int64=torch.int64, bool=torch.bool)
    def test_diagonal_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(torch.diagonal, tensor([[3, 1, 2], [4, 0, 5]]).to(dtype))

    @each(
        "rearrange",
        view=lambda x: x.view(x.shape[1], -1, x.shape[0]),
        flatten=lambda x: (x.flatten(1), x[None].flatten(1, 2)),
        expand=since(8, lambda x: x[:1].expand(x.shape[1], -1, -1)),
        repeat=lambda x: x.repeat(1, 2, x.shape[0]),
        split_by_sizes=since(10, lambda x: x.split([1, x.shape[1] - 1], 1)),
        chunk=since(10, lambda x: x.repeat(1, 3, 1).chunk(2, 1)),  # One column is one chunk.
        roll=lambda x: x.roll(1, 1),
        unfold=since(11, lambda x: x.unfold(1, 2, 1)),
    )
    def test_rearrange_dynamic_axes(self, conform: Conform, rearrange: Function) -> None:
        conform(rearrange, randn(3, 6, 2), dynamic_axes={"x": {0: "rows", 1: "columns"}})

    @each("dtype", float16=torch.float16, int64=torch.int64, uint8=torch.uint8, bool=torch.bool)
    def test_rearrange_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        x = tensor([[2**55 + 1 if dtype == torch.int64 else 201, 0, 3], [0, 5, 6]]).to(dtype)
        conform(lambda x: torch.cat((x.t().reshape(2, 3), x)).split([1, 3]), x)
