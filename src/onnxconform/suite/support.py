"""What the cases are written with."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import onnx
import pytest
import torch
from torch import Tensor, nn

from onnxconform.api.marks import max_opset, min_opset, needs
from onnxconform.core.result import ConformanceError, Result
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.plugin.fixture import Conform

__all__ = [
    "IMAGE_AXES",
    "Build",
    "Conform",
    "Function",
    "Holding",
    "cube",
    "distinct",
    "each",
    "judging_values",
    "max_opset",
    "min_opset",
    "needs",
    "scripted",
    "since",
    "trained",
    "verified",
]

Build = Callable[[], nn.Module]
Function = Callable[..., Any]
Module = TypeVar("Module", bound=nn.Module)
IMAGE_AXES = {"x": {0: "batch", 2: "height", 3: "width"}}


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


def cube() -> Tensor:
    return torch.randn(3, 4, 5)


def distinct(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """No two values alike, since the order of ties is unspecified."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count).reshape(shape) - count // 2).to(dtype)


def verified(conform: Conform, model: Any, args: Any, **options: Any) -> onnx.ModelProto:
    """The exported model, once its outputs have been found right."""
    exported = conform(model, args, **options).model
    assert exported is not None
    return exported


def scripted(module: Function) -> Any:
    """For cases that need the feature `scripting`."""
    with warnings.catch_warnings(action="ignore"):  # It is deprecated, and says so.
        return torch.jit.script(module)


def trained(module: Module) -> Module:
    """With parameters and statistics as after training: a new norm layer is nearly the identity."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim <= 1:
                parameter.add_(torch.rand_like(parameter) - 0.5)
        for name, buffer in module.named_buffers():
            if name.endswith("running_mean"):
                buffer.normal_()
            elif name.endswith("running_var"):
                buffer.uniform_(0.3, 3)
    return module


@contextlib.contextmanager
def judging_values() -> Iterator[None]:
    """An assertion that fails in here is about what the model computes, not about its graph."""
    try:
        yield
    except AssertionError as error:
        raise ConformanceError(Result(Verdict.MISMATCH, Blame.UNKNOWN, str(error))) from error


class _Marked:
    def __init__(self, value: Any, marks: tuple[pytest.MarkDecorator, ...]) -> None:
        self.value = value
        self.marks = marks


class Holding(nn.Module):
    """Computes `function(*inputs, constant)`, with the constant held in a buffer."""

    constant: Tensor

    def __init__(self, constant: Tensor, function: Function) -> None:
        super().__init__()
        self.register_buffer("constant", constant)
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, self.constant)
