"""The values that pass between submodules in an eager run: tracing them, and replacing them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import in_blocks
from onnxconform.pytorch.calls.outputs import from_numpy, to_numpy
from onnxconform.pytorch.calls.tree import tensors_in
from onnxconform.pytorch.decoding import DecodingStep
from onnxconform.pytorch.modes.watcher import Watcher
from onnxconform.verifier.references import INPUTS, Layer, LayerVisitor
from onnxconform.verifier.trace import Submodule, Trace, TracedValue

_Origins = dict[TracedValue, None]
"""An ordered set."""


class SubmoduleTracer(Watcher):
    """Enter it around a call of the model, which is a copy that may keep the hooks."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.trace = Trace()
        self.saw_a_submodule = False
        self._origins = WeakTensorKeyDictionary()
        self._calls: list[tuple[Submodule, _Origins]] = []
        self._recording = False
        for submodule, module in _hookable_submodules(model):
            on_call = functools.partial(self._on_call, submodule)
            module.register_forward_pre_hook(on_call, with_kwargs=True)
            module.register_forward_hook(self._on_return, always_call=True)

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if self._recording:
            return result
        written = [args[0]] if name == "__setitem__" else tensors_in(result)
        if written:
            read = tensors_in((args, kwargs))
            origins = self._origins_of(read)
            for tensor in written:
                self._origins[tensor] = origins
                if tensor._base is not None and any(tensor is given for given in read):
                    self._origins[tensor._base] = origins  # It was written through a view.
        return result

    def _on_call(self, submodule: Submodule, _module: Any, args: Any, kwargs: Any) -> None:
        caller = self._calls[-1][0] if self._calls else None
        self.saw_a_submodule |= caller is not None
        taken = self._record((args, kwargs), caller, passed_to=submodule)
        self._calls.append((submodule, dict.fromkeys(taken)))

    def _on_return(self, _module: Any, _args: Any, returned: Any) -> None:
        submodule, taken = self._calls.pop()
        self.trace.outputs = self._record(returned, submodule, by_default=taken)
        for value in filter(taken.__contains__, self.trace.outputs):
            value.returned_by.append(submodule)

    def _record(
        self,
        values: Any,
        submodule: Submodule | None,
        passed_to: Submodule | None = None,
        by_default: Iterable[TracedValue] = (),
    ) -> list[TracedValue]:
        """`by_default` are the parents of what came out of NumPy or compiled code unseen."""
        self._recording = True
        recorded = []
        for tensor in tensors_in(values):
            array = to_numpy(tensor.dequantize() if tensor.is_quantized else tensor)
            origins = self._origins_of([tensor])
            value = next((known for known in origins if _holds(known, array)), None)
            if value is None:
                # A copy, since a later in-place operator may write to the tensor.
                parents = tuple(origins or by_default)
                value = TracedValue(Kept(array.copy()), parents, None, submodule, passed_to)
                self.trace.values.append(value)
            self._origins[tensor] = {value: None}
            recorded.append(value)
        self._recording = False
        return recorded

    def _origins_of(self, tensors: Iterable[torch.Tensor]) -> _Origins:
        found: _Origins = {}
        for tensor in tensors:
            found |= self._origins.get(tensor, {})
        return found


def _holds(value: TracedValue, array: Any) -> bool:
    known = value.array
    if known is None or (known.dtype, known.shape) != (array.dtype, array.shape):
        return False
    return all(one.tobytes() == other.tobytes() for one, other in in_blocks(known, array))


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

    for submodule, module in _hookable_submodules(model):
        has_weights = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        layer = Layer(_name(submodule, module), has_weights)
        module.register_forward_pre_hook(functools.partial(on_call, layer), with_kwargs=True)
        module.register_forward_hook(on_return, always_call=True)


def _name(submodule: Submodule, module: torch.nn.Module) -> str:
    if not submodule.path:
        return "the model's own forward"
    has_children = next(module.children(), None) is not None
    return f"{submodule}, in its own forward" if has_children else str(submodule)


def _hookable_submodules(model: torch.nn.Module) -> Iterator[tuple[Submodule, torch.nn.Module]]:
    """By their paths in the caller's own model. Scripted ones take no hooks."""
    own = model.model if isinstance(model, DecodingStep) else model
    for path, module in own.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            yield Submodule(path, type(module).__name__), module
