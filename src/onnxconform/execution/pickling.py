"""Sending a check to another process, lambdas and local classes included."""

from __future__ import annotations

import io
import pickle
import sys
import types
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It notes the file of each module whose code it holds or refers to."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.module_files: dict[str, str] = {}

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type):
            self.note_module(value.__module__)
        elif isinstance(value, types.ModuleType):
            self.note_module(value.__name__)
        return super().reducer_override(value)

    def note_module(self, name: str) -> None:
        file = getattr(sys.modules.get(name), "__file__", None)
        if isinstance(file, str) and name != "__main__":
            self.module_files[name] = file


def loads(pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        """A persistent id is a function that finds the object here, and then its arguments."""
        find, *arguments = pid
        return find(*arguments)
