"""Maxima, means and norms over windows."""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor, randn, tensor
from torch.nn import functional as F

from onnxconform.suite.support import (
    IMAGE_AXES,
    Conform,
    Function,
    distinct,
    each,
    min_opset,
    since,
)


def volume() -> Tensor:
    return randn(2, 3, 7, 10, 6)


def image() -> Tensor:
    return randn(2, 3, 7, 10)


class TestPooling:
    @each(
        "pool",
        default_stride=lambda x: F.max_pool2d(x, (2, 3)),
        stride=lambda x: F.max_pool2d(x, (2, 3), stride=(3, 2)),
        padding=lambda x: F.max_pool2d(x, (3, 4), stride=1, padding=(1, 2)),
        padding_never_wins=lambda x: F.max_pool2d(-x.abs(), 3, padding=1),
        dilation=since(10, lambda x: F.max_pool2d(x, (2, 3), stride=1, dilation=(3, 2))),
        ceil_mode=lambda x: F.max_pool2d(x, (2, 3), ceil_mode=True),
        ceil_mode_window_in_padding=lambda x: F.max_pool2d(x, 2, padding=1, ceil_mode=True),
        no_batch_axis=lambda x: F.max_pool2d(x[0], (2, 3)),
    )
    def test_max_pool2d(self, conform: Conform, pool: Function) -> None:
        conform(pool, image())

    def test_max_pool1d(self, conform: Conform) -> None:
        conform(lambda x: F.max_pool1d(x, 3, stride=2, padding=1), randn(2, 3, 10))

    def test_max_pool3d(self, conform: Conform) -> None:
        conform(lambda x: F.max_pool3d(x, (2, 4, 3), (3, 2, 1), padding=(0, 2, 1)), volume())

    @min_opset(8)
    @each(
        "pool, shape",
        one_axis=(lambda x: F.max_pool1d(x, 3, 2, return_indices=True), (2, 3, 10)),
        two_axes=(lambda x: F.max_pool2d(x, (2, 3), return_indices=True), (2, 3, 7, 10)),
        three_axes=(lambda x: F.max_pool3d(x, (2, 3, 2), return_indices=True), (2, 2, 4, 7, 5)),
        padding=(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (2, 3, 7, 10)),
        dilation=since(
            10, (lambda x: F.max_pool2d(x, 2, 1, 0, (3, 2), return_indices=True), (2, 3, 7, 10))
        ),
        adaptive=(lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True), (2, 3, 4, 9)),
    )
    def test_max_pool_indices(self, conform: Conform, pool: Function, shape: list[int]) -> None:
        conform(pool, distinct(*shape))

    @each("values", nan=[nan, 1.0, 2.0, nan, 3.0, 4.0], infinities=[-inf, -inf, 1.0, inf, 2.0, 3.0])
    def test_max_pool_of_non_finite_values(self, conform: Conform, values: list[float]) -> None:
        conform(lambda x: F.max_pool1d(x, 2), tensor([[values]]))

    @each("dtype", float16=torch.float16, float64=torch.float64, uint8=since(12, torch.uint8))
    def test_max_pool_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x: F.max_pool2d(x, (2, 3)), (torch.rand(2, 3, 4, 6) * 255).to(dtype))

    @min_opset(9)
    def test_max_unpool(self, conform: Conform) -> None:
        def model(x: Tensor) -> Tensor:
            maxima, places = F.max_pool2d(x, (2, 3), return_indices=True)
            return F.max_unpool2d(maxima, places, (2, 3))

        conform(model, distinct(2, 3, 4, 9))

    @each(
        "pool",
        default_stride=lambda x: F.avg_pool2d(x, (2, 3)),
        stride=lambda x: F.avg_pool2d(x, (2, 3), stride=(3, 2)),
        padding_counted=lambda x: F.avg_pool2d(x, (3, 4), 2, (1, 2)),
        padding_not_counted=lambda x: F.avg_pool2d(x, (3, 4), 2, (1, 2), count_include_pad=False),
        ceil_mode=lambda x: F.avg_pool2d(x, (2, 3), ceil_mode=True, count_include_pad=False),
        # What ceil mode adds beyond the padding is never counted.
        ceil_mode_padding_counted=lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        ceil_mode_window_in_padding=lambda x: F.avg_pool2d(x, 2, 2, 1, True, False),
        divisor=lambda x: F.avg_pool2d(x, (2, 3), divisor_override=4),
        no_batch_axis=lambda x: F.avg_pool2d(x[0], (2, 3)),
    )
    def test_avg_pool2d(self, conform: Conform, pool: Function) -> None:
        conform(pool, image())

    def test_avg_pool1d(self, conform: Conform) -> None:
        conform(lambda x: F.avg_pool1d(x, 3, stride=2, padding=1), randn(2, 3, 10))

    @each(
        "pool",
        padding=lambda x: F.avg_pool3d(x, (2, 4, 3), (3, 2, 1), padding=(0, 2, 1)),
        divisor=lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    )
    def test_avg_pool3d(self, conform: Conform, pool: Function) -> None:
        conform(pool, volume())

    @each(
        "pool, shape",
        avg_one_axis=(lambda x: F.adaptive_avg_pool1d(x, 3), (2, 3, 12)),
        avg_even_windows=(lambda x: F.adaptive_avg_pool2d(x, (2, 3)), (2, 3, 4, 9)),
        avg_uneven_windows=(lambda x: F.adaptive_avg_pool2d(x, (3, 2)), (2, 3, 4, 5)),
        avg_keeping_an_axis=(lambda x: F.adaptive_avg_pool2d(x, (None, 3)), (2, 3, 4, 9)),
        avg_three_axes=(lambda x: F.adaptive_avg_pool3d(x, (1, 2, 3)), (2, 3, 4, 6, 6)),
        avg_global=(lambda x: F.adaptive_avg_pool2d(x, 1), (2, 3, 4, 5)),
        avg_global_no_batch_axis=(lambda x: F.adaptive_avg_pool2d(x, 1), (3, 4, 5)),
        max_even_windows=(lambda x: F.adaptive_max_pool2d(x, (2, 3)), (2, 3, 4, 9)),
        max_uneven_windows=(lambda x: F.adaptive_max_pool1d(x, 3), (2, 3, 7)),
        max_global=(lambda x: F.adaptive_max_pool2d(x, 1), (2, 3, 4, 5)),
        max_global_no_batch_axis=(lambda x: F.adaptive_max_pool2d(x, 1), (3, 4, 5)),
    )
    def test_adaptive_pool(self, conform: Conform, pool: Function, shape: list[int]) -> None:
        conform(pool, randn(shape))

    @each(
        "pool",
        max=lambda x: F.max_pool2d(x, 3, stride=2, padding=1),
        avg_ceil_mode=since(10, lambda x: F.avg_pool2d(x, 2, 2, 0, True, False)),
        global_avg=lambda x: F.adaptive_avg_pool2d(x, 1),
        global_max=lambda x: F.adaptive_max_pool2d(x, 1),
    )
    def test_pool_of_dynamic_size(self, conform: Conform, pool: Function) -> None:
        conform(pool, image(), dynamic_axes=IMAGE_AXES)

    @min_opset(11)
    def test_adaptive_pool_of_dynamic_length(self, conform: Conform) -> None:
        conform(
            lambda x: F.adaptive_avg_pool1d(x, 2),
            randn(2, 3, 4),
            dynamic_axes={"x": {2: "length"}},
            test_with_inputs=[randn(2, 3, 8)],
        )

    @min_opset(10)
    @each("pool", max=F.max_pool2d, avg=F.avg_pool2d)
    def test_size_after_window_in_padding(self, conform: Conform, pool: Function) -> None:
        """With ceil_mode, a last window that would start in the padding is left out."""
        conform(lambda x: torch.ones_like(pool(x, 2, 2, 1, ceil_mode=True)), randn(1, 2, 3, 5))

    def test_lp_pool(self, conform: Conform) -> None:
        conform(lambda x: F.lp_pool2d(x, 4, (2, 3), stride=(3, 2)), image())
