"""Normalisation layers. Each `eps` is large, so that losing it shows."""

from __future__ import annotations

import torch
from torch import Tensor, nn, randn
from torch.nn import functional as F

from onnxconform.suite.support import Build, Conform, Function, each, needs, trained

EPS = 0.5


def features(*shape: int) -> Tensor:
    """Far enough from normalised that it matters which statistics are used."""
    return randn(shape) * 2 + 1


def image() -> Tensor:
    return features(2, 6, 3, 4)


class TestNormalization:
    @each(
        "build, shape",
        rank2=(lambda: nn.BatchNorm1d(6, EPS), (4, 6)),
        rank3=(lambda: nn.BatchNorm1d(6, EPS), (2, 6, 5)),
        rank4=(lambda: nn.BatchNorm2d(6, EPS), (2, 6, 3, 4)),
        rank5=(lambda: nn.BatchNorm3d(6, EPS), (2, 6, 3, 4, 5)),
        not_affine=(lambda: nn.BatchNorm2d(6, EPS, affine=False), (2, 6, 3, 4)),
        no_running_statistics=(
            lambda: nn.BatchNorm2d(6, EPS, track_running_stats=False),
            (2, 6, 3, 4),
        ),
    )
    def test_batch_norm(self, conform: Conform, build: Build, shape: list[int]) -> None:
        conform(trained(build()), features(*shape))

    @needs("training")
    @each("tracked", with_running_statistics=True, no_running_statistics=False)
    def test_batch_norm_uses_the_batch_in_training(self, conform: Conform, tracked: bool) -> None:
        norm = trained(nn.BatchNorm2d(6, EPS, track_running_stats=tracked))
        conform(norm, image(), training=True)

    @needs("training")
    def test_batch_norm_updates_its_running_mean(self, conform: Conform) -> None:
        norm = trained(nn.BatchNorm1d(6, EPS, momentum=0.3))
        conform(
            lambda x: (norm(x), norm.get_buffer("running_mean") * 2), features(4, 6), training=True
        )

    @each(
        "build",
        last_axis=lambda: nn.LayerNorm(4, EPS),
        three_axes=lambda: nn.LayerNorm([6, 3, 4], EPS),
        no_bias=lambda: nn.LayerNorm([3, 4], EPS, bias=False),
        not_affine=lambda: nn.LayerNorm([3, 4], EPS, elementwise_affine=False),
    )
    def test_layer_norm(self, conform: Conform, build: Build) -> None:
        conform(trained(build()), image())

    def test_layer_norm_statistics(self, conform: Conform) -> None:
        args = (image(), randn(3, 4), randn(3, 4))
        conform(lambda x, w, b: torch.native_layer_norm(x, [3, 4], w, b, EPS), args)

    @each(
        "build",
        one_group=lambda: nn.GroupNorm(1, 6, EPS),
        some_groups=lambda: nn.GroupNorm(2, 6, EPS),
        group_per_channel=lambda: nn.GroupNorm(6, 6, EPS),
        not_affine=lambda: nn.GroupNorm(3, 6, EPS, affine=False),
    )
    def test_group_norm(self, conform: Conform, build: Build) -> None:
        conform(trained(build()), image())

    def test_group_norm_without_spatial_axes(self, conform: Conform) -> None:
        conform(trained(nn.GroupNorm(2, 6, EPS)), features(4, 6))

    def test_group_norm_on_empty_batch(self, conform: Conform) -> None:
        conform(trained(nn.GroupNorm(2, 6, EPS)), torch.randn(0, 6, 3))

    def test_root_mean_square_without_keepdim(self, conform: Conform) -> None:
        conform(lambda x, w: x / ((x**2).mean(-1) + EPS).sqrt() * w, (features(3, 3), features(3)))

    @each(
        "build, shape",
        rank3=(lambda: nn.InstanceNorm1d(6, EPS), (2, 6, 5)),
        rank4=(lambda: nn.InstanceNorm2d(6, EPS, affine=True), (2, 6, 3, 4)),
        rank5=(lambda: nn.InstanceNorm3d(6, EPS, affine=True), (2, 6, 3, 4, 5)),
        no_batch_axis=(lambda: nn.InstanceNorm2d(6, EPS, affine=True), (6, 3, 4)),
        running_statistics=(
            lambda: nn.InstanceNorm2d(6, EPS, affine=True, track_running_stats=True),
            (2, 6, 3, 4),
        ),
    )
    def test_instance_norm(self, conform: Conform, build: Build, shape: list[int]) -> None:
        conform(trained(build()), features(*shape))

    @each(
        "build",
        last_axis=lambda: nn.RMSNorm(4, EPS),
        two_axes=lambda: nn.RMSNorm([3, 4], EPS),
        not_affine=lambda: nn.RMSNorm(4, EPS, elementwise_affine=False),
    )
    def test_rms_norm(self, conform: Conform, build: Build) -> None:
        conform(trained(build()), image())

    @each("layer", layer=nn.LayerNorm, rms=nn.RMSNorm)
    def test_norm_with_default_eps(self, conform: Conform, layer: Function) -> None:
        # The variance is near 1e-6, between the two layers' defaults.
        conform(trained(layer(8)), randn(3, 8) / 1000)

    @each("size", odd_window=3, even_window=4)
    def test_local_response_norm(self, conform: Conform, size: int) -> None:
        conform(nn.LocalResponseNorm(size, alpha=0.4, beta=0.6, k=2.0), image())

    @each(
        "normalize",
        euclidean=lambda x: F.normalize(x),
        first_axis_by_sum=lambda x: F.normalize(x, p=1, dim=0),
        norm_below_eps=lambda x: F.normalize(x, dim=-1, eps=4.0),
    )
    def test_normalize_to_unit_length(self, conform: Conform, normalize: Function) -> None:
        conform(normalize, image())

    @each(
        "build",
        layer=lambda: nn.LayerNorm(4, EPS),
        group=lambda: nn.GroupNorm(2, 6, EPS),
        instance=lambda: nn.InstanceNorm2d(6, EPS, affine=True),
    )
    def test_norm_of_dynamic_size(self, conform: Conform, build: Build) -> None:
        axes = {"x": {0: "batch", 2: "height"}}
        conform(trained(build()), image(), input_names=["x"], dynamic_axes=axes)

    @each(
        "build, dtype",
        batch_float16=(lambda: nn.BatchNorm2d(6, EPS), torch.float16),
        batch_float64=(lambda: nn.BatchNorm2d(6, EPS), torch.float64),
        layer_float64=(lambda: nn.LayerNorm(4, EPS), torch.float64),
    )
    def test_norm_in_dtype(self, conform: Conform, build: Build, dtype: torch.dtype) -> None:
        conform(trained(build()).to(dtype), image().to(dtype))

    @each("layer", layer=nn.LayerNorm, rms=nn.RMSNorm)
    def test_norm_whose_squares_overflow_float16(self, conform: Conform, layer: Function) -> None:
        conform(layer(8, dtype=torch.float16), (randn(3, 8) * 500).half())
