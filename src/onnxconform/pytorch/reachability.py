"""What a model leads to: its attributes, and the variables that its functions use."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from onnxconform.core.introspection import globals_read

STATE = (torch.Tensor, torch.nn.Module, np.ndarray)
COLLECTIONS = (list, tuple, set, frozenset, deque)
ATOMS = (type(None), bool, int, float, complex, str, bytes, type, types.ModuleType, torch.dtype)


def owned_state(function: object) -> Iterator[tuple[str, torch.nn.Module | torch.nn.Parameter]]:
    """The outermost modules and parameters that a function uses, by the variable that has them."""
    variables = stateful_slots(function) if isinstance(function, types.FunctionType) else {}
    found = {
        id(value): (name, value)
        for name, held in (variables or {"module": function}).items()
        for value in reachable(held)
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
    found = list(reachable(root))
    scripted = (value for value in found if isinstance(value, torch.jit.ScriptModule))
    found += [tensor for module in scripted for tensor in module.state_dict().values()]
    tensors = (value for value in found if isinstance(value, torch.Tensor))
    return sum(x.numel() * x.itemsize for x in tensors if not torch.nn.parameter.is_lazy(x))


def reachable(root: object) -> Iterator[Any]:
    """`root` and all that it holds; of functions and plain objects, only what leads to state."""
    return walk(root, lambda value: stateful_slots(value).values())


def stateful_slots(holder: object) -> dict[str, Any]:
    """The variables of a function, or attributes of an object, that lead to tensors or modules."""
    return {name: value for name, value in slots_of(holder).items() if holds_state(value)}


def holds_state(root: object) -> bool:
    """Whether it is, or leads to, a tensor, a module or an array."""

    def peek(value: object) -> Iterator[Any]:
        # Following objects held by objects, or others' functions, would tour the interpreter.
        if value is root or _same_module(value, root):
            yield from slots_of(value).values()
        elif not isinstance(value, types.FunctionType):
            yield from (held for held in slots_of(value).values() if isinstance(held, STATE))

    return any(isinstance(value, STATE) for value in walk(root, peek))


def is_plain_array(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
        return is_dense and not torch.nn.parameter.is_lazy(value) and not value.is_inference()
    return isinstance(value, np.ndarray)


def _same_module(value: object, other: object) -> bool:
    return isinstance(value, types.FunctionType) and value.__globals__ is getattr(
        other, "__globals__", None
    )


def walk(root: object, look_into: Callable[[object], Any]) -> Iterator[Any]:
    seen: dict[int, object] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, ATOMS) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, COLLECTIONS):
            pending += value
        elif isinstance(value, types.MethodType):
            pending.append(value.__self__)
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, torch.nn.Module):
            if not isinstance(value, torch.jit.ScriptModule):
                pending += vars(value).values()
        elif isinstance(value, torch.nn.Parameter):
            pending += vars(value).values()
        elif not isinstance(value, STATE):
            pending += look_into(value)


def slots_of(holder: object) -> dict[str, Any]:
    if not isinstance(holder, types.FunctionType):
        return dict(getattr(holder, "__dict__", {}))
    slots = {
        n: holder.__globals__[n] for n in globals_read(holder.__code__) if n in holder.__globals__
    }
    for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            slots[name] = cell.cell_contents
    return slots | {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
