"""What each submodule takes and returns in an eager run."""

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
    inputs: list[Array]
    outputs: list[Array]


def submodule_calls(subject: Subject, tensors: Tensors) -> list[SubmoduleCall]:
    """In the order in which they return, so a submodule comes before the one that holds it."""
    model, call = subject.copy(tensors)
    calls: list[SubmoduleCall] = []
    open_inputs: list[list[Array]] = []

    def on_call(_module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        open_inputs.append(_snapshot((args, kwargs)))

    def on_return(path: str, module: torch.nn.Module, _args: Any, returned: Any) -> None:
        calls.append(
            SubmoduleCall(path, type(module).__name__, open_inputs.pop(), _snapshot(returned))
        )

    for path, module in model.named_modules():
        if path:
            module.register_forward_pre_hook(on_call, with_kwargs=True)
            module.register_forward_hook(functools.partial(on_return, path))
    subject.run_copy(model, call)
    return calls


def _snapshot(values: Any) -> list[Array]:
    """Copies, since a later in-place operator may write to the tensors."""
    return [to_numpy(tensor).copy() for tensor in tensors_in(values)]
