"""Quantized tensors, fake quantization, the decomposed operators and quantized layers."""

from __future__ import annotations

import torch
from torch import Tensor, randint, randn, tensor
from torch.nn import functional as F

from onnxconform.suite.quantized import (
    TOOLS,
    OnQuantized,
    after_quantization_aware_training,
    calibrated,
    decomposed,
    quantized_type,
    quietly,
    require_an_engine,
    require_decomposed,
    required,
    static,
    weighted,
)
from onnxconform.suite.support import Conform, Function, each, min_opset, since

STEP = 0.25
"""A power of two, so that half a step is exact."""
LAYERS = "torch.ao.nn.quantized"
FUSED = "torch.ao.nn.intrinsic.quantized"
BATCH = {"x": {0: "batch"}}

each_parity = each("zero_point", even_zero_point=10, odd_zero_point=7)


def ties() -> Tensor:
    return (torch.arange(-6, 6).reshape(3, 4) + 0.5) * STEP


def around_the_ends(zero_point: int, low: int, high: int) -> Tensor:
    """Inside, at, just past and far past each end of the range."""
    past = tensor([-2.3, -1, 0, 0.7, 2, 300])
    return (torch.stack([low - past, high + past]) - zero_point) * STEP


def channels(zero_point: int) -> tuple[Tensor, Tensor]:
    """Three scales and zero points. The narrowest channel saturates on `wide_cube`."""
    return tensor([0.03, 0.11, 0.7]), zero_point + tensor([-2, 0, 3], dtype=torch.int32)


def wide_cube() -> Tensor:
    """Its sizes are equal, so that a wrong axis gives wrong values on every runtime."""
    return randn(3, 3, 3) * 6


class TestQuantization:
    @min_opset(10)
    @each("name, zero_point", quint8=("quint8", 100), qint8=("qint8", -20), qint32=("qint32", 900))
    def test_quantize_per_tensor(self, conform: Conform, name: str, zero_point: int) -> None:
        dtype = quantized_type(name)
        conform(
            lambda x: torch.quantize_per_tensor(x, 0.3, zero_point, dtype).dequantize(),
            randn(4, 6) * 30,
        )

    @min_opset(10)
    def test_quantize_by_tensors(self, conform: Conform) -> None:
        dtype = quantized_type("quint8")
        conform(
            lambda x, scale, zero: torch.quantize_per_tensor(x, scale, zero, dtype).dequantize(),
            (randn(4, 6) * 30, tensor(0.3), tensor(100)),
            test_with_inputs=[(randn(4, 6) * 30, tensor(0.7), tensor(9))],
        )

    @min_opset(13)
    @each("name, zero_point, axis", quint8=("quint8", 100, 0), qint8=("qint8", -20, 2))
    def test_quantize_per_channel(
        self, conform: Conform, name: str, zero_point: int, axis: int
    ) -> None:
        dtype, (scales, zeros) = quantized_type(name), channels(zero_point)
        conform(
            lambda x: torch.quantize_per_channel(x, scales, zeros, axis, dtype).dequantize(),
            wide_cube(),
        )

    @min_opset(10)
    def test_quantize_to_integers(self, conform: Conform) -> None:
        dtype = quantized_type("qint8")
        conform(lambda x: torch.quantize_per_tensor(x, 0.3, -20, dtype).int_repr(), randn(4, 6))

    @min_opset(10)
    @each_parity
    def test_quantize_rounds_ties_to_even(self, conform: Conform, zero_point: int) -> None:
        dtype = quantized_type("quint8")
        conform(
            lambda x: torch.quantize_per_tensor(x, STEP, zero_point, dtype).dequantize(),
            ties(),
        )

    @min_opset(10)
    @each("name, zero_point, low", quint8=("quint8", 100, 0), qint8=("qint8", -20, -128))
    def test_quantize_saturates(
        self, conform: Conform, name: str, zero_point: int, low: int
    ) -> None:
        dtype = quantized_type(name)
        conform(
            lambda x: torch.quantize_per_tensor(x, STEP, zero_point, dtype).dequantize(),
            around_the_ends(zero_point, low, low + 255),
        )

    @min_opset(10)
    @each(
        "zero_point, low, high",
        uint8=(100, 0, 255),
        int8=(-20, -128, 127),
        seven_bits=(50, 0, 127),
        symmetric=(0, -127, 127),
        four_bits=(5, 0, 15),
    )
    def test_fake_quantize_per_tensor(
        self, conform: Conform, zero_point: int, low: int, high: int
    ) -> None:
        conform(
            lambda x: torch.fake_quantize_per_tensor_affine(x, STEP, zero_point, low, high),
            around_the_ends(zero_point, low, high),
        )

    @min_opset(10)
    def test_fake_quantize_by_tensors(self, conform: Conform) -> None:
        conform(
            lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255),
            (randn(4, 6) * 30, tensor(0.3), tensor(100).int()),
            test_with_inputs=[(randn(4, 6) * 30, tensor(0.7), tensor(9).int())],
        )

    @min_opset(13)
    @each(
        "axis, zero_point, low, high",
        uint8=(0, 100, 0, 255),
        int8=(2, -20, -128, 127),
        seven_bits=(1, 50, 0, 127),
        four_bits=(0, -1, -8, 7),
    )
    def test_fake_quantize_per_channel(
        self, conform: Conform, axis: int, zero_point: int, low: int, high: int
    ) -> None:
        scales, zeros = channels(zero_point)
        conform(
            lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, axis, low, high),
            wide_cube(),
        )

    @min_opset(10)
    @each_parity
    def test_fake_quantize_rounds_ties_to_even(self, conform: Conform, zero_point: int) -> None:
        conform(
            lambda x: torch.fake_quantize_per_tensor_affine(x, STEP, zero_point, 0, 255), ties()
        )

    @min_opset(13)
    def test_fake_quantize_rounds_ties_in_each_channel(self, conform: Conform) -> None:
        scales, zeros = torch.full([3], STEP), tensor([10, 7, 0]).int()
        conform(
            lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 255), ties()
        )

    @each(
        "name",
        per_tensor=since(10, "default_fake_quant"),
        per_channel=since(13, "default_per_channel_weight_fake_quant"),
        fused=since(10, "default_fused_act_fake_quant"),
    )
    def test_fake_quantize_module(self, conform: Conform, name: str) -> None:
        with quietly():
            module = calibrated(required(f"{TOOLS}.{name}")(), randn(3, 8) + 1)
        conform(module, randn(3, 8) * 3)

    @min_opset(10)
    @each(
        "dtype, zero_point, low, high",
        uint8=(torch.uint8, 100, 0, 255),
        int8=(torch.int8, -20, -128, 127),
        symmetric=(torch.int8, 0, -127, 127),
        four_bits=(torch.uint8, 5, 0, 15),
    )
    def test_decomposed_quantize(
        self, conform: Conform, dtype: torch.dtype, zero_point: int, low: int, high: int
    ) -> None:
        require_decomposed("quantize_per_tensor")
        conform(
            lambda x: decomposed().quantize_per_tensor(x, STEP, zero_point, low, high, dtype),
            around_the_ends(zero_point, low, high),
        )

    @min_opset(10)
    @each_parity
    def test_decomposed_quantize_rounds_ties_to_even(
        self, conform: Conform, zero_point: int
    ) -> None:
        require_decomposed("quantize_per_tensor")
        conform(
            lambda x: decomposed().quantize_per_tensor(x, STEP, zero_point, 0, 255, torch.uint8),
            ties(),
        )

    @min_opset(10)
    def test_decomposed_quantize_by_tensors(self, conform: Conform) -> None:
        require_decomposed("quantize_per_tensor")
        conform(
            lambda x, s, z: decomposed().quantize_per_tensor.tensor(x, s, z, 0, 255, torch.uint8),
            (randn(4, 6) * 30, tensor(0.3), tensor(100)),
            test_with_inputs=[(randn(4, 6) * 30, tensor(0.7), tensor(9))],
        )

    @min_opset(10)
    @each("dtype", int8=torch.int8, int32=torch.int32)
    def test_decomposed_dequantize(self, conform: Conform, dtype: torch.dtype) -> None:
        require_decomposed("dequantize_per_tensor")
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        conform(
            lambda x: decomposed().dequantize_per_tensor(x, 0.3, -20, low, high, dtype),
            tensor([[-128, -21, -20], [0, 5, 127]], dtype=dtype),
        )

    @min_opset(13)
    def test_decomposed_quantize_per_channel(self, conform: Conform) -> None:
        require_decomposed("quantize_per_channel")
        scales, zeros = channels(-20)
        conform(
            lambda x: decomposed().quantize_per_channel(x, scales, zeros, 2, -127, 127, torch.int8),
            wide_cube(),
        )

    @min_opset(13)
    def test_decomposed_dequantize_per_channel(self, conform: Conform) -> None:
        require_decomposed("dequantize_per_channel")
        scales, zeros = channels(100)
        conform(
            lambda x: decomposed().dequantize_per_channel(x, scales, zeros, 0, 0, 255, torch.uint8),
            randint(256, (3, 3, 3), dtype=torch.uint8),
        )

    @each(
        "name, per_channel",
        per_tensor=since(10, (f"{LAYERS}.Linear", False)),
        per_channel=since(13, (f"{LAYERS}.Linear", True)),
        relu=since(10, (f"{FUSED}.LinearReLU", False)),
    )
    def test_quantized_linear(self, conform: Conform, name: str, per_channel: bool) -> None:
        conform(static(name, 6, 5, per_channel=per_channel), randn(8, 6))

    @min_opset(10)
    def test_quantized_linear_of_dynamic_batch(self, conform: Conform) -> None:
        model = static(f"{LAYERS}.Linear", 6, 5)
        conform(model, randn(3, 4, 6), input_names=["x"], dynamic_axes=BATCH)

    @min_opset(10)
    def test_dynamically_quantized_linear(self, conform: Conform) -> None:
        require_an_engine()
        with quietly():
            layer = weighted(required(f"{LAYERS}.dynamic.Linear")(6, 5), per_channel=False)
        conform(layer, randn(8, 6))

    @min_opset(10)
    def test_quantized_conv1d(self, conform: Conform) -> None:
        conform(static(f"{LAYERS}.Conv1d", 3, 4, 3, stride=2, padding=1), randn(2, 3, 9))

    @each(
        "name, per_channel",
        per_tensor=since(10, (f"{LAYERS}.Conv2d", False)),
        per_channel=since(13, (f"{LAYERS}.Conv2d", True)),
        relu=since(10, (f"{FUSED}.ConvReLU2d", False)),
    )
    def test_quantized_conv2d(self, conform: Conform, name: str, per_channel: bool) -> None:
        geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
        conform(static(name, 4, 6, (3, 2), per_channel=per_channel, **geometry), randn(2, 4, 5, 6))

    @min_opset(10)
    @each("name", add="add", add_relu="add_relu", mul="mul")
    def test_quantized_arithmetic(self, conform: Conform, name: str) -> None:
        required(f"torch:ops.quantized.{name}")
        model = OnQuantized(lambda x, y: getattr(torch.ops.quantized, name)(x, y, 0.043, 110))
        conform(model, (randn(4, 6), randn(4, 6)))

    @min_opset(10)
    def test_quantized_cat(self, conform: Conform) -> None:
        required("torch:ops.quantized.cat")
        model = OnQuantized(lambda x, y: torch.ops.quantized.cat([x, y], 1, 0.013, 110))
        conform(model, (randn(4, 6), randn(4, 3)))

    @min_opset(10)
    @each(
        "function",
        relu=torch.relu,
        max_pool=lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1),
        avg_pool=lambda x: F.avg_pool2d(x, 3, (2, 1), 1),
        adaptive_avg_pool=lambda x: F.adaptive_avg_pool2d(x, 1),
    )
    def test_quantized_input_keeps_its_scale(self, conform: Conform, function: Function) -> None:
        conform(OnQuantized(function), randn(4, 8, 5, 7) * 2)

    @min_opset(13)
    def test_quantization_aware_model(self, conform: Conform) -> None:
        with quietly():
            model = after_quantization_aware_training()
        conform(model, randn(3, 2, 4, 5), input_names=["x"], dynamic_axes=BATCH)

    @min_opset(13)
    def test_quantization_aware_model_once_converted(self, conform: Conform) -> None:
        require_an_engine()
        with quietly():
            # 7 bits, for the same reason as in `weighted`.
            model = after_quantization_aware_training(quant_min=-64, quant_max=63)
            model = required(f"{TOOLS}.convert")(model)
        conform(model, randn(8, 2, 4, 5))
