"""What a model returns, as the flat list that an ONNX graph would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.pytorch.arrays import to_numpy
from onnxconform.pytorch.tree import Leaf, leaves

_NUMBER_TYPES = (
    ((bool, np.bool_, torch.SymBool), torch.bool),
    ((int, np.integer, torch.SymInt), torch.int64),
    ((float, np.floating, torch.SymFloat), torch.float32),
)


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


def output_leaves(returned: Any) -> list[Leaf]:
    return [leaf for leaf in leaves(returned) if leaf.value is not None]


def _as_tensor(leaf: Leaf) -> torch.Tensor:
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
