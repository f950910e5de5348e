"""Sending a check to another process, lambdas and local classes included."""

from __future__ import annotations

import io
import pickle
import sys
import types
from typing import Any

import cloudpickle

from onnxconform.execution.streams import Ask, RemoteStream, Stream


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It notes the file of each module whose code it holds or refers to."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.module_files: dict[str, str] = {}
        self.streams: list[Stream] = []
        """Those that it has left behind, for the other process to ask for."""

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Stream):
            self.streams.append(value)
            return RemoteStream, (_channel, len(self.streams) - 1, value.option, value.count)
        if isinstance(value, types.FunctionType | type):
            self.note_module(value.__module__)
        elif isinstance(value, types.ModuleType):
            self.note_module(value.__name__)
        return super().reducer_override(value)

    def note_module(self, name: str) -> None:
        file = getattr(sys.modules.get(name), "__file__", None)
        if isinstance(file, str) and name != "__main__":
            self.module_files[name] = file


def loads(pickled: bytes, ask: Ask) -> Any:
    """`ask` is how its streams get their items."""
    return _Unpickler(pickled, ask).load()


def _channel() -> None:
    """Stands in a pickle for the `ask` of the process that loads it."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, ask: Ask) -> None:
        super().__init__(io.BytesIO(pickled))
        self._ask = ask

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._ask if found is _channel else found

    def persistent_load(self, pid: Any) -> Any:
        """A persistent id is a function that finds the object here, and then its arguments."""
        find, *arguments = pid
        return find(*arguments)
