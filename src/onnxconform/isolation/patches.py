"""Finding the user's own code in torch, onnx and the rest of the stack."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from onnxconform.core.introspection import STACK_MODULES, is_users_module
from onnxconform.isolation.variables import GlobalVariable


class Patches:
    """A search takes a tenth of a second, so it is repeated only once something is assigned."""

    def __init__(self) -> None:
        self._live: list[Any] = []
        self._then: list[Any] = []
        self._found: list[GlobalVariable] = []

    def __call__(self) -> list[GlobalVariable]:
        now = list(itertools.chain.from_iterable(self._live))
        if not now or len(now) != len(self._then) or any(map(operator.is_not, now, self._then)):
            namespaces = dict(_namespaces())
            self._live = [sys.modules.values(), *(each.values() for each in namespaces.values())]
            self._then = list(itertools.chain.from_iterable(self._live))
            self._found = [
                GlobalVariable(*place, name)
                for place, members in namespaces.items()
                for name, value in list(members.items())
                if _is_the_users(value, name)
            ]
        return self._found


patched_variables = Patches()


def _namespaces() -> Iterator[tuple[tuple[str, str], Mapping[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in STACK_MODULES and issubclass(type(module), types.ModuleType):
            yield (name, ""), vars(module)
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and value.__module__ == name:
                    yield (name, value.__qualname__), vars(value)


def _is_the_users(value: Any, name: str = "") -> bool:
    kind = type(value)
    if kind in (staticmethod, classmethod, types.MethodType):
        return _is_the_users(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return getattr(value.func, "__name__", None) == name or _is_the_users(value.func)
    if kind is property:
        return _is_the_users(value.fget)
    if kind is types.FunctionType:  # `functools.wraps` changes one of the two.
        modules = [value.__module__, value.__globals__.get("__name__")]
    else:
        modules = [(value if issubclass(kind, type) else kind).__module__]
    return any(each == "unittest.mock" or is_users_module(str(each)) for each in modules)
