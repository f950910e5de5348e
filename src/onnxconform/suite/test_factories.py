"""Making tensors from sizes and numbers."""

from __future__ import annotations

import torch
from torch import Tensor, arange, nn, randn, tensor

from onnxconform.suite.support import Conform, Function, each, min_opset, needs, scripted, since


def dynamic() -> dict[str, dict[int, str]]:
    return {"x": {0: "rows", 1: "columns"}}


class FilledToSize(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = x.shape
        return (
            torch.zeros(columns, rows),
            torch.ones(rows, dtype=torch.int64),
            torch.full((2, columns), -2.5),
        )


class FilledLike(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.zeros_like(x), torch.full_like(x, 7, dtype=torch.int32), x.new_ones(len(x))


class TensorOfSizes(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.tensor([x.size(1), 7, x.size(0)])


class ArangeOfSizes(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = x.shape
        return (
            torch.arange(rows),
            torch.arange(2, columns + 3, dtype=torch.float32),
            torch.arange(1, rows + columns, 3),
        )


class ArangeOfFloats(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.arange(-0.5, x.size(1), 0.75)


class SliceToSize(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[: x.size(0) - 1, 1:], x[-1, x.size(1) // 2 :: 2]


class TestFactories:
    @each(
        "make",
        zeros=lambda x: torch.zeros(2, 3),
        ones=lambda x: torch.ones(3, dtype=torch.int32),
        full=lambda x: torch.full((3, 1), -2.5),
        full_of_large_integer=lambda x: torch.full((3,), 2**55 + 1),
        eye=lambda x: torch.eye(2, 3),
        linspace=lambda x: torch.linspace(-1, 2.5, 3),
        logspace=lambda x: torch.logspace(-1, 2, 3, base=3.0),
        hann_window=lambda x: torch.hann_window(6),
        symmetric_hann_window=lambda x: torch.hann_window(6, periodic=False),
        hamming_window=lambda x: torch.hamming_window(6),
        blackman_window=lambda x: torch.blackman_window(6),
    )
    def test_factory_of_fixed_size(self, conform: Conform, make: Function) -> None:
        conform(lambda x: (make(x), -x), randn(3))

    @min_opset(9)
    @each(
        "make",
        zeros=lambda x: torch.zeros(x.shape[1], 2, x.shape[0]),
        ones=lambda x: torch.ones(x.shape, dtype=torch.int64),
        full=lambda x: torch.full(x.shape, -2.5),
        full_of_booleans=lambda x: torch.full(x.shape, True),
        full_of_a_size=lambda x: torch.full((2,), x.shape[0], dtype=torch.int64),
        zeros_like=lambda x: torch.zeros_like(x),
        ones_like=lambda x: torch.ones_like(x, dtype=torch.bool),
        full_like=lambda x: torch.full_like(x, float("-inf")),
        full_like_truncates=lambda x: torch.full_like(x, -2.75, dtype=torch.int32),
        empty_then_filled=lambda x: torch.empty_like(x).fill_(1.5),
        eye=lambda x: torch.eye(x.shape[0], x.shape[1]),
        linspace=lambda x: torch.linspace(-1, 2.5, x.shape[1] + 1),
        tensor_of_sizes=lambda x: tensor([x.shape[1], x.shape[0]]),
        number_of_elements=lambda x: x.new_ones(x.numel()),
    )
    def test_factory_of_dynamic_size(self, conform: Conform, make: Function) -> None:
        conform(make, randn(3, 4), dynamic_axes=dynamic())

    @each("dtype", float16=torch.float16, float64=torch.float64, uint8=torch.uint8)
    def test_factory_inherits_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(
            lambda x: (torch.ones_like(x), x.new_zeros(4), x.new_full((1, 2), 7)),
            torch.rand(2, 3).to(dtype),
        )

    @min_opset(8)
    @each("value, other", float=(2.5, -1.0), integer=(3, -4))
    def test_full_of_a_tensor(self, conform: Conform, value: float, other: float) -> None:
        conform(lambda v: torch.full((2, 3), v), tensor(value), test_with_inputs=[tensor(other)])

    def test_linspace_of_one_step(self, conform: Conform) -> None:
        conform(lambda x: x + torch.linspace(2, 5, 1), randn(3))

    @each(
        "make",
        one_step=lambda x: torch.linspace(2, 5, x.shape[0]),
        dtype=lambda x: torch.linspace(0, 5, x.shape[1], dtype=torch.int64),
    )
    def test_linspace_over_a_size(self, conform: Conform, make: Function) -> None:
        conform(lambda x: (make(x), -x), randn(1, 3))

    @each(
        "make",
        end=lambda: arange(5),
        float_end=lambda: arange(3.5),
        start=lambda: arange(-2, 3, dtype=torch.int32),
        step=lambda: arange(1, 9, 3, dtype=torch.float64),
        float_step=lambda: arange(1, 3, 0.75),
        downwards=lambda: arange(5, -2, -2),
        past_float32=lambda: arange(2**25, 2**25 + 3),
    )
    def test_arange_of_numbers(self, conform: Conform, make: Function) -> None:
        conform(lambda x: (make(), -x), randn(3))

    @each("dtype", int32=torch.int32, float64=torch.float64)
    def test_arange_of_fixed_size_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x: (arange(x.shape[0], dtype=dtype), -x), randn(3))

    @min_opset(9)
    @each(
        "make",
        end=lambda x: arange(x.shape[0]),
        start=lambda x: arange(2, x.shape[1] + 2, dtype=torch.float32),
        step=lambda x: arange(x.shape[0], x.shape[0] + x.shape[1], 3, dtype=torch.int32),
        float_step=lambda x: arange(0.5, x.shape[1], 0.75),
        downwards=lambda x: arange(x.shape[1], 0, -1),
        along_an_axis=lambda x: torch._dim_arange(x, 1),
    )
    def test_arange_of_dynamic_size(self, conform: Conform, make: Function) -> None:
        conform(make, randn(3, 4), dynamic_axes=dynamic())

    @min_opset(11)
    @each("step", integers=2, floats=0.75)
    def test_arange_of_tensors(self, conform: Conform, step: float) -> None:
        args = (tensor(-step), tensor(4 * step + 1), tensor(step))
        others = (tensor(step), tensor(9 * step), tensor(3 * step))
        conform(lambda start, end, by: arange(start, end, by), args, test_with_inputs=[others])

    @min_opset(9)
    @each(
        "encode",
        given_classes=lambda i: nn.functional.one_hot(i, 5),
        classes_from_values=nn.functional.one_hot,
    )
    def test_one_hot(self, conform: Conform, encode: Function) -> None:
        other = tensor([[1, 0, 4], [2, 2, 1]])
        conform(encode, tensor([[2, 0, 3], [3, 1, 1]]), test_with_inputs=[other])

    @min_opset(9)
    @needs("scripting")
    @each(
        "module",
        filled_to_size=FilledToSize,
        filled_like=FilledLike,
        tensor_of_sizes=TensorOfSizes,
        arange=ArangeOfSizes,
        arange_of_floats=ArangeOfFloats,
        slice=since(10, SliceToSize),
    )
    def test_scripted_use_of_sizes(self, conform: Conform, module: type[nn.Module]) -> None:
        conform(scripted(module()), randn(3, 4), dynamic_axes=dynamic())
