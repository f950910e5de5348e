"""State that a copy of a model has to share with the original.

A class's methods are not copied with an instance. If `forward` reads a module-level dict that a
hook fills, a copy of the dict for the hook's copy would part the two, and `forward` would read
stale values. So whatever uncopied code can change stays shared, and is put back after each use.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from onnxconform.core.introspection import globals_read, is_users_module, operands
from onnxconform.pytorch.reachability import (
    holds_state,
    is_plain_array,
    reachable,
    slots_of,
    stateful_slots,
    walk,
)

_CONTAINERS = (dict, list, set, deque)
_STATELESS_PACKAGES = frozenset({"torch", "numpy", *sys.stdlib_module_names})
_UNSET = object()


class SharedState:
    def __init__(self, model: object) -> None:
        self.holders: dict[int, Any] = {}
        """Containers and plain objects, by id."""
        self.global_names: dict[int, tuple[str, str]] = {}
        """For those of them that a module has as a variable: its name, and the variable's."""
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Buffers and plain tensors that only uncopied code leads to, each with its values."""
        self._assigned: dict[tuple[int, str], _SharedVariable] = {}
        found = list(reachable(model))
        functions = [value for value in found if isinstance(value, types.FunctionType)]
        functions = list(filter(_may_keep_activations, functions))
        bases = {base for cls in set(map(type, found)) for base in cls.__mro__}
        classes = list(filter(_may_keep_activations, bases))
        methods = [method for cls in classes for method in _methods(cls)]
        for function in (*functions, *methods):
            self._assigned |= _assigned_variables(function)
        self._own = set(map(id, found))
        for cls in classes:
            self._share(value for name, value in vars(cls).items() if not name.startswith("__"))
        uncopied = [function for function in functions if not self.slots_to_copy(function)]
        for function in _with_helpers([*methods, *uncopied]):
            self._share_variables_of(function)
        self._contents = [(holder, contents_of(holder)) for holder in self.holders.values()]
        self._values = [(variable, variable.get()) for variable in self._assigned.values()]

    @property
    def has_assigned_variables(self) -> bool:
        return bool(self._assigned)

    def assigned_cells(self, function: types.FunctionType) -> list[bool]:
        """For each cell of its closure, whether any function assigns to it."""
        return [_key(function, name) in self._assigned for name in function.__code__.co_freevars]

    def needs_its_module(self, function: types.FunctionType) -> bool:
        """Whether it uses a global variable that any function assigns to."""
        code = function.__code__
        names = (*globals_read(code), *operands(code, "STORE_GLOBAL"))
        return any((id(function.__globals__), name) in self._assigned for name in names)

    def slots_to_copy(self, holder: object) -> dict[str, Any]:
        """Those of its variables or attributes that a copy of it needs its own of."""
        slots = stateful_slots(holder)
        if not isinstance(holder, types.FunctionType):
            return slots
        cells = holder.__code__.co_freevars
        shared = set(itertools.compress(cells, self.assigned_cells(holder)))
        # Globals cannot be shared one by one: a function has either its module's or its own.
        if self.needs_its_module(holder):
            shared |= {name for name in slots if name not in cells and name in holder.__globals__}
        return {n: x for n, x in slots.items() if n not in shared and id(x) not in self.holders}

    def stamps(self) -> list[object]:
        return [
            *(list(map(id, contents_of(holder))) for holder, _ in self._contents),
            *(id(variable.get()) for variable, _ in self._values),
            *(tensor._version for tensor, _ in self._tensors.values() if not tensor.is_inference()),
        ]

    def restore(self) -> bool:
        """Undo what a run did with tensors, and say whether there was anything to undo.

        Other changes, as to a count of calls, may be meant.
        """
        undone = False
        for holder, before in self._contents:
            now = contents_of(holder)
            if list(map(id, now)) != list(map(id, before)) and holds_state([before, now]):
                refill(holder, before)
                undone = True
        for variable, value in self._values:
            if variable.get() is not value and holds_state([value, variable.get()]):
                variable.set(value)
                undone = True
        for tensor, values in self._tensors.values():
            if not _are_the_same(tensor, values):
                tensor.data = values.clone()
                undone = True
        return undone

    def _share_variables_of(self, function: types.FunctionType) -> None:
        slots = slots_of(function)
        self._share(slots.values())
        module = sys.modules.get(function.__module__)
        if module and module.__name__ != "__main__":
            for name, value in slots.items():
                if id(value) in self.holders and vars(module).get(name) is value:
                    self.global_names[id(value)] = module.__name__, name

    def _share(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) not in self.holders:
                self.holders |= _holders_within(value)
                self._remember_tensors_in(value)

    def _remember_tensors_in(self, root: object) -> None:
        """Such as the statistics of a module-level batch norm."""
        for value in walk(root, lambda each: contents_of(each) if _is_mutable(each) else ()):
            is_new = id(value) not in self._own and id(value) not in self._tensors
            if is_new and type(value) is torch.Tensor and is_plain_array(value):
                self._tensors[id(value)] = value, value.detach().clone()


class _SharedVariable:
    """A global or nonlocal variable."""

    def __init__(self, function: types.FunctionType, name: str) -> None:
        self._name = name
        self._cell = _cell_of(function, name)
        self._namespace = function.__globals__

    def get(self) -> Any:
        if self._cell is None:
            return self._namespace.get(self._name, _UNSET)
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            return self._cell.cell_contents
        return _UNSET

    def set(self, value: Any) -> None:
        value = None if value is _UNSET else value
        if self._cell is None:
            self._namespace[self._name] = value
        else:
            self._cell.cell_contents = value


def contents_of(holder: Any) -> list[Any]:
    """Flat: for a dict or an object, each key and then its value."""
    if isinstance(holder, list | set | deque):
        return list(holder)
    items = holder if isinstance(holder, dict) else vars(holder)
    # Not its own `items`, which for a lazy registry imports all that it lists.
    return [part for item in dict.items(items) for part in item]


def refill(holder: Any, contents: list[Any]) -> None:
    """The inverse of `contents_of`."""
    items = holder if isinstance(holder, _CONTAINERS) else vars(holder)
    items.clear()
    if isinstance(items, dict):
        items.update(zip(contents[::2], contents[1::2], strict=True))
    elif isinstance(items, set):
        items.update(contents)
    else:
        items.extend(contents)


def _are_the_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or bool(((first == second) | (second != second)).all())


def _holders_within(root: object) -> dict[int, Any]:
    """None if it leads to layers: they are part of the model, and each copy needs its own."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, torch.nn.Module | torch.nn.Parameter):
            return {}
        if type(value) is tuple:
            pending += value
        elif id(value) not in found and _is_mutable(value):
            found[id(value)] = value
            # Not a dict's keys: hooks often file activations under their module.
            pending += contents_of(value)[1::2] if isinstance(value, dict) else contents_of(value)
    return found


def _is_mutable(value: object) -> bool:
    if isinstance(value, (*_CONTAINERS, types.SimpleNamespace)):
        return True
    is_plain = not isinstance(value, torch.nn.Module | torch.Tensor | type)
    return is_plain and hasattr(value, "__dict__") and is_users_module(type(value).__module__)


def _may_keep_activations(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] not in _STATELESS_PACKAGES


def _methods(cls: type) -> Iterator[types.FunctionType]:
    for member in vars(cls).values():
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if isinstance(function, types.FunctionType):
            yield function


def _with_helpers(functions: list[types.FunctionType]) -> Iterable[types.FunctionType]:
    """With the functions that they name, if those are the user's or from their own module."""
    found = dict.fromkeys(functions)
    while functions:
        caller = functions.pop()
        for value in slots_of(caller).values():
            if not isinstance(value, types.FunctionType) or value in found:
                continue
            if value.__globals__ is caller.__globals__ or is_users_module(value.__module__):
                found[value] = None
                functions.append(value)
    return found


def _assigned_variables(function: types.FunctionType) -> dict[tuple[int, str], _SharedVariable]:
    code = function.__code__
    nonlocals = (name for name in operands(code, "STORE_DEREF") if name in code.co_freevars)
    names = (*operands(code, "STORE_GLOBAL"), *nonlocals)
    return {_key(function, name): _SharedVariable(function, name) for name in names}


def _key(function: types.FunctionType, name: str) -> tuple[int, str]:
    """The same for all functions that mean one variable by this name."""
    cell = _cell_of(function, name)
    return id(function.__globals__ if cell is None else cell), name


def _cell_of(function: types.FunctionType, name: str) -> types.CellType | None:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return dict(cells).get(name)
