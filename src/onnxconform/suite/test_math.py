"""Elementwise functions, rounding and clamping."""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor, nn, rand, randn, tensor

from onnxconform.suite.support import Conform, Function, each, min_opset, needs, scripted, since


def halves() -> Tensor:
    """Halves that round to even in both directions, whole numbers, and values in between."""
    return tensor([-2.5, -1.75, -1.5, -1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0, 1.5, 1.75, 2.5])


class ClampBetweenNumbers(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.clamp(-0.5, 1.25), x.clamp(min=-0.5), x.clamp(max=1.25)


class ClampBetweenSizes(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = x.size(0), x.size(1)
        return x.clamp(-rows, columns), x.clamp(min=rows), x.clamp(max=columns)


class ClampBetweenTensors(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = -x[0].abs(), x[1].abs()
        return x.clamp(low, high), x.clamp(min=low), x.clamp(max=high)


class TestMath:
    @each(
        "function",
        neg_and_abs=lambda x: (-x, x.abs()),
        exp=torch.exp,
        exp2=torch.exp2,
        sin_and_cos=lambda x: (x.sin(), x.cos()),
        tan=torch.tan,
        atan=torch.atan,
        sinh_and_cosh=lambda x: (x.sinh(), x.cosh()),
        asinh=since(9, torch.asinh),
        erf=since(9, torch.erf),
        erfc=since(9, torch.erfc),
        sinc=since(9, torch.sinc),
        degrees=lambda x: (x.deg2rad(), x.rad2deg()),
    )
    def test_function_of_any_number(self, conform: Conform, function: Function) -> None:
        conform(function, halves())

    @each(
        "function",
        reciprocal=torch.reciprocal,
        sqrt=torch.sqrt,
        rsqrt=torch.rsqrt,
        log=torch.log,
        log2_and_log10=lambda x: (x.log2(), x.log10()),
        log1p=torch.log1p,
        asin_and_acos=lambda x: (x.asin(), x.acos()),
        acosh_and_atanh=since(9, lambda x: (x.acosh(), x.atanh())),
    )
    def test_function_in_and_out_of_its_domain(self, conform: Conform, function: Function) -> None:
        conform(function, torch.cat((halves(), tensor([inf, nan]))))

    @each("dtype", float16=torch.float16, float64=torch.float64)
    def test_roots_and_logarithms_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        x = tensor([0.0, 0.3, 1.0, 2.7], dtype=dtype)
        conform(lambda x: (x.sqrt(), x.rsqrt(), x.reciprocal(), x.log(), x.exp()), x)

    @each("function", log2=torch.log2, log10=torch.log10)
    def test_logarithm_to_other_base_in_float16(self, conform: Conform, function: Function) -> None:
        conform(function, tensor([0.3, 1.0, 2.7], dtype=torch.float16))

    @min_opset(9)
    @each("function", log1p=torch.log1p, expm1=torch.expm1)
    def test_function_made_for_tiny_values(self, conform: Conform, function: Function) -> None:
        conform(function, tensor([1e-8, -2e-8, 5e-9]))

    @min_opset(9)
    def test_erfc_keeps_its_tail(self, conform: Conform) -> None:
        conform(lambda x: x.erfc().log(), tensor([4.5, 5.0, 0.5]))

    def test_logarithm_guarded_by_epsilon(self, conform: Conform) -> None:
        conform(lambda x: (x + 1e-8).log(), tensor([0.0, 0.5, 2.0]))

    @min_opset(9)
    def test_logit(self, conform: Conform) -> None:
        conform(lambda x: x.logit(eps=0.2), tensor([0.0, 0.125, 0.25, 0.5, 0.75, 1.0]))

    @min_opset(9)
    @each("values", integers=[0, 1], nan=[nan, 0.5])
    def test_logit_with_eps(self, conform: Conform, values: list[float]) -> None:
        conform(lambda x: x.logit(eps=0.25), tensor(values))

    @min_opset(9)
    @each(
        "y, x",
        quadrants=([1.0, 2.0, -0.5, -3.0], [2.0, -0.5, -1.5, 1.0]),
        negative_axis=([0.0, 0.0], [-2.0, -0.5]),
        negative_zero=([2.0, -2.0], [-0.0, -0.0]),
        nan=([nan, 1.0, 1.5], [2.0, nan, 1.0]),
        infinities=([inf, -inf], [inf, inf]),
    )
    def test_atan2(self, conform: Conform, y: list[float], x: list[float]) -> None:
        conform(torch.atan2, (tensor(y), tensor(x)))

    @min_opset(9)
    @each("y", vertical_axis=2.0, origin=0.0)
    def test_atan2_where_x_is_zero(self, conform: Conform, y: float) -> None:
        # With abs, a probe that negates the inputs cannot make this a case of negative zero.
        conform(lambda y, x: torch.atan2(y, x.abs()), (tensor([y, -1.0]), tensor([0.0, 0.0])))

    @min_opset(9)
    @each("function", logaddexp=torch.logaddexp, xlogy=torch.xlogy, copysign=torch.copysign)
    def test_function_of_two_numbers(self, conform: Conform, function: Function) -> None:
        conform(function, (tensor([[0.0], [-1.5], [2.0]]), tensor([0.0, 0.5, 3.0])))

    @min_opset(9)
    def test_xlogy_of_zero_and_nan(self, conform: Conform) -> None:
        conform(torch.xlogy, (tensor([0.0, 2.0]), tensor([nan, 3.0])))

    def test_logaddexp_stays_in_range(self, conform: Conform) -> None:
        conform(torch.logaddexp, (tensor([100.0, -200.0, 1.0]), tensor([0.0, -201.0, 2.0])))

    def test_abs_in_float16(self, conform: Conform) -> None:
        conform(torch.abs, tensor([-1.5, 0.0, 2.25], dtype=torch.float16))

    @each(
        "function",
        round=since(11, torch.round),
        floor=torch.floor,
        ceil=torch.ceil,
        trunc=since(9, torch.trunc),
        frac=since(9, torch.frac),
        sign=since(9, torch.sign),
    )
    def test_rounding(self, conform: Conform, function: Function) -> None:
        conform(function, torch.cat((halves(), tensor([1e20, -1e20]))))

    @min_opset(11)
    def test_rounding_to_decimals(self, conform: Conform) -> None:
        x = tensor([0.25, 0.75, -1.375, 15.0, 25.0, -47.0])
        conform(lambda x: (x.round(decimals=1), x.round(decimals=-1)), x)

    def test_rounding_of_integers(self, conform: Conform) -> None:
        conform(lambda x: (x.round(), x.floor(), x.ceil()), tensor([-3, 0, 2**53 + 1]))

    @min_opset(9)
    def test_sign_and_abs_of_integers(self, conform: Conform) -> None:
        conform(lambda x: (x.sign(), x.abs()), tensor([-3, 0, 5, -(2**53) - 1]))

    @min_opset(9)
    def test_sign_of_nan(self, conform: Conform) -> None:
        conform(torch.sign, tensor([nan, -inf, inf]))

    @each(
        "clamp",
        both=lambda x: x.clamp(-0.5, 1.25),
        min=lambda x: (x.clamp(min=-0.5), x.clamp_min(1)),
        max=lambda x: (x.clamp(max=1.25), x.clamp_max(-1)),
        min_above_max=lambda x: x.clamp(1.0, -0.5),
        integer_and_float=lambda x: x.clamp(0, 1.25),
        in_place=lambda x: x.clone().clamp_(-0.5, 1.25),
    )
    def test_clamp(self, conform: Conform, clamp: Function) -> None:
        conform(clamp, torch.cat((halves(), tensor([nan]))))

    def test_clamp_keeps_infinity_on_its_open_side(self, conform: Conform) -> None:
        conform(lambda x: (x.clamp(min=-1), x.clamp(max=1)), tensor([-inf, 0.5, inf]))

    @each(
        "dtype",
        float16=torch.float16,
        float64=torch.float64,
        int64=since(12, torch.int64),
        uint8=since(12, torch.uint8),
    )
    def test_clamp_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x: (x.clamp(2, 5), x.clamp(min=3)), torch.arange(8).to(dtype))

    @min_opset(8)
    @each("shape", zero_dimensional=(), broadcast=(3, 1))
    def test_clamp_between_tensors(self, conform: Conform, shape: tuple[int, ...]) -> None:
        conform(
            lambda x, low, high: (x.clamp(low, high), x.clamp(min=low), x.clamp(max=high)),
            (halves(), -rand(shape), rand(shape)),
        )

    @min_opset(8)
    def test_clamp_between_dynamic_sizes(self, conform: Conform) -> None:
        conform(
            lambda x: x.clamp(-x.shape[0], x.shape[1]),
            randn(3, 4) * 10,
            dynamic_axes={"x": {0: "rows", 1: "columns"}},
        )

    @needs("scripting")
    @each(
        "module",
        numbers=ClampBetweenNumbers,
        sizes=since(8, ClampBetweenSizes),
        tensors=since(8, ClampBetweenTensors),
    )
    def test_scripted_clamp(self, conform: Conform, module: type[nn.Module]) -> None:
        conform(
            scripted(module()),
            randn(3, 4) * 5,
            input_names=["x"],
            dynamic_axes={"x": {1: "columns"}},
        )

    @min_opset(8)
    @each(
        "pick",
        min_and_max=lambda x, y: (x.min(y), x.max(y)),
        minimum_and_maximum=lambda x, y: (x.minimum(y), x.maximum(y)),
        fmin_and_fmax=since(9, lambda x, y: (x.fmin(y), x.fmax(y))),
    )
    def test_extremum_of_two_tensors(self, conform: Conform, pick: Function) -> None:
        conform(pick, (tensor([[-1.5], [0.5], [nan]]), tensor([-inf, -0.5, 2.0, nan])))

    @min_opset(12)
    def test_extremum_of_large_integers(self, conform: Conform) -> None:
        args = (tensor([2**53 + 1, -3, 2**31]), tensor([2**53, 4, 1]))
        conform(lambda x, y: (x.minimum(y), x.maximum(y)), args)

    @min_opset(10)
    @each(
        "replace",
        default=lambda x: x.nan_to_num(),
        given=lambda x: x.nan_to_num(nan=0.5, posinf=7, neginf=-3),
    )
    def test_nan_to_num(self, conform: Conform, replace: Function) -> None:
        conform(replace, tensor([nan, inf, -inf, 1.5, -2.0]))

    @each(
        "function",
        log10=torch.log10,
        nan_to_num=since(10, torch.nan_to_num),
        addcmul=lambda x: x.addcmul(x, x, value=2),
        signbit=torch.signbit,
    )
    def test_0d_result_gains_no_axis(self, conform: Conform, function: Function) -> None:
        conform(function, tensor(0.25))
