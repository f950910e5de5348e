"""Sending a model to another process, with the parts of torch that pickle refuses."""

from __future__ import annotations

import functools
import importlib
import io
import sys
import types
from typing import Any

import cloudpickle
import torch
from torch._library.custom_ops import CustomOpDef
from torch.nn.utils import parametrize

from onnxconform.pytorch.call import is_scripted


def pickled(value: object) -> tuple[bytes, dict[str, str]]:
    """The bytes, and the file of each module whose code they hold or refer to."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    return stream.getvalue(), pickler.module_files


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.module_files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CustomOpDef):
            self._note_module(value._init_fn.__module__)
            return _operator, (value._qualname.replace("::", "."),)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(value),)
        if isinstance(value, torch._ops._OpNamespace):
            return _operator, (value.name,)
        if is_scripted(value):
            return _load_scripted, (value.save_to_buffer(),)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, types.FunctionType | type):
            self._note_module(value.__module__)
        elif isinstance(value, types.ModuleType):
            self._note_module(value.__name__)
            # cloudpickle knows no subclass of a module, such as `torch.ops`.
            if type(value) is not types.ModuleType and sys.modules.get(value.__name__) is value:
                return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)

    def _note_module(self, name: str) -> None:
        file = getattr(sys.modules.get(name), "__file__", None)
        if isinstance(file, str) and name != "__main__":
            self.module_files[name] = file


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _load_scripted(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))
