"""What the wrappers of `functools` remember: often a program's one settings object."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from collections.abc import Callable, Hashable
from typing import Any

from onnxconform.core.introspection import is_users_module

CACHED = type(functools.cache(len))
_CacheKey = tuple[tuple[Hashable, ...], tuple[tuple[str, Hashable], ...]]
"""Positional arguments, and keywords in their order."""
_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def entries_of(cached: Any) -> list[tuple[_CacheKey, Any]]:
    """Only of the user's functions, and not those of a `self`, which no other process has."""
    if not is_users_module(str(cached.__module__)):
        return []
    name = getattr(cached, "__name__", "")
    calls = [_call_of(key, cached.cache_parameters()["typed"]) for key in _keys_of(cached)]
    return [
        ((args, keywords), cached(*args, **dict(keywords)))
        for args, keywords in calls
        if not (args and getattr(type(args[0]), name, None) is cached)
    ]


def refilled(function: Any, parameters: dict[str, Any], entries: dict[_CacheKey, Any]) -> Any:
    @functools.wraps(function)
    def answering(*args: Hashable, **keywords: Hashable) -> Any:
        if (call := (args, tuple(keywords.items()))) not in entries:
            return function(*args, **keywords)
        with contextlib.suppress(Exception):  # Only for its effects: it may register something.
            function(*args, **keywords)
        return entries.pop(call)

    return functools.lru_cache(**parameters)(answering)


def is_single_dispatch(function: types.FunctionType) -> bool:
    return function.__code__ is _SINGLE_DISPATCH


def single_dispatch(registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for cls, implementation in registry.items():
        function.register(cls, implementation)
    return function


def _keys_of(cached: Callable[..., Any]) -> list[Any]:
    """No attribute leads to its table, but the garbage collector does."""
    own = vars(cached)
    *_, table = (x for x in gc.get_referents(cached) if type(x) is dict and x is not own)
    return list(table)


@functools.cache
def _keyword_mark() -> object:
    (probe := functools.cache(lambda name: None))(name=0)
    return _keys_of(probe)[0][0]


def _call_of(key: Any, is_typed: bool) -> _CacheKey:
    """A key is the arguments, a mark, names and values in turn, and then perhaps their types."""
    parts = key if type(key) is tuple else (key,)
    mark = next((i for i, part in enumerate(parts) if part is _keyword_mark()), None)
    if mark is None:
        return parts[: len(parts) // 2] if is_typed else parts, ()
    rest = parts[mark + 1 :]
    rest = rest[: (len(rest) - mark) // 3 * 2] if is_typed else rest
    return parts[:mark], tuple(zip(rest[::2], rest[1::2], strict=True))
