"""Padding. Amounts all differ, since torch lists them in another order than ONNX."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor, randn, tensor
from torch.nn import functional as F

from onnxconform.suite.support import Conform, Function, each, min_opset, since

each_mode = each("mode", reflect="reflect", replicate="replicate", circular="circular")


def image() -> Tensor:
    return randn(2, 3, 5, 6)


class TestPadding:
    @each(
        "pad",
        zeros=lambda x: F.pad(x, (1, 2)),
        value=lambda x: F.pad(x, (1, 2, 3, 0), value=-2.5),
        infinity=lambda x: F.pad(x, (1, 2), value=-inf),
        every_axis=lambda x: F.pad(x, (1, 2, 3, 4, 0, 1, 2, 0), value=1.5),
        negative_amounts=lambda x: F.pad(x, (-1, 2, 1, -3), value=1.5),
    )
    def test_constant_pad(self, conform: Conform, pad: Function) -> None:
        conform(pad, image())

    @each(
        "dtype, value",
        float16=(torch.float16, 2.5),
        float64=since(11, (torch.float64, 1e100)),
        int64=since(11, (torch.int64, 2**40 + 1)),
        bool=since(13, (torch.bool, True)),
    )
    def test_constant_pad_in_dtype(self, conform: Conform, dtype: torch.dtype, value: Any) -> None:
        conform(lambda x: F.pad(x, (1, 2), value=value), torch.randint(2, (3, 4)).to(dtype))

    @each_mode
    @each(
        "shape, amounts",
        one_axis=((2, 3, 5), (4, 1)),
        two_axes=((2, 3, 5, 6), (1, 2, 3, 0)),
        three_axes=((2, 2, 3, 4, 5), (4, 3, 0, 2, 1, 2)),
    )
    def test_pad_mode(
        self, conform: Conform, mode: str, shape: list[int], amounts: list[int]
    ) -> None:
        conform(lambda x: F.pad(x, amounts, mode), randn(shape))

    @each_mode
    def test_pad_one_end_and_crop_the_other(self, conform: Conform, mode: str) -> None:
        conform(lambda x: F.pad(x, (2, -1), mode), randn(2, 3, 6))

    @each_mode
    def test_crop_the_start_and_pad_the_end(self, conform: Conform, mode: str) -> None:
        conform(lambda x: F.pad(x, (-1, 2), mode), randn(2, 3, 6))

    @min_opset(11)
    @each("dtype", int32=torch.int32, int64=torch.int64)
    def test_pad_by_tensor_amounts(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(
            lambda x, n: F.pad(x, (n[0], n[1], n[2], 1), value=1.5),
            (image(), tensor([1, 2, 3], dtype=dtype)),
            test_with_inputs=[(image(), tensor([3, 0, 2], dtype=dtype))],
        )

    @each(
        "pad",
        to_a_multiple=since(11, lambda x: F.pad(x, (0, -x.shape[3] % 4))),
        by_another_axis=since(11, lambda x: F.pad(x, (x.shape[2], 1, 0, 0), "replicate")),
        circular=lambda x: F.pad(x, (1, 2, 3, 0), "circular"),
    )
    def test_pad_of_dynamic_size(self, conform: Conform, pad: Function) -> None:
        conform(pad, image(), dynamic_axes={"x": {2: "height", 3: "width"}})
