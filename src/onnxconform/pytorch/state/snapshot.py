"""Telling whether a call has changed a model, and what in it."""

from __future__ import annotations

import enum
import functools
import logging
import pathlib
import re
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxconform.pytorch.reachability import ATOMS, is_plain_array, stateful_slots
from onnxconform.pytorch.state.shared import contents_of

_UNCHANGING = (
    *ATOMS,
    *(enum.Enum, range, slice, re.Pattern, pathlib.PurePath, logging.Logger, weakref.ref),
    *(np.generic, np.dtype, torch.device, torch.Size, torch.qscheme, torch.memory_format),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.EllipsisType),
)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Writing through `.data` leaves no other trace, so values are compared too; of weights, this many.
_SAMPLED = 1 << 12


class Snapshot:
    def __init__(self, root: object) -> None:
        self._opaque: list[str] = []
        self._empty: list[tuple[str, Any]] = []
        self._holders: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, Any, Any, Any]] = []
        seen: dict[int, object] = {}
        pending: list[tuple[str, Any]] = [("", root)]
        while pending:
            path, value = pending.pop()
            if not isinstance(value, _UNCHANGING) and id(value) not in seen:
                seen[id(value)] = value
                pending += self._take(path, value)

    def changes(self) -> list[str]:
        """The paths of the attributes that differ now, and of those that cannot be looked into."""
        changed = [*self._opaque, *(path for path, holder in self._empty if holder)]
        for path, holder, before in self._holders:
            now = contents_of(holder)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                changed += _changed_keys(path, holder, before)
        for path, array, stamp, values in self._arrays:
            if _stamp(array) != stamp or not _equal(_values(array), values):
                changed.append(path)
        return list(dict.fromkeys(path or "the model" for path in changed))

    def _take(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what it holds."""
        if isinstance(value, dict | list | set | deque):
            if not value:
                self._empty.append((path, value))
                return []
            self._holders.append((path, value, contents_of(value)))
            if isinstance(value, dict):
                return [(_joined(path, key), item) for key, item in dict.items(value)]
            return [(path, item) for item in value]
        if isinstance(value, tuple | frozenset):
            return [(path, item) for item in value]
        if is_plain_array(value):
            values = _values(value)
            kept = values.clone() if torch.is_tensor(values) else values
            self._arrays.append((path, value, _stamp(value), kept))
        elif isinstance(value, types.FunctionType):
            return [(path, item) for item in stateful_slots(value).values()]
        elif isinstance(value, types.MethodType):
            return [(path, value.__self__)]
        elif isinstance(value, functools.partial):
            return [(path, (value.func, value.args, value.keywords))]
        elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | np.ndarray):
            if isinstance(value, torch.jit.ScriptModule) or not vars(value):
                self._opaque.append(path)
            else:
                return [(path, vars(value))]
        else:
            self._opaque.append(path)
        return []


def _joined(path: str, key: object) -> str:
    if not isinstance(key, str) or key in _REGISTRIES:
        return path
    return f"{path}.{key}" if path else key


def _changed_keys(path: str, holder: Any, before: list[Any]) -> Iterator[str]:
    if not isinstance(holder, dict):
        yield path
        return
    old = dict(zip(before[::2], before[1::2], strict=True))
    for key in old | holder:
        if key not in old or key not in holder or old[key] is not holder[key]:
            yield _joined(path, key)


def _stamp(array: Any) -> object:
    if isinstance(array, np.ndarray):
        return array.shape
    return array.shape, array.dtype, array._version, array.data_ptr()


def _values(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    if isinstance(array, torch.nn.Parameter) and array.numel() > _SAMPLED:
        return array.detach().reshape(-1)[:: array.numel() // _SAMPLED]
    return array.detach()


def _equal(first: Any, second: Any) -> bool:
    return bool(torch.equal(first, second) if torch.is_tensor(first) else first == second)
