"""Stopping an eager run at each submodule, to see its results and to put others in their place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from onnxconform.pytorch.arrays import from_numpy, to_numpy
from onnxconform.pytorch.tracing import hookable_submodules
from onnxconform.pytorch.tree import tensors_in
from onnxconform.verifier.references import INPUTS, Layer, LayerVisitor
from onnxconform.verifier.trace import Submodule


def tap_layers(model: torch.nn.Module, visit: LayerVisitor) -> None:
    """The model is a copy that may keep the hooks."""
    callers = [INPUTS]

    def show(layer: Layer, values: Any) -> None:
        for tensor in tensors_in(values):
            if not tensor.is_floating_point() or isinstance(tensor, torch.nn.Parameter):
                continue
            other = visit(layer, np.copy(to_numpy(tensor)))
            if other is not None and 0 not in tensor.stride():  # An expanded one cannot be written.
                tensor.copy_(from_numpy(other, tensor))

    def on_call(layer: Layer, _module: Any, args: Any, kwargs: Any) -> None:
        show(callers[-1], (args, kwargs))  # What it is given is its caller's work.
        callers.append(layer)

    def on_return(_module: Any, _args: Any, returned: Any) -> None:
        show(callers.pop(), returned)

    for submodule, module in hookable_submodules(model):
        has_weights = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        layer = Layer(_name(submodule, module), has_weights)
        module.register_forward_pre_hook(functools.partial(on_call, layer), with_kwargs=True)
        module.register_forward_hook(on_return, always_call=True)


def _name(submodule: Submodule, module: torch.nn.Module) -> str:
    if not submodule.path:
        return "the model's own forward"
    has_children = next(module.children(), None) is not None
    return f"{submodule}{', in its own forward' * has_children}"
