"""Sending a check to another process, lambdas and local classes included."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Collection
from typing import Any

import cloudpickle

from onnxconform.isolation import caches
from onnxconform.isolation.streams import Ask, RemoteStream, Stream
from onnxconform.isolation.variables import Absent, GlobalVariable


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It notes the code that it holds or refers to, and the file of each of its modules."""

    def __init__(self, changed: Collection[GlobalVariable] | None = None) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._changed = changed
        self.code: list[object] = []
        self.module_files: dict[str, str] = {}
        self.streams: list[Stream] = []
        """Those that it has left behind, for the other process to ask for."""

    def for_variables(self, changed: Collection[GlobalVariable]) -> Pickler:
        """A new one, for a value that is to go into one of these in the other process."""
        return Pickler(changed)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Stream):
            self.streams.append(value)
            return RemoteStream, (_channel, len(self.streams) - 1, value.option, value.count)
        if isinstance(value, types.CodeType):
            return _with_its_file(value, *self.dispatch_table[types.CodeType](value))
        if type(value) is object and (home := self._home_of_sentinel(value)):
            return getattr, home
        if isinstance(value, types.FunctionType | type):
            self.note_module(value.__module__)
            self.code.append(value)
        elif isinstance(value, types.ModuleType):
            self.note_module(value.__name__)
            self.code.append(value)
        else:  # Its pickle may name neither its class nor that class's methods.
            self.code.append(type(value))
        if type(value) is caches.CACHED and self._is_changed(value):
            return _cached, (value.__wrapped__, value.cache_parameters(), self._entries_of(value))
        is_function = isinstance(value, types.FunctionType)
        if is_function and caches.is_single_dispatch(value) and self._is_changed(value):
            return caches.single_dispatch, (dict(value.registry),)
        if is_function and self._changed is not None:
            return self._for_its_own_module(value)
        return super().reducer_override(value)

    def note_module(self, name: str) -> None:
        file = getattr(sys.modules.get(name), "__file__", None)
        if isinstance(file, str) and name != "__main__":
            self.module_files[name] = file

    def _is_changed(self, function: Any) -> bool:
        home = GlobalVariable.home_of(function)
        return home in (self._changed or ()) or home.value is Absent

    def _entries_of(self, cached: Any) -> list[bytes]:
        pickles = []
        for entry in caches.entries_of(cached):
            with contextlib.suppress(Exception):  # Such as a session, which is made again there.
                pickles.append(self.for_variables(()).dumps(entry))
        return pickles

    def _for_its_own_module(self, function: types.FunctionType) -> Any:
        """cloudpickle would name one that is changed, and give any other a copy of its globals."""
        reduced = super().reducer_override(function)
        if reduced is NotImplemented and GlobalVariable.home_of(function) in (self._changed or ()):
            reduced = self._dynamic_function_reduce(function)
        module = sys.modules.get(name := function.__globals__.get("__name__", ""))
        is_at_home = module and name != "__main__" and vars(module) is function.__globals__
        if reduced is NotImplemented or not (module and is_at_home):
            return reduced
        make, (code, _, *arguments), (attributes, slots), *rest = reduced
        state = attributes, slots | {"__globals__": {}}
        return make, (code, NamespaceOf(module), *arguments), state, *rest

    def _home_of_sentinel(self, sentinel: object) -> tuple[types.ModuleType, str] | None:
        """It is nothing but its identity, which a copy would lose."""
        modules = (sys.modules[name] for name in self.module_files)
        homes = ((m, name) for m in modules for name, x in vars(m).items() if x is sentinel)
        return next(homes, None)


class NamespaceOf:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __reduce__(self) -> Any:
        return vars, (self._module,)


def _with_its_file(code: types.CodeType, make: Any, arguments: tuple[Any, ...]) -> Any:
    """cloudpickle puts a placeholder in its place, and a failure could then name no line."""
    return make, tuple(code.co_filename if each == "<dynamic-code>" else each for each in arguments)


def _cached(function: Any, parameters: dict[str, Any], pickles: list[bytes]) -> Any:
    entries: dict[Any, Any] = {}
    for pickled in pickles:
        with contextlib.suppress(Exception):  # Such as an operator that the call registers.
            entries.update([loads(pickled)])
    return caches.refilled(function, parameters, entries)


def loads(pickled: bytes, ask: Ask | None = None) -> Any:
    """`ask` is how its streams get their items."""
    return _Unpickler(pickled, ask).load()


def _channel() -> None:
    """Stands in a pickle for the `ask` of the process that loads it."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, ask: Ask | None) -> None:
        super().__init__(io.BytesIO(pickled))
        self._ask = ask

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._ask if found is _channel else found

    def persistent_load(self, pid: Any) -> Any:
        """A persistent id is a function that finds the object here, and then its arguments."""
        find, *arguments = pid
        return find(*arguments)
