"""Convolutions, their transposes, and the patches that they are made of."""

from __future__ import annotations

import torch
from torch import Tensor, nn, randn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from onnxconform.suite.support import IMAGE_AXES, Build, Conform, Function, each, min_opset


def signal() -> Tensor:
    return randn(2, 4, 11)


def image() -> Tensor:
    return randn(2, 4, 7, 9)


def volume() -> Tensor:
    return randn(2, 4, 5, 6, 7)


class TestConvolution:
    @each(
        "build",
        plain=lambda: nn.Conv1d(4, 6, 3),
        every_argument=lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1, dilation=3, groups=2),
        same_padding_even_kernel=lambda: nn.Conv1d(4, 6, 4, padding="same"),
    )
    def test_conv1d(self, conform: Conform, build: Build) -> None:
        conform(build(), signal())

    @each(
        "build",
        no_bias=lambda: nn.Conv2d(4, 6, (2, 3), bias=False),
        stride=lambda: nn.Conv2d(4, 6, (2, 3), stride=(3, 2)),
        padding=lambda: nn.Conv2d(4, 6, (2, 3), padding=(3, 1)),
        dilation=lambda: nn.Conv2d(4, 6, (2, 3), dilation=(3, 2)),
        groups=lambda: nn.Conv2d(4, 6, (2, 3), groups=2),
        depthwise=lambda: nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=4),
        valid_padding=lambda: nn.Conv2d(4, 6, (2, 3), padding="valid"),
        same_padding=lambda: nn.Conv2d(4, 6, (4, 3), padding="same"),
        same_padding_dilated=lambda: nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(3, 2)),
        reflect_padding=lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="reflect"),
        replicate_padding=lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="replicate"),
        circular_padding=lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="circular"),
        weight_norm=lambda: weight_norm(nn.Conv2d(4, 6, (2, 3))),
    )
    def test_conv2d(self, conform: Conform, build: Build) -> None:
        conform(build(), image())

    @each(
        "build",
        no_bias=lambda: nn.Conv3d(4, 6, (2, 3, 4), bias=False),
        every_argument=lambda: nn.Conv3d(
            4, 6, (3, 2, 2), stride=(1, 2, 3), padding=(2, 0, 1), dilation=(2, 3, 1), groups=2
        ),
    )
    def test_conv3d(self, conform: Conform, build: Build) -> None:
        conform(build(), volume())

    def test_conv_transpose1d(self, conform: Conform) -> None:
        layer = nn.ConvTranspose1d(4, 6, 3, stride=3, padding=2, output_padding=1, dilation=2)
        conform(layer, signal())

    @each(
        "build",
        no_bias=lambda: nn.ConvTranspose2d(4, 6, (2, 3), bias=False),
        stride_and_padding=lambda: nn.ConvTranspose2d(4, 6, (2, 3), stride=(3, 2), padding=(1, 2)),
        output_padding=lambda: nn.ConvTranspose2d(4, 6, 3, stride=(3, 2), output_padding=(2, 1)),
        dilation=lambda: nn.ConvTranspose2d(4, 6, (2, 3), dilation=(3, 2)),
        groups=lambda: nn.ConvTranspose2d(4, 6, (2, 3), groups=2),
        output_padding_within_dilation=lambda: nn.ConvTranspose2d(
            4, 6, 2, dilation=3, output_padding=(2, 1)
        ),
    )
    def test_conv_transpose2d(self, conform: Conform, build: Build) -> None:
        conform(build(), image())

    def test_conv_transpose3d(self, conform: Conform) -> None:
        layer = nn.ConvTranspose3d(
            4, 2, (3, 2, 2), stride=(1, 2, 3), padding=(1, 0, 2), output_padding=(0, 1, 2), groups=2
        )
        conform(layer, volume())

    def test_conv_transpose_to_output_size(self, conform: Conform) -> None:
        layer = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1)
        conform(lambda x: layer(x, output_size=(14, 17)), image())

    @each(
        "convolve",
        forward=lambda x, w, b: F.conv2d(x, w, b, stride=[2], padding=[1], dilation=[2]),
        transposed=lambda x, w, b: F.conv_transpose2d(x, w, b, stride=[2], output_padding=[1]),
    )
    def test_conv_with_one_value_for_all_axes(self, conform: Conform, convolve: Function) -> None:
        conform(convolve, (image(), randn(4, 4, 2, 3), randn(4)))

    def test_conv_with_weights_as_inputs(self, conform: Conform) -> None:
        conform(lambda x, w, b: F.conv2d(x, w, b), (image(), randn(6, 4, 2, 3), randn(6)))

    def test_conv_without_batch_axis(self, conform: Conform) -> None:
        conform(nn.Conv2d(4, 6, (2, 3)), randn(4, 7, 9))

    @each("layer", forward=nn.Conv2d, transposed=nn.ConvTranspose2d)
    def test_conv_of_dynamic_size(self, conform: Conform, layer: Function) -> None:
        model = layer(4, 6, (3, 4), stride=2, padding=1)
        conform(model, image(), input_names=["x"], dynamic_axes=IMAGE_AXES)

    @each("dtype", float16=torch.float16, float64=torch.float64)
    def test_conv_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(nn.Conv1d(4, 6, 3, dtype=dtype), signal().to(dtype))

    def test_unfold_into_patches(self, conform: Conform) -> None:
        conform(nn.Unfold((2, 3), dilation=(3, 1), padding=(1, 2), stride=(2, 3)), image())

    @min_opset(18)
    @each("padding, patches", equal_padding=((1, 1), 15), unequal_padding=((1, 2), 20))
    def test_fold_patches(self, conform: Conform, padding: tuple[int, int], patches: int) -> None:
        layer = nn.Fold((5, 6), (2, 3), dilation=(2, 1), padding=padding, stride=(1, 2))
        conform(layer, randn(2, 12, patches))
