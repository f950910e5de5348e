"""Tracing an eager run: the result of each operator, and the line and submodule that call it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from onnxconform.core.limits import growing_at_most
from onnxconform.core.operators import torch_operator
from onnxconform.core.spilling import LARGEST_IN_MEMORY, Kept
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.calls.outputs import from_numpy, to_numpy
from onnxconform.pytorch.calls.tree import tensors_in
from onnxconform.pytorch.modes import gpu_guard
from onnxconform.pytorch.modes.paths import SIZE_READS
from onnxconform.pytorch.modes.submodules import SubmoduleStack
from onnxconform.pytorch.modes.watcher import Watcher, calling_sites, operands, storage_of
from onnxconform.pytorch.reachability import reachable
from onnxconform.verifier.trace import OperatorCall, Trace, TracedValue

# An operator that is run again may read a size from a tensor that was never meant as one.
_ROOM = 1 << 31
_OTHER_NAMES = {
    "__getitem__": "indexing",
    "__setitem__": "assignment",
    "__invert__": "aten.bitwise_not",
    **dict.fromkeys(["__floordiv__", "__rfloordiv__", "__ifloordiv__"], "aten.floor_divide"),
    **dict.fromkeys(["__truediv__", "__rtruediv__", "__rdiv__", "__idiv__"], "aten.div"),
    **dict.fromkeys(["__mod__", "__rmod__", "__imod__"], "aten.remainder"),
    **dict.fromkeys(["__rpow__", "__ipow__"], "aten.pow"),
}


def operator_name(name: str, function: Any) -> str:
    """As `aten.add`. A function that is written in Python may have only its own name."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return torch_operator(*str(function).split(".")[:2])
    in_aten = (each for each in (name.strip("_"), name) if each and hasattr(torch.ops.aten, each))
    own = next(in_aten, None)
    return _OTHER_NAMES.get(name) or (torch_operator("aten", own) if own else name)


class OperatorTracer(Watcher):
    """Enter it around a call of the model, which is a copy that may keep the hooks."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.trace = Trace()
        self._submodules = SubmoduleStack(model, self.values_in)
        self._weights = {id(x): x for x in reachable(model) if isinstance(x, torch.Tensor)}
        self._known = WeakIdKeyDictionary()
        """For each tensor, its value, and the last write to its storage before that was taken."""
        self._last_writes: dict[int, TracedValue] = {}
        """By storage."""
        self._is_in_a_hook = False
        for tensor in inputs:
            self._record(tensor, TracedValue(_copy_of(tensor)))

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_a_hook:
            return func(*args, **kwargs)
        read = operands([*args, *kwargs.values()])
        parents = tuple(dict.fromkeys(map(self._value_of, read)))
        given, versions = _mapped([args, kwargs], self._operand), list(map(_version, read))
        result = func(*args, **kwargs)
        written = [x for x, before in zip(read, versions, strict=True) if _version(x) != before]
        # The dispatcher counts a write only after a mode has seen it.
        written += read[:1] if name.endswith("_") and not name.endswith("__") else []
        named = functools.partial(_by_name, func, given)
        call = OperatorCall(
            operator_name(name, func), calling_sites(), self._submodules.current, named
        )
        is_data = name not in SIZE_READS and any(parent.is_data for parent in parents)
        for position, tensor in enumerate(_results(name, args, result)):
            is_idle = any(tensor is x for x in read) and not any(tensor is x for x in written)
            kept = self._value_of(tensor).kept if is_idle else _copy_of(tensor)
            replay = functools.partial(_replayed, name, func, given, position)
            value = TracedValue(kept, parents, call=call, is_data=is_data, replay=replay)
            self._last_writes |= {_storage(x): value for x in written if x is tensor}
            self._record(tensor, value)
        return result

    def values_in(self, structure: Any) -> list[TracedValue]:
        self._is_in_a_hook = True
        values = list(map(self._value_of, tensors_in(structure)))
        self._is_in_a_hook = False
        return values

    def _operand(self, tensor: torch.Tensor) -> _Operand:
        value = self._value_of(tensor)
        # Only a tensor that no array can stand for is kept alive.
        is_plain = value.kept is not None and not tensor.is_quantized
        return _Operand(value, tensor.new_empty(0) if is_plain else tensor, is_plain)

    def _value_of(self, tensor: torch.Tensor) -> TracedValue:
        seen, known = self._known.get(tensor, (None, None))
        if known is None:
            return self._record(tensor, self._first_seen(tensor))
        if (write := self._last_writes.get(_storage(tensor))) and write is not seen:
            # It shares memory with a tensor that was written to, as a view or `.data` does.
            is_data = known.is_data or write.is_data
            changed = TracedValue(_copy_of(tensor), (known, write), None, write.call, is_data)
            return self._record(tensor, changed)
        assert isinstance(known, TracedValue)
        return known

    def _first_seen(self, tensor: torch.Tensor) -> TracedValue:
        if id(tensor) in self._weights:
            is_large = tensor.numel() * tensor.itemsize > LARGEST_IN_MEMORY
            return TracedValue(None if is_large else _copy_of(tensor), is_data=False)
        # It comes from NumPy, a script or compiled code, which was presumably given the last value.
        last = next((value for value in reversed(self.trace.values) if value.is_data), None)
        unseen = OperatorCall("", (), self._submodules.current)
        return TracedValue(_copy_of(tensor), (last,) if last else (), call=unseen)

    def _record(self, tensor: torch.Tensor, value: TracedValue) -> TracedValue:
        self._known[tensor] = self._last_writes.get(_storage(tensor)), value
        self.trace.values.append(value)
        return value


@dataclass(frozen=True)
class _Operand:
    value: TracedValue
    like: torch.Tensor
    is_plain: bool
    """If not, `like` is the tensor itself."""

    def tensor(self, changes: Mapping[TracedValue, Array]) -> torch.Tensor:
        array = changes.get(self.value, self.value.array)
        if array is None or not self.is_plain:
            return self.like.clone()
        return from_numpy(np.array(array), self.like)


def _replayed(
    name: str,
    func: Callable[..., Any],
    given: Any,
    position: int,
    changes: Mapping[TracedValue, Array],
) -> Array | None:
    args, kwargs = _mapped(given, lambda operand: operand.tensor(changes), _Operand)
    # The other operands are only a guess, which the operator is free to refuse.
    guard = gpu_guard.GpuGuard() if gpu_guard.uses_a_gpu() else contextlib.nullcontext()
    with contextlib.suppress(Exception), torch.no_grad(), guard, growing_at_most(_ROOM):
        return _array_of(_results(name, args, func(*args, **kwargs))[position])
    return None


def _by_name(func: Callable[..., Any], given: Any) -> dict[str, Any]:
    """One whose name is not known has its position."""
    args, kwargs = _mapped(given, lambda operand: operand.value, _Operand)
    return dict(zip(_parameters(func), args, strict=False), **kwargs)


def _parameters(func: Callable[..., Any]) -> Iterator[str]:
    # A compiled function has no signature, but torch keeps a stand-in with one for most.
    is_python = inspect.isfunction(inspect.unwrap(func))
    stand_in = func if is_python else torch.overrides.get_testing_overrides().get(func)
    parameters = inspect.signature(stand_in).parameters.values() if stand_in else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    yield from ("input" if name == "self" else name for name in names)
    yield from map(str, itertools.count(len(names)))


def _results(name: str, args: Sequence[Any], result: Any) -> list[torch.Tensor]:
    return operands([args[0] if name == "__setitem__" else result])


def _mapped(value: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) is slice:
        return slice(*_mapped((value.start, value.stop, value.step), change, kind))
    if type(value) is dict:
        return {key: _mapped(item, change, kind) for key, item in value.items()}
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)(
            _mapped(item, change, kind) for item in value
        )
    return value


def _version(tensor: torch.Tensor) -> int:
    """It counts the writes to the tensor and to its views."""
    return 0 if tensor.is_inference() else tensor._version


def _storage(tensor: torch.Tensor) -> int:
    return storage_of(tensor) if tensor.layout == torch.strided else id(tensor)


def _copy_of(tensor: torch.Tensor) -> Kept | None:
    """A copy, since a later operator may write to the tensor."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return Kept(_array_of(tensor).copy()) if is_dense else None


def _array_of(tensor: torch.Tensor) -> Array:
    return to_numpy(tensor.dequantize() if tensor.is_quantized else tensor)
