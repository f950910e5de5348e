"""Tensors as NumPy arrays."""

from __future__ import annotations

import ml_dtypes
import torch

from onnxconform.core.errors import UsageError
from onnxconform.core.tolerance import Array

_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_numpy(tensor: torch.Tensor) -> Array:
    """The values, with bfloat16 and the 8-bit floats in their ml_dtypes types."""
    extension = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if extension is not None and tensor.is_floating_point():
        bits = tensor.detach().view(_SAME_WIDTH_INTEGER[tensor.itemsize])
        values: Array = bits.numpy(force=True).view(extension)
        return values
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise UsageError(f"a tensor has no counterpart in ONNX: {error}") from error


def from_numpy(array: Array, like: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_numpy`, for values with the dtype of `like`, and on its device."""
    if array.dtype.type.__module__ != "numpy":
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(like.dtype).to(like.device)
    return torch.from_numpy(array).to(like.device)
