"""Which dtype a result has: promotion, casts and `dtype=` arguments."""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor, randn, tensor

from onnxconform.suite.support import Conform, Function, Holding, each, min_opset, since


def numbers(dtype: torch.dtype) -> Tensor:
    """Values that a detour through a lesser dtype would change."""
    if dtype.is_floating_point:
        return tensor([-2.7, 0.3, 1.5], dtype=dtype)
    values = {torch.bool: [True, False, True], torch.uint8: [200, 1, 3]}.get(dtype, [-7, 2, 100])
    return tensor(values, dtype=dtype)


class TestTypes:
    @each(
        "first, second",
        int32_and_int64=(torch.int32, torch.int64),
        int64_and_float32=(torch.int64, torch.float32),
        int64_and_float16=(torch.int64, torch.float16),
        float16_and_float32=(torch.float16, torch.float32),
        float32_and_float64=(torch.float32, torch.float64),
        uint8_and_int8=since(14, (torch.uint8, torch.int8)),
        bool_and_int32=(torch.bool, torch.int32),
        bool_and_float32=(torch.bool, torch.float32),
    )
    def test_promotion_between_tensors(
        self, conform: Conform, first: torch.dtype, second: torch.dtype
    ) -> None:
        conform(lambda x, y: (x + y, y * x), (numbers(first)[:, None], numbers(second)))

    @each(
        "dtype, scalar_dtype",
        wider_float=(torch.float32, torch.float64),
        wider_integer=(torch.int32, torch.int64),
        float_with_integers=(torch.int64, torch.float64),
    )
    def test_promotion_with_0d_tensor(
        self, conform: Conform, dtype: torch.dtype, scalar_dtype: torch.dtype
    ) -> None:
        conform(lambda x, y: (x + y, y * x), (numbers(dtype), numbers(scalar_dtype)[0]))

    def test_promotion_between_0d_tensors(self, conform: Conform) -> None:
        conform(torch.sub, (tensor(0.3), tensor(0.1, dtype=torch.float64)))

    @each(
        "operate",
        computed_float64=lambda x: x.double().sum() * 2,
        int64_beside_int32=lambda x: x[0].int() + x[1].long(),
        float16_constant=lambda x: x.long() + tensor(1.5, dtype=torch.float16),
    )
    def test_0d_tensor_is_no_number(self, conform: Conform, operate: Function) -> None:
        conform(operate, numbers(torch.float32))

    @each(
        "dtype, number",
        int32_and_integer=(torch.int32, 3),
        int64_and_float=(torch.int64, 2.5),
        int64_and_whole_float=(torch.int64, 1.0),
        float16_and_float=(torch.float16, 2.5),
        bool_and_integer=(torch.bool, 3),
        bool_and_float=(torch.bool, 2.5),
    )
    def test_promotion_with_number(
        self, conform: Conform, dtype: torch.dtype, number: float
    ) -> None:
        conform(lambda x: (x + number, number * x), numbers(dtype))

    @each(
        "operate",
        fine=lambda x: (x + 1.000_000_01) - 1,
        huge=lambda x: x * 1e100,
    )
    def test_number_keeps_float64_precision(self, conform: Conform, operate: Function) -> None:
        conform(operate, tensor([0.0, 1e-6, -2e-6], dtype=torch.float64))

    @each(
        "operate, dtype",
        floats_times_size=(lambda x: x * x.shape[0], torch.float32),
        int32_plus_size=(lambda x: x + x.shape[0], torch.int32),
        integers_over_size=(lambda x: x / x.shape[0], torch.int64),
        fraction_of_size=(lambda x: x * (x.shape[0] / 2), torch.int64),
        root_of_size=(lambda x: x * x.shape[0] ** -0.5, torch.float16),
    )
    def test_promotion_with_dynamic_size(
        self, conform: Conform, operate: Function, dtype: torch.dtype
    ) -> None:
        conform(operate, numbers(dtype), dynamic_axes={"x": {0: "length"}})

    @each("operate", over=lambda i: i / 1.5, times=lambda i: i * 1.5)
    def test_range_of_fixed_size_meets_float(self, conform: Conform, operate: Function) -> None:
        conform(lambda x: x + operate(torch.arange(x.size(0))), randn(4))

    @each("operate", plus_zero=lambda mask: 0 + mask, times_one=lambda mask: mask * 1)
    def test_neutral_number_promotes_booleans(self, conform: Conform, operate: Function) -> None:
        conform(lambda x: operate(x > 0), numbers(torch.float32))

    @each(
        "operate",
        comparison=lambda i, x: (i < x, x >= i),
        comparison_with_number=lambda i, x: (i < 2.5, i >= -6.5),
        where=since(9, lambda i, x: torch.where(x > 0, i, x)),
        maximum=lambda i, x: i.maximum(x),
        clamp=lambda i, x: i.clamp(-0.5, 2.5),
        pow=lambda i, x: (i.abs() ** x, i.abs() ** 0.5),
        remainder=lambda i, x: i % x,
        cat=lambda i, x: torch.cat((i, x)),
    )
    def test_integers_meet_floats(self, conform: Conform, operate: Function) -> None:
        conform(operate, (tensor([-2, 0, 2, -6, 3]), tensor([-2.5, 0.5, 1.5, -1.25, 3.0])))

    @each(
        "function",
        sqrt=torch.sqrt,
        reciprocal=torch.reciprocal,
        exp_and_log=lambda x: (x.exp(), x.log()),
        sigmoid=torch.sigmoid,
    )
    def test_float_function_of_integers(self, conform: Conform, function: Function) -> None:
        conform(function, tensor([1, 2, 7]))

    def test_in_place_operator_keeps_its_dtype(self, conform: Conform) -> None:
        conform(lambda x, y: x.clone().add_(y), (numbers(torch.float32), numbers(torch.float64)))

    @each("operate", logical_or=Tensor.logical_or_, less=Tensor.lt_)
    def test_in_place_test_keeps_its_dtype(self, conform: Conform, operate: Function) -> None:
        conform(
            lambda x, y: operate(x.clone(), y), (tensor([0.0, -2.0, 0.0]), tensor([0.0, 0.0, 3.0]))
        )

    def test_promotion_with_buffer(self, conform: Conform) -> None:
        conform(Holding(numbers(torch.float64), torch.mul), numbers(torch.int32))

    @each(
        "cast",
        to_floats=lambda x: (x.half(), x.double()),
        to_signed_integers=lambda x: (x.char(), x.short(), x.int(), x.long()),
        to_uint8=lambda x: x.abs().byte(),
        through_integers=lambda x: x.long().float(),
        through_float16=lambda x: x.half().float() - x,
        through_bfloat16=since(13, lambda x: x.bfloat16().float() - x),
        by_dtype=lambda x: (x.to(torch.int32), x.to("cpu", torch.float64), x.type(torch.int64)),
    )
    def test_cast_of_floats(self, conform: Conform, cast: Function) -> None:
        # Small enough that the probes, too, stay within int8: beyond it a cast is undefined.
        conform(cast, tensor([-2.7, -1.5, -0.3, 0.0, 0.9, 2.5, 3.14159, 11.001]))

    @each(
        "cast",
        to_floats=lambda x: (x.float(), x.double()),
        to_float64_and_back=lambda x: x.double().long(),
        to_bool=lambda x: x.bool(),
        to_uint8=lambda x: x.byte(),
    )
    def test_cast_of_integers(self, conform: Conform, cast: Function) -> None:
        conform(cast, tensor([0, -1, 256, 2**24 + 1, 2**32, 2**53 + 1]))

    def test_cast_of_floats_to_bool(self, conform: Conform) -> None:
        conform(lambda x: x.bool(), tensor([0.0, -0.0, 0.25, -1.0, inf, nan]))

    def test_cast_of_booleans(self, conform: Conform) -> None:
        conform(lambda x: (x.float(), x.long(), x.byte()), numbers(torch.bool))

    @min_opset(19)
    def test_cast_through_float8(self, conform: Conform) -> None:
        conform(lambda x: x.to(torch.float8_e4m3fn).float(), tensor([-2.7, 0.3, 1.0625, 19.0]))

    def test_cast_to_dtype_of_another_tensor(self, conform: Conform) -> None:
        args = (numbers(torch.float32), numbers(torch.int32))
        conform(lambda x, y: (x.type_as(y), y.type_as(x), x.to(y), y.to(x.dtype)), args)

    def test_reinterpreting_bits(self, conform: Conform) -> None:
        conform(lambda x: x.view(torch.int8), numbers(torch.uint8))

    @each(
        "compute",
        sum=lambda x: x.sum(1, dtype=torch.float64),
        sum_as_integers=lambda x: x.sum(1, dtype=torch.int32),
        mean_of_integers=lambda x: x.long().mean(1, dtype=torch.float32),
        prod=lambda x: x.prod(1, dtype=torch.float64),
        cumsum=since(11, lambda x: x.cumsum(1, dtype=torch.int64)),
        softmax=lambda x: x.double().softmax(1, dtype=torch.float32),
        log_softmax=lambda x: x.double().log_softmax(1, dtype=torch.float32),
    )
    def test_dtype_argument(self, conform: Conform, compute: Function) -> None:
        conform(compute, randn(3, 4) * 3)

    def test_dtype_argument_widens_before_computing(self, conform: Conform) -> None:
        conform(lambda x: x.log_softmax(0, dtype=torch.float64), tensor([3e38, -3e38]))

    @each(
        "quantize",
        unsigned=since(10, lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 100, 0, 255)),
        signed=since(10, lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, -3, -128, 127)),
        per_channel=since(
            13,
            lambda x: torch.fake_quantize_per_channel_affine(
                x, tensor([0.25, 0.5]), tensor([100, 3], dtype=torch.int32), 0, 0, 255
            ),
        ),
    )
    def test_fake_quantization(self, conform: Conform, quantize: Function) -> None:
        conform(quantize, tensor([[0.125, 0.375, -0.3], [100.0, -100.0, 0.75]]))

    @min_opset(10)
    def test_fake_quantization_twice(self, conform: Conform) -> None:
        def model(x: Tensor) -> Tensor:
            once = torch.fake_quantize_per_tensor_affine(x, 0.0625, 128, 0, 255)
            return torch.fake_quantize_per_tensor_affine(once, 0.0625, 0, 0, 255)

        conform(model, tensor([1.0, -2.0, 0.5, 12.0]))
