"""Giving a worker the caller's values of the variables in which the two differ."""

from __future__ import annotations

import contextlib
import importlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.introspection import is_of_the_stack, library_of
from onnxconform.isolation.pickling import Pickler, loads
from onnxconform.isolation.variables import NAMES, Absent, GlobalVariable, digest_of, names_in

Values = list[tuple[list[GlobalVariable], bytes | str]]
"""Variables that hold one object, with its pickle or with why it has none."""
_NewPickler = Callable[[Collection[GlobalVariable]], Pickler]
refusals: list[UsageError] = []
"""Those that this worker has raised, since the code under test may well catch them."""


@dataclass(frozen=True)
class Differing:
    """From the worker, which is answered with `Values`."""

    variables: list[GlobalVariable]


class Ledger:
    """The caller's record of what one worker has been told.

    A variable that the caller leaves alone is not sent again, so what a backend keeps in its
    module lasts from check to check, as it would in the caller's process.
    """

    def __init__(self) -> None:
        self._digests: dict[GlobalVariable, bytes] = {}
        self._sent: dict[GlobalVariable, Any] = {}
        self._imports: dict[str, object] = {}
        self._classes = weakref.WeakKeyDictionary[type, list[str]]()

    def is_outdated(self, digests: Mapping[GlobalVariable, bytes], roots: Iterable[object]) -> bool:
        """Whether the caller has changed something that the worker may have built upon."""
        changed = (v for v, digest in digests.items() if self._digests.get(v, digest) != digest)
        classes = (cls for cls in roots if isinstance(cls, type) and cls in self._classes)
        return (
            not all(map(_is_a_registry, changed))
            or any(v.value is not x for v, x in self._sent.items() if v not in digests)
            or any(_import_of(name) is not then for name, then in self._imports.items())
            # cloudpickle updates a class that it has sent before, but deletes nothing from it.
            or any(set(self._classes[cls]) - set(names_in(cls)) for cls in classes)
        )

    def news(
        self, digests: Mapping[GlobalVariable, bytes], roots: Iterable[object]
    ) -> dict[GlobalVariable, bytes]:
        """Those that the worker has not been told of, which from now on it has."""
        news = {v: digest for v, digest in digests.items() if self._digests.get(v) != digest}
        self._digests |= news
        self._imports |= {variable.module: _import_of(variable.module) for variable in news}
        self._classes.update((cls, names_in(cls)) for cls in roots if isinstance(cls, type))
        return news

    def values_of(self, variables: Collection[GlobalVariable], new_pickler: _NewPickler) -> Values:
        groups: dict[int, tuple[Any, list[GlobalVariable]]] = {}
        for variable in variables:
            value = variable.value
            groups.setdefault(id(value), (value, []))[1].append(variable)
            self._sent |= {} if variable.name == NAMES else {variable: value}
        pickles = ((group, _pickled(x, new_pickler(variables))) for x, group in groups.values())
        # A library keeps locks, threads and connections for itself, and makes the worker its own.
        return [(g, x) for g, x in pickles if isinstance(x, bytes) or not all(map(_is_internal, g))]


def catch_up(digests: Mapping[GlobalVariable, bytes], ask: Callable[[Differing], Values]) -> None:
    """In the worker. All values are loaded first, since a patch may wrap what it replaces."""
    for module in {variable.module for variable in digests} - sys.modules.keys():
        with contextlib.suppress(Exception):  # It has a note, or fails again where it is needed.
            importlib.import_module(module)
    differing = [v for v, x in digests.items() if v.holder is not None and digest_of(v.value) != x]
    answers = ask(Differing(differing)) if differing else []
    for group, value in [(group, _loaded(group[0], pickled)) for group, pickled in answers]:
        for variable in group:
            try:
                _assign(variable, value)
            except (AttributeError, TypeError) as error:
                _refuse(_refusal(variable, describe(error)))


class Unsent:
    """In place of a value that could not be sent. A check that uses it has no verdict."""

    __slots__ = ("_refusal",)

    def __init__(self, refusal: UsageError) -> None:
        self._refusal = refusal

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        _refuse(self._refusal)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Our own inspection of a model asks for those.
            raise AttributeError(name)
        self._refuse()

    __call__ = __bool__ = __len__ = __iter__ = __next__ = __getitem__ = __contains__ = _refuse
    __enter__ = __exit__ = __float__ = __index__ = __mul__ = __rmul__ = _refuse


def _refuse(refusal: UsageError) -> NoReturn:
    refusals.append(refusal)
    raise refusal


def _is_internal(variable: GlobalVariable) -> bool:
    """Data of an installed library's, as opposed to its code."""
    return library_of(variable.module) is not None and not callable(variable.value)


def _is_a_registry(variable: GlobalVariable) -> bool:
    """As transformers has one, which changes with each model that is built."""
    return _is_internal(variable) and isinstance(variable.value, dict | list | set)


def _import_of(module: str) -> object:
    """Another object once the module has been reloaded."""
    return getattr(sys.modules.get(module), "__dict__", {}).get("__spec__")


def _pickled(value: object, pickler: Pickler) -> bytes | str:
    try:
        return pickler.dumps(value)
    except Exception as error:  # It matters only if the check uses the value.
        return describe(error)


def _loaded(variable: GlobalVariable, pickled: bytes | str) -> Any:
    if isinstance(pickled, str):
        return Unsent(_refusal(variable, pickled))
    try:
        value = loads(pickled)
    except Exception as error:  # Likewise.
        return Unsent(_refusal(variable, describe(error)))
    if value is not variable.value or _is_internal(variable):
        return value
    if isinstance(value, type):
        _refuse(_refusal(variable, "the class has other bases"))
    is_stack = is_of_the_stack(type(value).__module__)  # What differs in those is their caches.
    return value if is_stack else Unsent(_refusal(variable, "its pickle holds only its name"))


def _assign(variable: GlobalVariable, value: Any) -> None:
    if variable.name == NAMES:
        for name in set(variable.value) - set(value):
            delattr(variable.holder, name)
    elif variable.holder is not None and value is not Absent:
        setattr(variable.holder, variable.name, value)


def _refusal(variable: GlobalVariable, cause: str) -> UsageError:
    return UsageError(
        f"{variable} has changed since it was imported, and cannot be sent to another process "
        f"({headline(cause)}); pass isolate=False and no timeout, or --no-isolation"
    )
