"""Adding, multiplying, dividing and raising to a power."""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor, rand, randn, tensor

from onnxconform.suite.support import Conform, Function, Holding, each, min_opset, since

each_quotient = each(
    "divide",
    true=lambda x, y: x / y,
    floor_operator=since(9, lambda x, y: x // y),
    floor=since(9, lambda x, y: x.div(y, rounding_mode="floor")),
    trunc=lambda x, y: x.div(y, rounding_mode="trunc"),
)
each_remainder = each("divide", remainder=torch.remainder, fmod=since(10, torch.fmod))


def in_every_sign(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Dividends and divisors: each pair of signs, with a remainder and without."""
    dividends = tensor([[7], [-7], [6], [-6], [1], [-1], [0]], dtype=dtype)
    return dividends, tensor([2, -2, 3, -3], dtype=dtype)


def fractions() -> tuple[Tensor, Tensor]:
    """The same for floats, all exact in binary so that no quotient is whole only by rounding."""
    dividends, divisors = in_every_sign(torch.float32)
    return dividends * 0.75, divisors / 2


class TestArithmetic:
    @each(
        "operate",
        add=lambda x, y: x + y,
        sub=lambda x, y: x - y,
        mul=lambda x, y: x * y,
        div=lambda x, y: x / y,
        add_with_alpha=lambda x, y: x.add(y, alpha=2.5),
        sub_with_alpha=lambda x, y: x.sub(y, alpha=-1.5),
        rsub_with_alpha=lambda x, y: torch.rsub(x, y, alpha=3),
    )
    def test_arithmetic_with_broadcast(self, conform: Conform, operate: Function) -> None:
        conform(operate, (randn(2, 1, 4), randn(3, 1)))

    @each(
        "operate",
        on_the_right=lambda x: (x + 2.5, x - 2.5, x * 2.5, x / 2.5),
        on_the_left=lambda x: (2.5 + x, 2.5 - x, 2.5 * x, 2.5 / x),
        with_alpha=lambda x: (x.add(2, alpha=1.5), x.sub(2, alpha=1.5), torch.rsub(x, 2, alpha=3)),
        neutral_on_the_left=lambda x: (0 + x, 0 - x, 1 * x, 1 / x),
    )
    def test_arithmetic_with_number(self, conform: Conform, operate: Function) -> None:
        conform(operate, randn(3, 4))

    @each(
        "operate",
        tensor=lambda x, y: x.add_(y).mul_(y).sub_(y, alpha=3).div_(y),
        number=lambda x, y: x.add_(2).mul_(3).sub_(0.5).div_(4).pow_(2).neg_(),
        with_itself=lambda x, y: x.add_(x).mul_(x),
        out_argument=lambda x, y: torch.sub(y, x, out=x),
    )
    def test_arithmetic_in_place(self, conform: Conform, operate: Function) -> None:
        def model(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            written = x.clone()
            before = written * 2
            operate(written, y)
            return before, written

        conform(model, (randn(3, 4), rand(4) + 0.5))

    @each("shape", zero_dimensional=(), empty=(0, 3))
    def test_arithmetic_on_shape(self, conform: Conform, shape: tuple[int, ...]) -> None:
        conform(lambda x, y: (x + y, y - x, x * 2, y / x), (rand(shape) + 1, tensor(2.5)))

    def test_broadcast_of_dynamic_axes(self, conform: Conform) -> None:
        axes = {"x": {0: "rows"}, "y": {0: "columns"}}
        conform(lambda x, y: x * y - y, (randn(3, 1), randn(4)), dynamic_axes=axes)

    @each(
        "dtype",
        float16=torch.float16,
        float64=torch.float64,
        int32=torch.int32,
        int64=torch.int64,
        uint8=since(14, torch.uint8),
    )
    def test_arithmetic_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        args = (tensor([200, 3, 17], dtype=dtype), tensor([100, 5, 2], dtype=dtype))
        conform(lambda x, y: (x + y, x - y, x * y, 7 - x), args)

    def test_arithmetic_on_large_integers(self, conform: Conform) -> None:
        args = (tensor([2**53 + 1, -(2**60) - 1, 2**24 + 1]), tensor([2, 3, -5]))
        conform(lambda x, y: (x + y, x.sub(y, alpha=3), x * y, y + (2**53 + 1), -x), args)

    @each("operate", add=torch.add, mul=torch.mul)
    def test_arithmetic_on_booleans(self, conform: Conform, operate: Function) -> None:
        conform(operate, (tensor([[False], [True]]), tensor([False, True])))

    @each_quotient
    def test_division_of_floats(self, conform: Conform, divide: Function) -> None:
        conform(divide, fractions())

    @each_quotient
    def test_division_of_integers(self, conform: Conform, divide: Function) -> None:
        conform(divide, in_every_sign(torch.int64))

    @min_opset(9)
    @each("mode", floor="floor", trunc="trunc")
    def test_division_of_large_integers(self, conform: Conform, mode: str) -> None:
        args = (tensor([2**24 + 1, 2**55 + 3, -(2**55) - 3]), tensor([1, 2, -3]))
        conform(lambda x, y: x.div(y, rounding_mode=mode), args)

    @min_opset(9)
    @each("dtype", float32=torch.float32, int32=torch.int32, uint8=since(14, torch.uint8))
    def test_floor_division_by_number(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x: x // 3, tensor([0, 2, 3, 8, 200], dtype=dtype))

    @min_opset(9)
    @each(
        "divide",
        by_wider_integers=lambda x: x.int().div(x.long() - 9, rounding_mode="trunc"),
        of_number=lambda x: 7.5 // x.abs(),
    )
    def test_rounded_division_promotes(self, conform: Conform, divide: Function) -> None:
        conform(divide, tensor([2.0, 7.0, 4.0]))

    def test_floor_division_of_dynamic_sizes(self, conform: Conform) -> None:
        conform(
            lambda x: x * (x.shape[0] // 2) + x.shape[0] % 3,
            randn(5, 2),
            dynamic_axes={"x": {0: "rows"}},
        )

    @each("mode", true=None, trunc=since(9, "trunc"))
    def test_division_by_zero(self, conform: Conform, mode: str | None) -> None:
        args = (tensor([[1.5], [-1.5], [0.0]]), tensor([0.0, -0.0, 2.0]))
        conform(lambda x, y: x.div(y, rounding_mode=mode), args)

    @each_remainder
    def test_remainder_of_floats(self, conform: Conform, divide: Function) -> None:
        conform(divide, fractions())

    @each_remainder
    def test_remainder_of_integers(self, conform: Conform, divide: Function) -> None:
        conform(divide, in_every_sign(torch.int64))

    @each_remainder
    def test_remainder_of_large_integers(self, conform: Conform, divide: Function) -> None:
        conform(divide, (tensor([2**24 + 1, 2**55 + 3, -(2**55) - 3]), tensor([2, 10, 7])))

    @each_remainder
    @each("dtype", float32=torch.float32, int32=torch.int32)
    def test_remainder_by_number(
        self, conform: Conform, divide: Function, dtype: torch.dtype
    ) -> None:
        conform(lambda x: (divide(x, 3), divide(x, -4)), in_every_sign(dtype)[0])

    def test_remainder_of_number(self, conform: Conform) -> None:
        conform(lambda x: torch.remainder(7, x), tensor([2.0, -2.0, 1.5, -8.0]))

    @min_opset(10)
    def test_remainder_by_infinity(self, conform: Conform) -> None:
        conform(torch.remainder, (tensor([2.5, -2.5]), tensor([inf, -inf])))

    @each(
        "power",
        tensor=lambda x, y: x**y,
        fraction=lambda x, y: (x**0.5, x**-0.5, x**1.7),
        of_number=lambda x, y: 2.5**y,
    )
    def test_pow(self, conform: Conform, power: Function) -> None:
        conform(power, (rand(3, 4) + 0.5, randn(4)))

    def test_pow_of_negative_numbers_and_zero(self, conform: Conform) -> None:
        conform(lambda x: (x**0, x**2, x**3, x**-1, x.square()), tensor([-2.5, -1.0, 0.0, 1.5]))

    def test_pow_with_integer_exponents(self, conform: Conform) -> None:
        conform(torch.pow, (tensor([[-2.5], [1.5]]), tensor([-2, 0, 3])))

    def test_square_of_constant_booleans(self, conform: Conform) -> None:
        conform(Holding(tensor([True, False]), lambda x, held: (held.square(), -x)), randn(2))

    @min_opset(12)
    @each("power", tensor=lambda x, y: x**y, number=lambda x, y: x**3)
    def test_pow_of_integers(self, conform: Conform, power: Function) -> None:
        conform(power, (tensor([[-3], [2], [301]]), tensor([0, 1, 3])))

    @min_opset(12)
    def test_pow_of_large_integers(self, conform: Conform) -> None:
        conform(torch.pow, (tensor([3, 7]), tensor([35, 21])))

    @each(
        "combine",
        addcmul=lambda x, y, z: x.addcmul(y, z, value=-1.5),
        addcdiv=lambda x, y, z: x.addcdiv(y, z, value=-1.5),
        lerp=since(9, lambda x, y, z: x.lerp(y, z)),
        lerp_by_number=lambda x, y, z: (x.lerp(y, 0.25), x.lerp(y, 1.5)),
    )
    def test_fused_arithmetic(self, conform: Conform, combine: Function) -> None:
        conform(combine, (randn(3, 4), randn(3, 1), tensor([0.125, 0.5, 0.75, 1.5])))

    @each("dtype", float16=torch.float16, int64=torch.int64)
    def test_addcmul_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x, y: x.addcmul(x, y, value=2), in_every_sign(dtype))
