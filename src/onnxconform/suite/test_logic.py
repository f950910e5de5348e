"""Comparing, choosing, and operating on booleans and bits."""

from __future__ import annotations

import operator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor, randn, tensor

from onnxconform.suite.support import Conform, Function, each, min_opset, since


def compared(x: Any, y: Any) -> tuple[Tensor, ...]:
    return x == y, x != y, x < y, x <= y, x > y, x >= y


def truth_table() -> tuple[Tensor, Tensor]:
    return tensor([[False], [True]]), tensor([False, True])


class TestLogic:
    @each(
        "compare",
        eq=since(11, operator.eq),
        ne=since(11, operator.ne),
        lt=operator.lt,
        le=operator.le,
        gt=operator.gt,
        ge=operator.ge,
    )
    def test_comparison(self, conform: Conform, compare: Function) -> None:
        x = tensor([-inf, -1.5, 0.0, 0.5, 2.0, inf])
        conform(lambda x, y: (compare(x, y), compare(x, 0.5)), (x, tensor([[-0.0], [2.0], [inf]])))

    @min_opset(11)
    def test_comparison_with_nan(self, conform: Conform) -> None:
        conform(compared, (tensor([nan, 1.0]), tensor([[nan], [1.0]])))

    @min_opset(11)
    @each(
        "dtype",
        float16=torch.float16,
        float64=torch.float64,
        int32=torch.int32,
        uint8=torch.uint8,
        bool=torch.bool,
    )
    def test_comparison_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(compared, (tensor([0, 1, 200]).to(dtype), tensor([[0], [200]]).to(dtype)))

    @min_opset(9)
    def test_comparison_of_large_integers(self, conform: Conform) -> None:
        args = (tensor([-1, 0, 1]) + 2**55, tensor(2**55))
        conform(lambda x, y: (compared(x, y), compared(x, 2**55 + 1)), args)

    @min_opset(11)
    def test_comparison_with_inexact_number(self, conform: Conform) -> None:
        # In float32 the number equals the element; in float64 it would be smaller.
        conform(lambda x: compared(x, 0.1), tensor([0.0, 0.1, 0.2]))

    @min_opset(9)
    def test_comparison_with_dynamic_size(self, conform: Conform) -> None:
        conform(
            lambda x: compared(x, x.shape[0]), tensor([1, 4, 7, 3]), dynamic_axes={"x": {0: "n"}}
        )

    @min_opset(11)
    def test_isclose(self, conform: Conform) -> None:
        args = (tensor([0.25, 0.75, 8.0, 12.0, 20.0]), tensor([0.0, 0.0, 11.0, 8.0, 16.0]))
        conform(lambda x, y: x.isclose(y, rtol=0.25, atol=0.5), args)

    @min_opset(11)
    @each("value", infinity=inf, nan=nan)
    def test_isclose_to_itself(self, conform: Conform, value: float) -> None:
        args = (tensor([value, 1.0]), tensor([value, 2.0]))
        conform(lambda x, y: x.isclose(y, equal_nan=True), args)

    @each(
        "classify",
        isnan=since(9, torch.isnan),
        isinf=since(10, torch.isinf),
        isfinite=since(10, torch.isfinite),
        isposinf_and_isneginf=since(10, lambda x: (x.isposinf(), x.isneginf())),
    )
    def test_float_class(self, conform: Conform, classify: Function) -> None:
        conform(classify, tensor([nan, inf, -inf, 0.0, -1.5]))

    @min_opset(10)
    def test_isinf_beyond_float32(self, conform: Conform) -> None:
        conform(torch.isinf, tensor([1e300, inf, -inf, -1e300], dtype=torch.float64))

    def test_signbit(self, conform: Conform) -> None:
        conform(torch.signbit, tensor([-1.5, 2.0, -inf, inf]))

    def test_signbit_of_negative_zero(self, conform: Conform) -> None:
        conform(torch.signbit, tensor([-0.0, 0.0]))

    @min_opset(9)
    @each(
        "choose",
        tensors=lambda mask, x, y: torch.where(mask, x, y),
        method=lambda mask, x, y: x.where(x > y, y),
        number=lambda mask, x, y: (torch.where(mask, x, -inf), torch.where(mask, 2, y)),
        two_numbers=lambda mask, x, y: (torch.where(mask, 1.5, -2.0), torch.where(mask, 3, 4)),
        hiding_nan=lambda mask, x, y: torch.where(x > 0, x.log(), y),
    )
    def test_where(self, conform: Conform, choose: Function) -> None:
        conform(choose, (tensor([[[True]], [[False]]]), randn(3, 4), randn(4)))

    @min_opset(9)
    @each("dtype", int64=torch.int64, bool=torch.bool)
    def test_where_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        x, y = tensor([2**53 + 1, 0, -3]).to(dtype), tensor([0, 5, 7]).to(dtype)
        conform(torch.where, (tensor([[True], [False]]), x, y))

    @each(
        "operate",
        functions=lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y)),
        operators=lambda x, y: (x & y, x | y, x ^ y),
        negation=lambda x, y: (~x, y.logical_not()),
        constants=lambda x, y: (x & True, y | False, y ^ True),
        in_place=lambda x, y: (x ^ y).logical_or_(x).logical_and_(y),
    )
    def test_logic_on_booleans(self, conform: Conform, operate: Function) -> None:
        conform(operate, truth_table())

    @each("values", floats=[0.0, 0.25, -2.0, nan], integers=[0, 1, 2, -(2**32)])
    def test_logic_on_numbers(self, conform: Conform, values: list[float]) -> None:
        conform(
            lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()),
            (tensor(values), tensor(values)[:, None]),
        )

    @min_opset(18)
    @each(
        "operate",
        bitwise_and=lambda x, y: (x.bitwise_and(y), x.bitwise_and(6)),
        bitwise_or=lambda x, y: (x.bitwise_or(y), x.bitwise_or(6)),
        bitwise_xor=lambda x, y: (x.bitwise_xor(y), x.bitwise_xor(6)),
        bitwise_not=lambda x, y: ~x,
        operators=lambda x, y: (x & y, x | y, x ^ y),
    )
    def test_bits_of_integers(self, conform: Conform, operate: Function) -> None:
        conform(operate, (tensor([12, -7, 0, 2**55 + 5]), tensor([[10], [-3]])))

    @min_opset(18)
    @each("values, dtype", booleans=([1, 0], torch.bool), zero_dimensional=(3, torch.int32))
    def test_bitwise_and_with_number_promotes(
        self, conform: Conform, values: Any, dtype: torch.dtype
    ) -> None:
        conform(lambda x: x & 2, tensor(values, dtype=dtype))

    @min_opset(11)
    @each("dtype", uint8=torch.uint8, int32=torch.int32, int64=torch.int64)
    @each("shift", left=torch.bitwise_left_shift, right=torch.bitwise_right_shift)
    def test_shift(self, conform: Conform, shift: Function, dtype: torch.dtype) -> None:
        args = (tensor([1, 13, 200], dtype=dtype), tensor([[0], [1], [3]], dtype=dtype))
        conform(lambda x, y: (shift(x, y), shift(x, 2)), args)

    @min_opset(11)
    def test_shift_operators(self, conform: Conform) -> None:
        conform(lambda x, y: (x << y, x >> y, x << 2, x >> 2), (tensor([13, 200]), tensor([1, 3])))

    @min_opset(11)
    def test_shift_promotes(self, conform: Conform) -> None:
        conform(torch.bitwise_left_shift, (tensor([13, 200], dtype=torch.int32), tensor([1, 3])))

    @min_opset(11)
    def test_right_shift_of_negative_integers(self, conform: Conform) -> None:
        conform(torch.bitwise_right_shift, (tensor([-7, -8, -1, 7]), tensor([1, 2, 3, 1])))

    @min_opset(11)
    def test_left_shift_past_32_bits(self, conform: Conform) -> None:
        conform(torch.bitwise_left_shift, (tensor([1, 2**24 + 1]), tensor([55, 33])))
