"""The activations of `torch.nn`, and softmax."""

from __future__ import annotations

from math import inf, nan
from typing import Any

import torch
from torch import Tensor, nn, randn, tensor

from onnxconform.suite.support import Build, Conform, Function, each, min_opset, since


def ramp(dtype: torch.dtype = torch.float32) -> Tensor:
    """Quarters from -7 to 7: on every bend and threshold below, and on both sides of it."""
    return (torch.arange(-28, 29, dtype=dtype) / 4).reshape(3, 19)


def trained_prelu(channels: int) -> nn.Module:
    module = nn.PReLU(channels)
    nn.init.uniform_(module.weight, -1.5, 1.5)
    return module


class TestActivations:
    @each(
        "build",
        relu=nn.ReLU,
        relu6=nn.ReLU6,
        leaky_relu=nn.LeakyReLU,
        elu=nn.ELU,
        selu=nn.SELU,
        celu=nn.CELU,
        gelu=since(9, nn.GELU),
        silu=nn.SiLU,
        mish=nn.Mish,
        sigmoid=nn.Sigmoid,
        hardsigmoid=nn.Hardsigmoid,
        hardswish=nn.Hardswish,
        tanh=nn.Tanh,
        hardtanh=nn.Hardtanh,
        softplus=nn.Softplus,
        softsign=nn.Softsign,
        tanhshrink=nn.Tanhshrink,
    )
    def test_activation(self, conform: Conform, build: Build) -> None:
        conform(build(), ramp())

    @each(
        "build",
        leaky_relu=lambda: nn.LeakyReLU(0.3),
        leaky_relu_steeper_than_one=lambda: nn.LeakyReLU(2.5),
        rrelu=lambda: nn.RReLU(0.2, 0.7),
        elu=lambda: nn.ELU(2.5),
        celu=lambda: nn.CELU(2.5),
        gelu_by_tanh=lambda: nn.GELU("tanh"),
        hardtanh=lambda: nn.Hardtanh(-0.5, 2.25),
        softplus_beta=lambda: nn.Softplus(beta=2.5),
        softplus_threshold=since(9, lambda: nn.Softplus(beta=2, threshold=1)),
        hardshrink=since(9, lambda: nn.Hardshrink(1.25)),
        softshrink=since(9, lambda: nn.Softshrink(1.25)),
        threshold=since(9, lambda: nn.Threshold(1.25, -3)),
        threshold_to_zero=since(9, lambda: nn.Threshold(1.25, 0)),
        threshold_as_relu=lambda: nn.Threshold(0, 0),
    )
    def test_activation_with_parameters(self, conform: Conform, build: Build) -> None:
        conform(build(), ramp())

    @each("reach", near_zero=0.125, far_tail=4.0)
    def test_log_sigmoid(self, conform: Conform, reach: float) -> None:
        conform(nn.LogSigmoid(), ramp() * reach)

    @each(
        "build",
        relu=lambda: nn.ReLU(inplace=True),
        silu=lambda: nn.SiLU(inplace=True),
    )
    def test_activation_in_place(self, conform: Conform, build: Build) -> None:
        activate = build()

        def model(x: Tensor) -> tuple[Tensor, Tensor]:
            written = x * 2
            before = written + 1
            activate(written)
            return before, written

        conform(model, ramp())

    @each(
        "build",
        sigmoid=nn.Sigmoid,
        log_sigmoid=nn.LogSigmoid,
        softplus=nn.Softplus,
        mish=nn.Mish,
        elu=nn.ELU,
    )
    def test_activation_where_exp_overflows(self, conform: Conform, build: Build) -> None:
        conform(build(), tensor([-200.0, -1.0, 1.0, 200.0]))

    @each(
        "build",
        relu=nn.ReLU,
        hardtanh=nn.Hardtanh,
        softshrink=since(9, nn.Softshrink),
        hardshrink=since(9, nn.Hardshrink),
    )
    def test_activation_passes_nan_on(self, conform: Conform, build: Build) -> None:
        conform(build(), tensor([nan, -inf, inf, 0.75]))

    @each("dtype", float16=torch.float16, float64=torch.float64)
    @each(
        "activate",
        relu_sigmoid_tanh=lambda x: (x.relu(), x.sigmoid(), x.tanh()),
        gelu=since(9, nn.functional.gelu),
        softmax=lambda x: x.softmax(-1),
    )
    def test_activation_in_dtype(
        self, conform: Conform, activate: Function, dtype: torch.dtype
    ) -> None:
        conform(activate, ramp(dtype))

    @min_opset(14)
    def test_relu_of_integers(self, conform: Conform) -> None:
        conform(nn.ReLU(), tensor([-3, 0, 2**24 + 1], dtype=torch.int32))

    @each(
        "channels, shape",
        shared_slope=(1, (2, 3, 4)),
        matrix=(3, (2, 3)),
        # As many channels as columns, so that slopes along the wrong axis still broadcast.
        image=(3, (2, 3, 4, 3)),
        zero_dimensional=(1, ()),
    )
    def test_prelu(self, conform: Conform, channels: int, shape: tuple[int, ...]) -> None:
        conform(trained_prelu(channels), randn(shape))

    @each("axis", first=0, middle=1, negative=-1)
    def test_glu(self, conform: Conform, axis: int) -> None:
        conform(nn.GLU(axis), randn(2, 4, 6))

    @each("axis", first=0, middle=1, last=2, negative=-2)
    @each("kind", softmax=nn.Softmax, log_softmax=nn.LogSoftmax)
    def test_softmax_along_axis(self, conform: Conform, kind: Function, axis: int) -> None:
        conform(kind(axis), randn(2, 3, 4))

    @each("build", softmin=lambda: nn.Softmin(1), softmax2d=nn.Softmax2d)
    def test_softmax_variant(self, conform: Conform, build: Build) -> None:
        conform(build(), randn(2, 3, 4, 5))

    @each(
        "scores",
        far_apart=[[1000.0, 999.0, -1000.0], [-1000.0, -1001.0, -1002.0]],
        masked=[[0.5, -inf, 1.5], [-inf, -inf, 2.0]],
        zero_dimensional=1.5,
    )
    def test_softmax_of_unusual_scores(self, conform: Conform, scores: Any) -> None:
        conform(lambda x: (x.softmax(-1), x.log_softmax(-1)), tensor(scores))

    def test_softmax_along_dynamic_axis(self, conform: Conform) -> None:
        conform(lambda x: x.softmax(1), randn(2, 3, 4), dynamic_axes={"x": {0: "batch", 1: "n"}})
