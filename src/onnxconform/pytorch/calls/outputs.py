"""What a model returns, as the flat list of NumPy arrays that an ONNX graph would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.calls.tree import TreeLeaf, leaves

_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMBER_TYPES = (
    ((bool, np.bool_, torch.SymBool), torch.bool),
    ((int, np.integer, torch.SymInt), torch.int64),
    ((float, np.floating, torch.SymFloat), torch.float32),
)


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


def flat_tensors(returned: Any) -> tuple[torch.Tensor, ...]:
    return tuple(map(_as_tensor, output_leaves(returned)))


def flat_outputs(returned: Any, extras: Mapping[str, torch.Tensor]) -> list[Output]:
    outputs = [
        Output(f"out{leaf.path}", to_numpy(_as_tensor(leaf)), not torch.is_tensor(leaf.value))
        for leaf in output_leaves(returned)
    ]
    outputs += [Output(f"as_output({n!r})", to_numpy(x), name=n) for n, x in extras.items()]
    if not outputs:
        raise UsageError("the model returns no tensor, so there is nothing to compare")
    return outputs


def output_leaves(returned: Any) -> list[TreeLeaf]:
    return [leaf for leaf in leaves(returned) if leaf.value is not None]


def _as_tensor(leaf: TreeLeaf) -> torch.Tensor:
    if isinstance(leaf.value, torch.Tensor):
        return leaf.value
    for kinds, dtype in _NUMBER_TYPES:
        if isinstance(leaf.value, kinds):
            symbolic = isinstance(leaf.value, (torch.SymBool, torch.SymInt, torch.SymFloat))
            make: Any = torch.scalar_tensor if symbolic else torch.tensor
            tensor: torch.Tensor = make(leaf.value, dtype=dtype)
            return tensor
    raise UsageError(
        f"out{leaf.path} is a {type(leaf.value).__name__}, which cannot be flattened to tensors; "
        "leave it out of what the model returns, or register its type as a pytree"
    )
