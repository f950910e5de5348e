"""Interpolation, and sampling on a grid."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn, randn, tensor
from torch.nn import functional as F

from onnxconform.suite.support import (
    IMAGE_AXES,
    Conform,
    Function,
    each,
    min_opset,
    needs,
    scripted,
    since,
)

Arguments = dict[str, Any]


def image() -> Tensor:
    return randn(2, 3, 5, 7)


def grid(*shape: int) -> Tensor:
    """Points of which some lie outside the input, where the padding mode decides."""
    return torch.rand(2, *shape, len(shape)) * 3 - 1.5


class NearestByScale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=[2.0, 3.0])


class BilinearByOneScale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True)


class BilinearToOneSize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, size=9, mode="bilinear", align_corners=False)


class NearestToComputedSize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, size=[x.size(2) * 2, x.size(3) * 4])


class TestResizing:
    @each(
        "arguments",
        up_by_scale={"scale_factor": (2, 3)},
        up_to_size={"size": (8, 9)},
        up_by_fractional_scale={"scale_factor": (1.7, 2.3)},
        down_by_scale=since(10, {"scale_factor": 0.5}),
        down_to_size=since(10, {"size": (3, 4)}),
    )
    def test_interpolate_nearest(self, conform: Conform, arguments: Arguments) -> None:
        conform(lambda x: F.interpolate(x, **arguments), image())

    @min_opset(10)
    def test_interpolate_nearest_by_inexact_ratio(self, conform: Conform) -> None:
        """The second pixel lies exactly on the eighth of the input, but 2/14 is not a float."""
        conform(lambda x: F.interpolate(x, 2), randn(2, 3, 14))

    @each(
        "mode, shape",
        nearest_one_axis=("nearest", (2, 3, 5, 4)),
        bilinear_one_axis=since(11, ("bilinear", (2, 3, 5, 4))),
        bicubic_one_axis=since(11, ("bicubic", (2, 3, 5, 4))),
        nearest_signal=("nearest", (2, 3, 4)),
        bicubic_both_axes=since(11, ("bicubic", (2, 3, 3, 4))),
    )
    def test_interpolate_by_scale_that_keeps_a_size(
        self, conform: Conform, mode: str, shape: tuple[int, ...]
    ) -> None:
        conform(lambda x: F.interpolate(x, scale_factor=1.2, mode=mode), randn(shape))

    @min_opset(11)
    @each("size", up=(7, 9), down=(3, 5))
    def test_interpolate_nearest_exact(self, conform: Conform, size: tuple[int, int]) -> None:
        conform(lambda x: F.interpolate(x, size, mode="nearest-exact"), image())

    @min_opset(11)
    def test_interpolate_nearest_exact_between_two_pixels(self, conform: Conform) -> None:
        conform(lambda x: F.interpolate(x, 4, mode="nearest-exact"), randn(2, 3, 8))

    @min_opset(11)
    @each("mode", bilinear="bilinear", bicubic="bicubic")
    @each(
        "arguments",
        up_by_scale={"scale_factor": (2, 3)},
        down_to_size={"size": (3, 4)},
        aligned_corners={"size": (8, 4), "align_corners": True},
        aligned_by_scale={"scale_factor": (2, 3), "align_corners": True},
        # The output size is rounded down, so the scale is not the ratio of the sizes.
        fractional_scale={"scale_factor": (1.7, 0.6)},
        to_one_row={"size": (1, 4)},
    )
    def test_interpolate_image(self, conform: Conform, mode: str, arguments: Arguments) -> None:
        conform(lambda x: F.interpolate(x, mode=mode, **arguments), image())

    @min_opset(11)
    @each(
        "arguments",
        recomputed={"recompute_scale_factor": True},
        aligned_corners={"align_corners": True},
    )
    def test_interpolate_by_ratio_of_sizes(self, conform: Conform, arguments: Arguments) -> None:
        conform(lambda x: F.interpolate(x, None, (1.7, 0.6), "bilinear", **arguments), image())

    @each(
        "arguments",
        nearest={"scale_factor": 3},
        linear_by_scale=since(11, {"scale_factor": 2, "mode": "linear"}),
        linear_aligned_corners=since(11, {"size": 4, "mode": "linear", "align_corners": True}),
    )
    def test_interpolate_signal(self, conform: Conform, arguments: Arguments) -> None:
        conform(lambda x: F.interpolate(x, **arguments), randn(2, 3, 7))

    @each(
        "arguments",
        nearest={"scale_factor": (1, 2, 3)},
        trilinear_to_size=since(11, {"size": (5, 3, 7), "mode": "trilinear"}),
        trilinear_aligned_corners=since(
            11, {"scale_factor": 2, "mode": "trilinear", "align_corners": True}
        ),
    )
    def test_interpolate_volume(self, conform: Conform, arguments: Arguments) -> None:
        conform(lambda x: F.interpolate(x, **arguments), randn(2, 2, 3, 4, 5))

    def test_interpolate_area(self, conform: Conform) -> None:
        conform(lambda x: F.interpolate(x, (2, 3), mode="area"), randn(2, 3, 4, 9))

    @min_opset(18)
    @each(
        "arguments",
        bilinear={"size": (3, 4), "mode": "bilinear"},
        bicubic={"size": (3, 4), "mode": "bicubic"},
        bilinear_up={"size": (12, 17), "mode": "bilinear"},
        aligned_corners={"size": (3, 4), "mode": "bilinear", "align_corners": True},
        fractional_scale={"scale_factor": 0.5, "mode": "bilinear"},
    )
    def test_interpolate_with_antialias(self, conform: Conform, arguments: Arguments) -> None:
        conform(lambda x: F.interpolate(x, antialias=True, **arguments), randn(2, 3, 9, 13))

    @each(
        "resize",
        nearest_by_scale=lambda x: F.interpolate(x, scale_factor=2),
        bilinear_by_scale=since(11, lambda x: F.interpolate(x, None, 2, "bilinear")),
        to_fixed_size=since(11, lambda x: F.interpolate(x, (4, 6), mode="bilinear")),
        to_computed_size=since(
            11, lambda x: F.interpolate(x, (x.shape[3], x.shape[2] + 2), mode="bilinear")
        ),
    )
    def test_interpolate_dynamic_size(self, conform: Conform, resize: Function) -> None:
        conform(resize, image(), dynamic_axes=IMAGE_AXES)

    @each(
        "mode, dtype",
        nearest_uint8=since(9, ("nearest", torch.uint8)),
        bilinear_float16=since(11, ("bilinear", torch.float16)),
    )
    def test_interpolate_in_dtype(self, conform: Conform, mode: str, dtype: torch.dtype) -> None:
        x = (torch.rand(2, 3, 5, 7) * 255).to(dtype)
        conform(lambda x: F.interpolate(x, scale_factor=2, mode=mode), x)

    @needs("scripting")
    @each(
        "module",
        nearest_by_scale=NearestByScale,
        nearest_to_computed_size=since(9, NearestToComputedSize),
        bilinear_by_one_scale=since(11, BilinearByOneScale),
        bilinear_to_one_size=since(11, BilinearToOneSize),
    )
    def test_scripted_interpolate(self, conform: Conform, module: type[nn.Module]) -> None:
        conform(scripted(module()), image(), dynamic_axes=IMAGE_AXES)

    @min_opset(16)
    @each(
        "mode, padding, aligned",
        bilinear_zeros=("bilinear", "zeros", False),
        bilinear_border_aligned=("bilinear", "border", True),
        bilinear_reflection=("bilinear", "reflection", False),
        nearest_zeros_aligned=("nearest", "zeros", True),
        nearest_border=("nearest", "border", False),
        bicubic_zeros=("bicubic", "zeros", False),
        bicubic_border=("bicubic", "border", False),
        bicubic_reflection_aligned=("bicubic", "reflection", True),
    )
    def test_grid_sample(self, conform: Conform, mode: str, padding: str, aligned: bool) -> None:
        conform(lambda x, at: F.grid_sample(x, at, mode, padding, aligned), (image(), grid(4, 6)))

    @min_opset(16)
    def test_grid_sample_nearest_between_two_pixels(self, conform: Conform) -> None:
        halves = tensor([[[[-0.75, -1.0], [-0.25, -0.5], [0.25, 0.5], [0.75, 1.0]]]])
        conform(
            lambda x, at: F.grid_sample(x, at, "nearest", align_corners=True),
            (randn(1, 2, 3, 5), halves),
        )

    @min_opset(20)
    def test_grid_sample_volume(self, conform: Conform) -> None:
        args = (randn(2, 2, 3, 4, 5), grid(2, 3, 4))
        conform(lambda x, at: F.grid_sample(x, at, align_corners=False), args)

    @each("aligned", pixel_centres=False, aligned_corners=True)
    def test_affine_grid(self, conform: Conform, aligned: bool) -> None:
        conform(lambda theta: F.affine_grid(theta, [2, 1, 4, 5], aligned), randn(2, 2, 3))
