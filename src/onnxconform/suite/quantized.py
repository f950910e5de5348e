"""Quantized types and layers, from whichever parts of its quantization this torch has."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any

import pytest
import torch
from torch import Tensor, nn, randn

from onnxconform.suite.support import Function, trained

TOOLS = "torch.ao.quantization"


def required(name: str) -> Any:
    """torch is retiring its quantization, so each part is looked up when a case needs it."""
    try:
        with quietly():
            return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.skip(f"torch {torch.__version__} does not have {name}")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # Most of it is deprecated, and says so.
        yield


def quantized_type(name: str) -> Any:
    quantize, dtype = required("torch.quantize_per_tensor"), required(f"torch.{name}")
    with quietly():
        quantize(torch.zeros(1), 1.0, 0, dtype)  # Only the first in a process warns.
    return dtype


def require_an_engine() -> None:
    quantized_type("quint8")
    if torch.backends.quantized.engine == "none":
        pytest.skip("needs a build of torch with a quantized engine")


def decomposed() -> Any:
    """Models call this too, since the import registers the operators in the isolated process."""
    importlib.import_module(f"{TOOLS}.quantize_fx")
    return torch.ops.quantized_decomposed


def require_decomposed(operator: str) -> None:
    required(f"{TOOLS}.quantize_fx")
    required(f"torch:ops.quantized_decomposed.{operator}")


def weighted(layer: Any, *, per_channel: bool) -> Any:
    """Weights have 7 bits, since a processor without VNNI saturates on pairs of 8-bit products."""
    qint8, shape = quantized_type("qint8"), layer.weight().shape
    weight = torch.rand(shape) - 0.5
    if per_channel:
        scales = torch.linspace(0.01, 0.04, shape[0])
        zero_points = torch.zeros(shape[0], dtype=torch.int64)
        weight = torch.quantize_per_channel(weight, scales, zero_points, 0, qint8)
    else:
        weight = torch.quantize_per_tensor(weight, 0.01, 0, qint8)
    layer.set_weight_bias(weight, randn(shape[0]))
    return layer


def static(name: str, *args: Any, per_channel: bool = False, **kwargs: Any) -> nn.Module:
    require_an_engine()
    with quietly():
        layer = weighted(required(name)(*args, **kwargs), per_channel=per_channel)
    layer.scale, layer.zero_point = 0.043, 110
    return OnQuantized(layer)


def calibrated(module: nn.Module, x: Tensor) -> nn.Module:
    """With the ranges of `x`, which later calls leave as they are."""
    with torch.no_grad():
        module(x)
    return module.apply(required(f"{TOOLS}.disable_observer")).eval()


def after_quantization_aware_training(**weight_range: int) -> nn.Module:
    tools = required(TOOLS)
    layers = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(24, 5)
    )
    fused = tools.fuse_modules_qat(trained(layers), ["0", "1", "2"])
    model = tools.QuantWrapper(fused)
    weight = tools.default_per_channel_weight_fake_quant.with_args(**weight_range)
    model.qconfig = tools.QConfig(tools.default_fake_quant, weight)
    return calibrated(tools.prepare_qat(model), randn(16, 2, 4, 5))


class OnQuantized(nn.Module):
    """Floats in and out. Each input has a scale and a zero point of its own."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        quantized_type("quint8")
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        grids = zip(inputs, [0.031, 0.053], [120, 71], strict=False)
        operands = [torch.quantize_per_tensor(*grid, torch.quint8) for grid in grids]
        return self.function(*operands).dequantize()
