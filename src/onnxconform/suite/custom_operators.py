"""Operators that no exporter knows, and translations for one of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.onnx import register_custom_op_symbolic  # type: ignore[attr-defined]

DOMAIN = "onnxconform"


@torch.library.custom_op(f"{DOMAIN}::untranslated", mutates_args=())
def untranslated(x: Tensor, y: Tensor) -> Tensor:
    return x * y + 1


@torch.library.custom_op(f"{DOMAIN}::squared_difference", mutates_args=())
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return (x - y) ** 2


untranslated.register_fake(lambda x, y: torch.empty_like(x))
squared_difference.register_fake(lambda x, y: torch.empty_like(x))


def squared_difference_translation(x: Any, y: Any) -> Any:
    from onnxscript import opset18 as op

    difference = op.Sub(x, y)
    return op.Mul(difference, difference)


def _squared_difference_symbolic(graph: Any, x: Any, y: Any) -> Any:
    difference = graph.op("Sub", x, y)
    return graph.op("Mul", difference, difference)


register_custom_op_symbolic(f"{DOMAIN}::squared_difference", _squared_difference_symbolic, 9)
