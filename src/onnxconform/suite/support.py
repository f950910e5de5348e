"""What the cases are written with."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from onnxconform.harness.marks import max_opset, min_opset, needs
from onnxconform.plugin.fixture import Conform

__all__ = ["Conform", "Holding", "each", "max_opset", "min_opset", "needs", "scripted", "since"]


def each(names: str, /, **variants: Any) -> pytest.MarkDecorator:
    """Make a case of each variant, with its keyword in the case id."""
    rows = []
    for label, variant in variants.items():
        value, marks = (
            (variant.value, variant.marks) if isinstance(variant, _Marked) else (variant, ())
        )
        rows.append(pytest.param(*(value if "," in names else [value]), id=label, marks=marks))
    return pytest.mark.parametrize(names, rows)


def since(opset: int, variant: Any) -> Any:
    """A variant for `each` that ONNX cannot express before this opset."""
    return _Marked(variant, (min_opset(opset),))


def scripted(module: nn.Module) -> Any:
    """For cases that need the feature `scripting`."""
    with warnings.catch_warnings(action="ignore"):  # It is deprecated, and says so.
        return torch.jit.script(module)


class _Marked:
    def __init__(self, value: Any, marks: tuple[pytest.MarkDecorator, ...]) -> None:
        self.value = value
        self.marks = marks


class Holding(nn.Module):
    """Computes `function(*inputs, constant)`, with the constant held in a buffer."""

    constant: Tensor

    def __init__(self, constant: Tensor, function: Callable[..., Any]) -> None:
        super().__init__()
        self.register_buffer("constant", constant)
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, self.constant)
