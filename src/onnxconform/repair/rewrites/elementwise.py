"""Rewrites of functions that work on each element alone."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def promoted(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    dtype = (a * b).dtype  # A tracer cannot record `result_type`.
    a, b = (x.to(dtype) if torch.is_tensor(x) else torch.tensor(x, dtype=dtype) for x in (a, b))
    return a, b


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def signbit(input: Tensor) -> Tensor:
    """No ONNX operator sees the sign of a NaN. That of a zero shows in its reciprocal."""
    return (input < 0) | (floating(input).reciprocal() < 0)


def copysign(input: Tensor, other: Any) -> Tensor:
    x, sign = map(floating, promoted(input, other))
    return x.abs() * torch.where(signbit(sign), -1, 1).to(x.dtype)


def sign(input: Tensor) -> Tensor:
    return ((input > 0).int() - (input < 0).int()).to(input.dtype)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    y, x = map(floating, promoted(input, other))
    # Two zeros, or two infinities, have no quotient.
    slope = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), (y / x).abs())
    angle = torch.where(signbit(x), math.pi - slope.atan(), slope.atan())
    return torch.where(signbit(y), -angle, angle)


def log1p(input: Tensor) -> Tensor:
    x = floating(input)
    rounded = 1 + x
    corrected = rounded.log() * torch.where(x > 1, 1.0, x / (rounded - 1))
    return torch.where(rounded == 1, x, corrected)


def expm1(input: Tensor) -> Tensor:
    x = floating(input)
    power = x.exp()
    corrected = (power - 1) * torch.where(x.abs() > 1, 1.0, x / power.log())
    return torch.where(power == 1, x, corrected)


def log_sigmoid(input: Tensor) -> Tensor:
    return torch.where(input > 0, 0.0, input) - log1p((-input.abs()).exp())


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return torch.where(input * beta > threshold, input, -log_sigmoid(input * -beta) / beta)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    a, b = promoted(input, other)
    gap = torch.where(a == b, 0.0, (a - b).abs())
    return torch.where(a > b, a, b) + log1p((-gap).exp())


def xlogy(input: Any, other: Any) -> Tensor:
    x, y = map(floating, promoted(input, other))
    return torch.where((x == 0) & ~y.isnan(), 0.0, x * y.log())


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    p = floating(input)
    if eps is not None:
        p = torch.where(p < eps, eps, torch.where(p > 1 - eps, 1 - eps, p))
    return (p / (1 - p)).log()


def fmin(input: Tensor, other: Tensor) -> Tensor:
    a, b = promoted(input, other)
    return torch.where((a < b) | (b != b), a, b)


def fmax(input: Tensor, other: Tensor) -> Tensor:
    a, b = promoted(input, other)
    return torch.where((a > b) | (b != b), a, b)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return torch.where(input.abs() <= lambd, 0.0, input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return torch.where(input.abs() <= lambd, 0.0, input - input.sign() * lambd)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input + value * tensor1 * tensor2


def add(input: Any, other: Any, *, alpha: float = 1) -> Any:
    are_truths = all(getattr(x, "dtype", None) == torch.bool for x in (input, other))
    return input | other if are_truths and alpha == 1 else NotImplemented


def square(input: Tensor) -> Any:
    return input.long() if input.dtype == torch.bool else NotImplemented


def rounded(input: Tensor, *, decimals: int = 0) -> Any:
    """For `round`, `floor` and `ceil`, which leave integers as they are."""
    return NotImplemented if input.is_floating_point() or decimals else input.clone()


def trunc(input: Tensor) -> Tensor:
    if not input.is_floating_point():
        return input.clone()
    return torch.where(input < 0, input.ceil(), input.floor())


def remainder(input: Any, other: Any) -> Tensor:
    a, b = promoted(input, other)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def floor_divide(input: Any, other: Any) -> Tensor:
    a, b = promoted(input, other)
    rest = a.fmod(b)
    was_rounded_up = ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    if a.is_floating_point():
        return torch.where(b == 0, a / b, ((a - rest) / b).round() - was_rounded_up)
    return (a - rest) // b - was_rounded_up  # No remainder is left for an exporter to round.


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode != "trunc":
        return floor_divide(input, other) if rounding_mode else NotImplemented
    a, b = promoted(input, other)
    return trunc(a / b) if a.is_floating_point() else (a - a.fmod(b)) // b


def left_shift(input: Any, other: Any) -> Tensor:
    x, bits = promoted(input, other)
    return (x.long() * (2 ** bits.double()).long()).to(x.dtype)


def right_shift(input: Any, other: Any) -> Tensor:
    x, bits = promoted(input, other)
    return floor_divide(x.long(), (2 ** bits.double()).long()).to(x.dtype)


def fake_quantize(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    levels = quantize(input, scale, zero_point, quant_min, quant_max, torch.float32)
    return torch.mul(levels - zero_point, scale).to(input.dtype)


def fake_quantize_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = [-1] + [1] * (input.ndim - 1 - axis % input.ndim)
    return fake_quantize(input, scale.view(shape), zero_point.view(shape), quant_min, quant_max)


def quantize(
    input: Tensor, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: Any
) -> Tensor:
    """That of `quantized_decomposed`, whose range may be narrower than its dtype's."""
    levels: Tensor = (input.float() * (1 / scale)).round() + zero_point
    return levels.clamp(float(quant_min), float(quant_max)).to(dtype)
