"""What each submodule returns in an eager run."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from onnxconform.core.tolerance import Array
from onnxconform.pytorch.arrays import to_numpy
from onnxconform.pytorch.subject import Subject, Tensors
from onnxconform.pytorch.tree import tensors_in


class SubmoduleCall(NamedTuple):
    path: str
    kind: str
    outputs: list[Array]


def submodule_calls(subject: Subject, tensors: Tensors) -> list[SubmoduleCall]:
    """In the order in which they return, so a submodule comes before the one that holds it."""
    model, call = subject.copy(tensors)
    calls: list[SubmoduleCall] = []

    def record(path: str, module: torch.nn.Module, _args: Any, returned: Any) -> None:
        # Copied, since a later in-place operator may write to them.
        outputs = [to_numpy(tensor).copy() for tensor in tensors_in(returned)]
        calls.append(SubmoduleCall(path, type(module).__name__, outputs))

    for path, module in model.named_modules():
        if path:
            module.register_forward_hook(functools.partial(record, path))
    subject.run_copy(model, call)
    return calls
