"""Short sequences that optimizers rewrite, each beside near misses that must be left alone.

Sizes are often equal on purpose: a rewrite that takes the wrong axis then still fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, randn, tensor

from onnxconform.suite.support import Conform, Function, Holding, each, min_opset, since, trained

Layers = Callable[[], tuple[nn.Module, ...]]


def image() -> Tensor:
    return randn(2, 4, 5, 6)


def conv(**options: Any) -> nn.Conv2d:
    return nn.Conv2d(4, 4, (2, 3), **options)


def norm(**options: Any) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(4, eps=0.25, **options)


def layer_norm(x: Tensor, mean_axis: int, variance_axis: int) -> Tensor:
    centred = x - x.mean(mean_axis, keepdim=True)
    return centred / (centred.pow(2).mean(variance_axis, keepdim=True) + 0.25).sqrt()


def mean_square(x: Tensor, axis: int) -> Tensor:
    return x.pow(2).mean(axis, keepdim=True)


def tanh_gelu(x: Tensor, cubic: float) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x.pow(3))))


class TestOptimizerTraps:
    @each(
        "layers",
        zeros=lambda: (nn.ZeroPad2d((1, 2, 0, 3)), conv(stride=(1, 2), padding=(1, 0))),
        other_value=lambda: (nn.ConstantPad2d((1, 2, 0, 3), 1.5), conv()),
        negative_value=lambda: (nn.ConstantPad2d((1, 2, 0, 3), -1.5), conv()),
        reflection=lambda: (nn.ReflectionPad2d((1, 2, 0, 3)), conv()),
        cropping=lambda: (nn.ZeroPad2d((-1, 2, 1, -2)), conv()),
        channels=lambda: (nn.ZeroPad3d((1, 1, 0, 0, 1, 0)), nn.Conv2d(5, 2, 3)),
    )
    def test_pad_then_conv(self, conform: Conform, layers: Layers) -> None:
        conform(nn.Sequential(*layers()), image())

    @each(
        "value, pool",
        max_of_minus_infinity=(-math.inf, lambda: nn.MaxPool2d(3, 2)),
        max_of_zeros=(0.0, lambda: nn.MaxPool2d(3, 2)),
        average=(0.0, lambda: nn.AvgPool2d(3, 2)),
        average_with_uncounted_pads=(0.0, lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    )
    def test_pad_then_pool(self, conform: Conform, value: float, pool: Function) -> None:
        conform(nn.Sequential(nn.ConstantPad2d((1, 0, 1, 1), value), pool()), image() - 3)

    @each(
        "layers",
        plain=lambda: (conv(), norm()),
        grouped_without_bias=lambda: (conv(groups=2, bias=False), norm()),
        transposed=lambda: (nn.ConvTranspose2d(4, 4, 2, groups=2), norm()),
        relu_between=lambda: (conv(), nn.ReLU(), norm()),
        norm_first=lambda: (norm(), conv(padding=1)),
        batch_statistics=lambda: (conv(), norm(track_running_stats=False)),
    )
    def test_conv_with_batch_norm(self, conform: Conform, layers: Layers) -> None:
        conform(trained(nn.Sequential(*layers())), image())

    @each(
        "use",
        output=lambda layer, after, x: after(y := layer(x)) + y,
        weights=lambda layer, after, x: after(layer(x)) + layer(x.tanh()),
    )
    def test_conv_shared_beyond_batch_norm(self, conform: Conform, use: Function) -> None:
        layer, after = conv(), trained(norm())
        conform(lambda x: use(layer, after, x), image())

    @each("shape", features=(3, 4), sequence=(3, 4, 4))
    def test_linear_then_batch_norm(self, conform: Conform, shape: tuple[int, ...]) -> None:
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.25))
        conform(trained(model), randn(shape))

    @min_opset(9)
    def test_scaled_addmm_then_batch_norm(self, conform: Conform) -> None:
        weight, bias = nn.Parameter(randn(4, 4)), nn.Parameter(randn(4))
        after = trained(nn.BatchNorm1d(4, eps=0.25))
        conform(lambda x: after(bias.addmm(x, weight, beta=-0.5, alpha=2.5)), randn(3, 4))

    @each("bias", zeros=[0.0, 0.0, 0.0, 0.0], some_zeros=[1.5, 0.0, -2.0, 0.0])
    @each(
        "layer, shape",
        conv=(conv, (2, 4, 5, 6)),
        transposed=(lambda: nn.ConvTranspose2d(4, 4, 2), (2, 4, 5, 6)),
        linear=(lambda: nn.Linear(4, 4), (3, 4)),
    )
    def test_bias_with_zeros(
        self, conform: Conform, layer: Function, shape: tuple[int, ...], bias: list[float]
    ) -> None:
        model = layer()
        model.bias = nn.Parameter(tensor(bias))
        conform(model, randn(shape))

    @each("shape", by_channel=(4, 1, 1), by_column=(4,))
    def test_conv_then_affine(self, conform: Conform, shape: tuple[int, ...]) -> None:
        layer, scale, shift = conv(), nn.Parameter(randn(shape)), nn.Parameter(randn(shape))
        conform(lambda x: layer(x) * scale + shift, image())

    @each(
        "chain",
        relu_then_clamp=lambda x: x.relu().clamp(-2.0, 0.5),
        clamp_then_relu=lambda x: x.clamp(-2.0, 0.5).relu(),
        relu_then_negative_clamp=lambda x: x.relu().clamp(-2.0, -0.5),
        negative_clamp_then_relu=lambda x: x.clamp(-2.0, -0.5).relu() + x,
        overlapping=lambda x: x.clamp(-2.0, 0.5).clamp(-1.0, 1.5),
        disjoint=lambda x: x.clamp(-2.0, -1.0).clamp(0.5, 1.5),
        two_of_one_input=lambda x: x.clamp(max=0.5).relu() + 2 * x.clamp(max=1.5).relu(),
        max_then_min=since(8, lambda x: x.maximum(tensor(-1.0)).minimum(tensor(0.5))),
        crossed_min_then_max=since(8, lambda x: x.minimum(tensor(-1.0)).maximum(tensor(0.5))),
        bounds_add_an_axis=since(8, lambda x: x.maximum(tensor([[-1.0]])).minimum(tensor([[0.5]]))),
    )
    def test_clamp_chain(self, conform: Conform, chain: Function) -> None:
        conform(chain, torch.linspace(-3, 3, 13))

    @min_opset(12)
    def test_clamp_chain_in_float64(self, conform: Conform) -> None:
        conform(lambda x: x.relu().clamp(-2.0, 0.5), torch.linspace(-3, 3, 13).double())

    @each(
        "dtype",
        float64=torch.float64,
        float16=torch.float16,
        int32=torch.int32,
        bool=torch.bool,
    )
    def test_cast_there_and_back(self, conform: Conform, dtype: torch.dtype) -> None:
        """The second output is what the trip lost, which for float16 is within tolerance."""
        conform(lambda x: (x.to(dtype).float() * 2, x - x.to(dtype).float()), randn(8) * 3)

    def test_integers_cast_there_and_back(self, conform: Conform) -> None:
        conform(lambda x: x.float().long(), tensor([3, 2**24 + 1, -(2**40) - 1]))

    @each(
        "product",
        left=lambda a, b: a[0].t() @ b[0],
        right=lambda a, b: a @ b.transpose(1, 2),
        batch_axis=lambda a, b: a.transpose(0, 1) @ b,
        matrix_by_vector=lambda a, b: a[0].t() @ b[0, 0],
        vector_by_matrix=lambda a, b: a[0, 0] @ b[0].t(),
        scaled=lambda a, b: (a * 3) @ b.transpose(1, 2) / 2,
        plus_row=lambda a, b: a[0].t() @ b[0].t() + b[1, 0],
        plus_larger_tensor=lambda a, b: a[0].t() @ b[0].t() + b,
    )
    def test_transpose_then_matmul(self, conform: Conform, product: Function) -> None:
        conform(product, (randn(3, 3, 3), randn(3, 3, 3)))

    @each(
        "chain",
        inverse=lambda x: x.permute(1, 2, 0).tanh().permute(2, 0, 1),
        repeated=lambda x: x.permute(1, 2, 0).tanh().permute(1, 2, 0),
        round_softmax=lambda x: x.permute(1, 2, 0).softmax(-1).permute(2, 0, 1),
        round_reduction=lambda x: x.permute(1, 2, 0).sum(1).t(),
    )
    def test_transpose_chain(self, conform: Conform, chain: Function) -> None:
        conform(chain, randn(3, 3, 3))

    @each(
        "chain",
        there_and_back=lambda x: x.reshape(6, 4).reshape(-1).reshape(2, 3, 4) + 1,
        transpose_between=lambda x: x.reshape(6, 4).t().reshape(2, 3, 4),
        squeeze_another_axis=lambda x: x[:1].unsqueeze(2).squeeze(0),
    )
    def test_reshape_chain(self, conform: Conform, chain: Function) -> None:
        conform(chain, randn(2, 3, 4))

    @each("axes", rising=(1, 3), falling=(2, 0), then_negative=(0, -1), negative_first=(-2, 1))
    def test_unsqueeze_chain(self, conform: Conform, axes: tuple[int, int]) -> None:
        conform(lambda x: x.unsqueeze(axes[0]).unsqueeze(axes[1]), randn(2, 3))

    @min_opset(11)
    @each("rows", in_order=[0, 1, 2], shuffled=[2, 0, 1], the_first_two=[0, 1])
    def test_assignment_to_constant_rows(self, conform: Conform, rows: list[int]) -> None:
        """To all of them in order, it leaves nothing of the tensor that is written to."""
        index = tensor(rows)
        conform(lambda x, new: x.index_put((index,), new), (randn(3, 2), randn(len(rows), 2)))

    def test_reshape_that_only_swaps_equal_sizes(self, conform: Conform) -> None:
        axes = {"x": {0: "rows", 1: "columns"}}
        conform(lambda x: x.reshape(x.shape[1], x.shape[0]), randn(3, 3), dynamic_axes=axes)

    @each(
        "product",
        merged_batch=lambda x, w: (x.reshape(4, 4) @ w).reshape(2, 2, 4),
        regrouped_result=lambda x, w: (x.reshape(4, 4) @ w).reshape(4, 2, 2),
        regrouped_weight=lambda x, w: (x.reshape(4, 2, 2) @ w.reshape(4, 2, 2)).reshape(2, 2, 4),
    )
    def test_reshapes_round_matmul(self, conform: Conform, product: Function) -> None:
        conform(product, (randn(2, 2, 4), randn(4, 4)))

    @each(
        "function",
        exact=lambda x: ((x + 0) * 1 - 0) / 1,
        plus_almost_zero=lambda x: (x.relu() + 1e-8).log(),
        times_almost_one=lambda x: x * 1.000005 - x,
        from_the_left=lambda x: (0 - x) + torch.div(1, x.abs() + 1),
        zeros_that_broadcast=lambda x: x + torch.zeros(2, 1),
        one_that_adds_axes=lambda x: x * torch.ones(1, 1),
    )
    def test_neutral_constant(self, conform: Conform, function: Function) -> None:
        conform(lambda x: 2 * function(x), tensor([-1.5, 0.0, 0.75, 2.0]))

    @each(
        "function",
        reciprocal_times=lambda x, one: one / x * (x + 1),
        sigmoid_gate=lambda x, one: x * torch.sigmoid(x * one),
    )
    def test_fused_constant_that_adds_axes(self, conform: Conform, function: Function) -> None:
        one = torch.ones(1)
        conform(lambda x: function(x, one), tensor(1.5))

    def test_times_zero_keeps_nan(self, conform: Conform) -> None:
        conform(lambda x: (x * 0 + 1, x - x + 1), tensor([1.5, math.inf, math.nan]))

    @each(
        "normalise",
        layer=lambda x: layer_norm(x, -1, -1),
        layer_on_middle_axis=lambda x: layer_norm(x, 1, 1),
        layer_on_two_different_axes=lambda x: layer_norm(x, 1, -1),
        rms=lambda x: x * (mean_square(x, -1) + 0.25).rsqrt(),
        rms_by_division=lambda x: x / (mean_square(x, -1) + 0.25).sqrt(),
        rms_on_middle_axis=lambda x: x / (mean_square(x, 1) + 0.25).sqrt(),
        rms_with_eps_outside=lambda x: x / (mean_square(x, -1).sqrt() + 0.25),
    )
    def test_spelt_out_norm(self, conform: Conform, normalise: Function) -> None:
        scale, shift = nn.Parameter(randn(4)), nn.Parameter(randn(4))
        conform(lambda x: normalise(x) * scale + shift, randn(2, 4, 4))

    def test_spelt_out_norm_with_scale_by_row(self, conform: Conform) -> None:
        model = Holding(randn(4, 1), lambda x, held: layer_norm(x, -1, -1) * held + held)
        conform(model, randn(2, 4, 4))

    def test_spelt_out_norm_without_keepdim(self, conform: Conform) -> None:
        """Each row's statistics then broadcast over a column."""
        scale, shift = nn.Parameter(randn(4)), nn.Parameter(randn(4))

        def model(x: Tensor) -> Tensor:
            centred = x - x.mean(-1)
            return centred / (centred.pow(2).mean(-1) + 0.25).sqrt() * scale + shift

        conform(model, randn(4, 4))

    def test_spelt_out_norm_with_scale_that_widens(self, conform: Conform) -> None:
        scale, shift = nn.Parameter(randn(4)), nn.Parameter(randn(4))
        conform(lambda x: layer_norm(x, -1, -1) * scale + shift, randn(2, 3, 1))

    @each(
        "activation",
        gelu=since(9, lambda x: x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5),
        gelu_with_other_divisor=since(9, lambda x: x * (torch.erf(x / 1.5) + 1) * 0.5),
        tanh_gelu=lambda x: tanh_gelu(x, 0.044715),
        tanh_gelu_with_other_cubic=lambda x: tanh_gelu(x, 0.06),
        sigmoid_gelu=lambda x: x * torch.sigmoid(1.702 * x),
        sigmoid_gate_of_other_input=lambda x: x * torch.sigmoid(1.702 * x.abs()),
        hardswish=lambda x: x * (x + 3).clamp(0, 6) / 6,
        hardswish_with_other_bound=lambda x: x * (x + 3).clamp(0, 5) / 6,
    )
    def test_spelt_out_activation(self, conform: Conform, activation: Function) -> None:
        conform(activation, torch.linspace(-4, 4, 17))

    def test_same_bound_from_below_and_from_above(self, conform: Conform) -> None:
        """The two nodes differ only in which of their optional inputs is left out."""
        conform(lambda x: (x.clamp(min=0.5) * 2, x.clamp(max=0.5) * 3), torch.linspace(-2, 2, 9))

    @min_opset(8)
    def test_same_pooling_with_and_without_indices(self, conform: Conform) -> None:
        def model(x: Tensor) -> tuple[Tensor, Tensor]:
            pooled = nn.functional.max_pool2d(x, 2)
            return pooled, nn.functional.max_pool2d(x, 2, return_indices=True)[1]

        conform(model, image())

    @min_opset(12)
    def test_shape_of_unreduced_loss(self, conform: Conform) -> None:
        def model(logits: Tensor, target: Tensor) -> Tensor:
            loss = nn.functional.cross_entropy(logits, target, reduction="none")
            return loss.square().sum((1, 2))

        conform(model, (randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))))

    def test_product_of_a_vector(self, conform: Conform) -> None:
        conform(lambda x: x.prod(0), randn(4))
