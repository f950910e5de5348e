"""Tensors as NumPy arrays."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch

from onnxconform.core.errors import UsageError
from onnxconform.core.tolerance import Array

SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_numpy(tensor: torch.Tensor) -> Array:
    """The values, with bfloat16 and the 8-bit floats in their ml_dtypes types."""
    extension = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if extension is not None and tensor.is_floating_point():
        bits = tensor.detach().view(SAME_WIDTH_INTEGER[tensor.itemsize])
        values: Array = bits.numpy(force=True).view(extension)
        return values
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise UsageError(f"a tensor has no counterpart in ONNX: {error}") from error


def in_graph_form(array: Array, declared: np.dtype[Any] | None) -> Array:
    """Exporters take and return a complex tensor as (real, imaginary) pairs."""
    if array.dtype.kind == "c" and declared == array.real.dtype:
        return np.stack([array.real, array.imag], axis=-1)
    return array
