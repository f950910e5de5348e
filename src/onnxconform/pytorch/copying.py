"""Copies of a model that share no tensor with it.

`copy.deepcopy` is not enough: it refuses tensors that have a gradient history, as those of
`weight_norm` do, and it shares functions, so a lambda in the copy would still use the original.
"""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
Conversion = Callable[[torch.Tensor], torch.Tensor]

_STATE = (torch.Tensor, torch.nn.Module, np.ndarray)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, types.ModuleType, torch.dtype)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_TRANSPARENT = (dict, *_COLLECTIONS, types.MethodType, functools.partial, *_STATE)


def private_copy(original: T, convert: Conversion | None = None) -> T:
    """A deep copy, with `convert` applied to each of its tensors."""
    memo: dict[int, Any] = {}
    holders = []
    opaque = []
    for value in _reachable(original):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        elif type(value) in (OrderedDict, set) and not value:
            memo[id(value)] = type(value)()  # A module has a dozen, and deepcopy is slow on them.
        elif isinstance(value, _TRANSPARENT):
            continue
        elif slots := _stateful_slots(value):
            # Made empty and filled later, since what it holds may lead back to it.
            memo[id(value)] = _shell(value, slots)
            holders.append((memo[id(value)], slots))
        else:
            opaque.append(value)
    for value in opaque:
        try:
            copy.deepcopy(value, memo)
        except Exception:  # A lock, a file, a scripted function: it holds no tensor, so share it.
            memo[id(value)] = value
    copied = copy.deepcopy(original, memo)
    for holder, slots in holders:
        _fill(holder, copy.deepcopy(slots, memo))
    if convert is not None:
        for tensor in {id(v): v for v in memo.values() if isinstance(v, torch.Tensor)}.values():
            tensor.data = convert(tensor.data)
    return copied


def owned_state(function: object) -> Iterator[tuple[str, torch.nn.Module | torch.nn.Parameter]]:
    """The outermost modules and parameters that a function uses, by the variable that has them."""
    variables = _stateful_slots(function) if isinstance(function, types.FunctionType) else {}
    found = {
        id(value): (name, value)
        for name, held in (variables or {"module": function}).items()
        for value in _reachable(held)
        if isinstance(value, torch.nn.Module | torch.nn.Parameter)
    }
    inner = {
        id(part)
        for _, value in found.values()
        if isinstance(value, torch.nn.Module)
        for part in (*value.children(), *value.parameters())
    }
    return (entry for key, entry in found.items() if key not in inner)


def tensor_bytes(root: object) -> int:
    """The size of all the tensors that `root` leads to."""
    found = list(_reachable(root))
    scripted = (value for value in found if isinstance(value, torch.jit.ScriptModule))
    found += [tensor for module in scripted for tensor in module.state_dict().values()]
    return sum(value.numel() * value.itemsize for value in found if isinstance(value, torch.Tensor))


def _reachable(root: object) -> Iterator[Any]:
    """`root` and all that it holds; of functions and plain objects, only what leads to state."""
    return _walk(root, lambda value: _stateful_slots(value).values())


def _stateful_slots(holder: object) -> dict[str, Any]:
    """The variables of a function, or attributes of an object, that lead to tensors or modules."""
    return {name: value for name, value in _slots(holder).items() if holds_state(value)}


def holds_state(root: object) -> bool:
    """Whether it is, or leads to, a tensor, a module or an array."""

    def peek(value: object) -> Iterator[Any]:
        # Following objects held by objects, or others' functions, would tour the interpreter.
        if value is root or _same_module(value, root):
            yield from _slots(value).values()
        elif not isinstance(value, types.FunctionType):
            yield from (held for held in _slots(value).values() if isinstance(held, _STATE))

    return any(isinstance(value, _STATE) for value in _walk(root, peek))


def _same_module(value: object, other: object) -> bool:
    return isinstance(value, types.FunctionType) and value.__globals__ is getattr(
        other, "__globals__", None
    )


def _walk(root: object, look_into: Callable[[object], Any]) -> Iterator[Any]:
    seen: dict[int, object] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, _ATOMS) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, _COLLECTIONS):
            pending += value
        elif isinstance(value, types.MethodType):
            pending.append(value.__self__)
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, torch.nn.Module):
            if not isinstance(value, torch.jit.ScriptModule):
                pending += vars(value).values()
        elif not isinstance(value, _STATE):
            pending += look_into(value)


def _slots(holder: object) -> dict[str, Any]:
    if not isinstance(holder, types.FunctionType):
        return dict(getattr(holder, "__dict__", {}))
    slots = {n: holder.__globals__[n] for n in _names(holder.__code__) if n in holder.__globals__}
    for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            slots[name] = cell.cell_contents
    return slots | {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that this code, or code nested in it, reads."""
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    nested = [name for c in code.co_consts if isinstance(c, types.CodeType) for name in _names(c)]
    return (*own, *nested)


def _shell(holder: Any, slots: dict[str, Any]) -> Any:
    if not isinstance(holder, types.FunctionType):
        return copy.copy(holder)
    code = holder.__code__
    cells = zip(code.co_freevars, holder.__closure__ or (), strict=True)
    closure = tuple(types.CellType() if name in slots else cell for name, cell in cells)
    namespace = holder.__globals__
    if any(name in slots for name in _names(code)):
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
