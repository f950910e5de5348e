"""The submodules of an eager run: which is running, and the values that pass between them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from onnxconform.core.places import Submodule
from onnxconform.pytorch.calls.outputs import from_numpy, to_numpy
from onnxconform.pytorch.calls.tree import tensors_in
from onnxconform.verifier.references import INPUTS, Layer, LayerVisitor


class SubmoduleStack(contextlib.ExitStack):
    """In this context, it knows which of the model's submodules is running."""

    def __init__(self, model: Any, on_passing: Callable[[Any], object] = lambda _: None) -> None:
        """`on_passing` is shown what each is given, and what it returns, before the stack moves."""
        super().__init__()
        self._stack = [Submodule()]
        self._on_passing = on_passing
        for submodule, module in hookable_submodules(model):
            on_call = functools.partial(self._on_call, submodule)
            self.enter_context(module.register_forward_pre_hook(on_call, with_kwargs=True))
            self.enter_context(module.register_forward_hook(self._on_return, always_call=True))

    @property
    def current(self) -> Submodule:
        return self._stack[-1]

    def _on_call(self, submodule: Submodule, _module: Any, args: Any, kwargs: Any) -> None:
        self._on_passing((args, kwargs))
        self._stack.append(submodule)

    def _on_return(self, _module: Any, _args: Any, returned: Any) -> None:
        self._on_passing(returned)
        self._stack.pop()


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
    return f"{submodule}, in its own forward" if has_children else str(submodule)


def hookable_submodules(model: torch.nn.Module) -> Iterator[tuple[Submodule, torch.nn.Module]]:
    """By their paths in the caller's own model. Scripted ones take no hooks."""
    for path, module in getattr(model, "named_modules", tuple)():
        if not isinstance(module, torch.jit.ScriptModule):
            yield Submodule(path, type(module).__name__), module
