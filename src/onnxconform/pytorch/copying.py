"""Copies of a model that share no tensor with it.

`copy.deepcopy` is not enough: it refuses tensors that have a gradient history, as those of
`weight_norm` do, and it shares functions, so a lambda in the copy would still use the original.
"""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.parameter import UninitializedBuffer

from onnxconform.core.bytecode import globals_read
from onnxconform.pytorch.reachability import (
    COLLECTIONS,
    STATE,
    reachable,
    stateful_slots,
)
from onnxconform.pytorch.shared_state import SharedState

T = TypeVar("T")
Conversion = Callable[[torch.Tensor], torch.Tensor]

_TRANSPARENT = (dict, *COLLECTIONS, types.MethodType, functools.partial, *STATE)


def private_copy(
    original: T, convert: Conversion | None = None, shared: SharedState | None = None
) -> T:
    """A deep copy but for what is `shared`, with `convert` applied to each of its tensors."""
    memo: dict[int, Any] = dict(shared.holders) if shared else {}
    holders = []
    opaque = []
    for value in reachable(original):
        if id(value) in memo:
            continue
        if isinstance(value, UninitializedBuffer):
            memo[id(value)] = _lazy_like(value)
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
            holders.append((memo[id(value)], vars(value)))
        elif isinstance(value, torch.nn.Parameter) and vars(value):  # deepcopy drops those.
            holders.append((copy.deepcopy(value, memo), vars(value)))
        elif type(value) is object:  # A sentinel, which is nothing but its identity.
            memo[id(value)] = value
        elif type(value) in (OrderedDict, set) and not value:
            memo[id(value)] = type(value)()  # A module has a dozen, and deepcopy is slow on them.
        elif isinstance(value, _TRANSPARENT):
            continue
        elif slots := shared.slots_to_copy(value) if shared else stateful_slots(value):
            # Made empty and filled later, since what it holds may lead back to it.
            memo[id(value)] = _shell(value, slots)
            holders.append((memo[id(value)], slots))
        else:
            opaque.append(value)
    for value in opaque:
        _copy_or_share(value, memo)
    copied = copy.deepcopy(original, memo)
    for holder, slots in holders:
        _fill(holder, copy.deepcopy(slots, memo))
    if convert is not None:
        for tensor in {id(v): v for v in memo.values() if isinstance(v, torch.Tensor)}.values():
            tensor.data = convert(tensor).detach()
    return copied


def _lazy_like(buffer: Any) -> Any:
    """A lazy buffer has no values yet, and so refuses to be copied."""
    return type(buffer)(device=buffer.device, dtype=buffer.dtype)


def _copy_or_share(value: object, memo: dict[int, Any]) -> None:
    finished = len(memo)
    try:
        copy.deepcopy(value, memo)
    except Exception:  # A lock, a file, a scripted function: it holds no tensor, so share it.
        for key in list(memo)[finished:]:  # What was begun on the way is only half made.
            if key != id(memo):  # Under that key, deepcopy keeps the originals alive.
                del memo[key]
        memo[id(value)] = value


def _shell(holder: Any, slots: dict[str, Any]) -> Any:
    if not isinstance(holder, types.FunctionType):
        return copy.copy(holder)
    code = holder.__code__
    cells = zip(code.co_freevars, holder.__closure__ or (), strict=True)
    closure = tuple(types.CellType() if name in slots else cell for name, cell in cells)
    namespace = holder.__globals__
    if any(name in slots for name in globals_read(code)):
        namespace = dict(namespace)
    shell = types.FunctionType(code, namespace, holder.__name__, holder.__defaults__, closure)
    shell.__kwdefaults__ = holder.__kwdefaults__
    shell.__dict__.update(holder.__dict__)
    return shell


def _fill(shell: Any, slots: dict[str, Any]) -> None:
    if not isinstance(shell, types.FunctionType):
        vars(shell).update(slots)
        return
    cells = dict(zip(shell.__code__.co_freevars, shell.__closure__ or (), strict=True))
    for name, value in slots.items():
        if name in cells:
            cells[name].cell_contents = value
        elif name in ("__defaults__", "__kwdefaults__"):
            setattr(shell, name, value)
        else:
            shell.__globals__[name] = value
