"""The variables that a check's code can read, its patches of the stack among them, with digests.

A pickle names a class or a function, and another process imports it afresh. Whatever the caller
has changed since the import shows as a digest that differs between the two.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import enum
import functools
import hashlib
import importlib.util
import itertools
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from onnxconform.core.introspection import (
    STACK_MODULES,
    globals_read,
    is_of_the_stack,
    is_users_module,
    library_of,
    mentioned_in,
    operands,
)
from onnxconform.isolation.caches import CACHED, entries_of, is_single_dispatch

NAMES = "*"
"""In place of a variable's name: which variables there are."""
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_DESCRIPTORS = (property, staticmethod, classmethod, functools.cached_property)
# Python makes these when they are first asked for, or they say nothing about behaviour.
_BOOKKEEPING = {
    *("__annotations__", "__builtins__", "__cached__", "__dict__", "__doc__", "__file__"),
    *("__firstlineno__", "__loader__", "__package__", "__path__", "__slotnames__", "__spec__"),
    *("__warningregistry__", "__weakref__", "_abc_impl"),
}


class Absent:
    """The value of a variable that does not exist."""


class _Namespace:
    def __init__(self, members: dict[str, Any]) -> None:
        self.__dict__ = members


_MODULES, _MODULES_AS_ATTRIBUTES = ("sys", "modules"), _Namespace(sys.modules)


class GlobalVariable(NamedTuple):
    module: str
    owner: str
    """The qualified name of its class, if it has one."""
    name: str

    @classmethod
    def home_of(cls, defined: Any) -> GlobalVariable:
        """Where pickle looks for a function or a class."""
        owner, _, name = defined.__qualname__.rpartition(".")
        return cls(str(defined.__module__), owner, name)

    @property
    def holder(self) -> Any:
        """None if this process lacks it."""
        if (self.module, self.owner) == _MODULES:
            return _MODULES_AS_ATTRIBUTES
        found: Any = None if self.module == "__main__" else sys.modules.get(self.module)
        for name in filter(None, self.owner.split(".")):
            found = getattr(found, "__dict__", {}).get(name)
        return found if issubclass(type(found), type | types.ModuleType) else None

    @property
    def value(self) -> Any:
        members = getattr(self.holder, "__dict__", {})
        if self.name != NAMES:
            return members.get(self.name, Absent)
        # Importing a submodule makes it a variable of its package.
        return [name for name in names_in(self.holder) if not _is_module(members[name])]

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def names_in(holder: Any) -> list[str]:
    return sorted(map(str, getattr(holder, "__dict__", {}).keys() - _BOOKKEEPING))


def digests_from(
    roots: Iterable[object], known: Iterable[GlobalVariable] = ()
) -> dict[GlobalVariable, bytes]:
    """Of those variables, and of all that they or the functions, classes and modules lead to.

    A library is followed if they or the user's code lead to it, but not on into those it needs:
    from a model of transformers, that would end in an HTTP client.
    """
    digests: dict[GlobalVariable, bytes] = {}
    followed: dict[int, object] = {}
    pending: list[Any] = [*roots, *known]
    while pending:
        item = pending.pop()
        found: list[Any] = []
        if type(item) is not GlobalVariable and id(item) not in followed:
            followed[id(item)] = item
            found += _read_by(item)
            pending += (*item.__bases__, type(item)) if issubclass(type(item), type) else ()
        elif type(item) is GlobalVariable and item not in digests and item.holder is not None:
            digests[item] = digest_of(value := item.value, found)
            found = [] if _is_module(value) else found
        if found and (library := library_of(_module_of(item))):
            found = [each for each in found if _is_within_reach(each, library)]
        pending += found
    return digests


def digest_of(root: object, code: list[Any] | None = None) -> bytes:
    """The same for equal values in any process. What has variables is added to `code`."""
    digest = hashlib.blake2b(digest_size=16)
    pending: list[Any] = [root]
    seen: dict[int, tuple[int, object]] = {}
    while pending:
        value = pending.pop()
        if type(value) is bytes:
            digest.update(value)
        elif type(value) in _SCALARS:
            digest.update(ascii(hex(value) if type(value) is int else value).encode())
        elif id(value) in seen:
            digest.update(b"as %d" % seen[id(value)][0])
        else:
            if type(value) is not tuple:  # Whether two equal ones are one is up to the compiler.
                seen[id(value)] = len(seen), value
            parts = _parts_of(value, [] if code is None else code)
            digest.update(f"{type(value).__name__} of {len(parts)}".encode())
            pending += parts
    return digest.digest()


def _module_of(item: Any) -> str:
    if type(item) is GlobalVariable:
        return item.module
    if type(item) is types.FunctionType:
        return str(item.__globals__.get("__name__"))
    return str(item.__name__ if _is_module(item) else getattr(item, "__module__", ""))


def _is_within_reach(item: Any, library: str) -> bool:
    module = _module_of(item)
    is_a_flag = type(item) is GlobalVariable and library_of(module) and type(item.value) in _SCALARS
    is_near = module.partition(".")[0] in (library, *STACK_MODULES)
    return bool(is_near or is_a_flag or is_users_module(module))


def _read_by(item: Any) -> Iterator[Any]:
    if _is_module(item):
        if is_users_module(item.__name__):
            names = names_in(item)
            yield from (GlobalVariable(item.__name__, "", name) for name in (NAMES, *names))
            yield from (each for name in names if _is_module(each := vars(item)[name]))
    elif issubclass(type(item), type):
        yield from _read_by_class(item)
    elif type(item) is types.FunctionType:
        yield from _read_by_function(item)
    else:
        digest_of(item, code := [])  # type: ignore[var-annotated]
        yield from code


def _read_by_class(cls: type) -> Iterator[Any]:
    if (home := GlobalVariable.home_of(cls)).value is not cls:  # It is sent whole.
        yield from (each for each in vars(cls).values() if type(each) is types.FunctionType)
    elif not is_of_the_stack(home.module):
        yield home
        yield from (
            GlobalVariable(home.module, cls.__qualname__, n) for n in (NAMES, *names_in(cls))
        )
    elif home.module.startswith("torch.nn."):
        for name, value in vars(cls).items():
            if name == "forward" or (type(value) in _SCALARS and not name.startswith("_")):
                yield GlobalVariable(home.module, cls.__qualname__, name)


def _read_by_function(function: types.FunctionType) -> Iterator[Any]:
    code, namespace = function.__code__, function.__globals__
    module = str(namespace.get("__name__"))
    if is_of_the_stack(module) and not (module.startswith("torch.") and code.co_name == "forward"):
        return
    if (home := GlobalVariable.home_of(function)).value is not Absent:
        yield home
    names = [name for name in globals_read(code) if name in namespace]
    if "globals" in code.co_names:
        names = sorted(namespace.keys() - _BOOKKEEPING)
    if getattr(sys.modules.get(module), "__dict__", None) is namespace:
        yield from (GlobalVariable(module, "", name) for name in ("__name__", *names))
    imported = {name: sys.modules[name] for name in _imported_by(function) if name in sys.modules}
    # A test may have put None or a mock in a module's place.
    yield from (
        GlobalVariable(*_MODULES, name) for name, x in imported.items() if not _is_module(x)
    )
    values = [*map(namespace.get, names), *_cells_of(function), *imported.values()]
    yield from _attributes_read(list(filter(_is_module, values)), mentioned_in(code))


def _imported_by(function: types.FunctionType) -> Iterator[str]:
    """The modules that it may import when it is called."""
    code, package = function.__code__, function.__globals__.get("__package__")
    for name in operands(code, "IMPORT_NAME"):
        yield from (name, name.partition(".")[0])
        for dots in range(1, package.count(".") + 2) if package else ():
            yield importlib.util.resolve_name("." * dots + name, package)
    if {"import_module", "__import__", "modules"}.intersection(code.co_names):
        yield from mentioned_in(code)


def _attributes_read(modules: list[Any], names: frozenset[str]) -> Iterator[Any]:
    """Of a library, only those that are named; of the stack, only its functions and numbers."""
    for module in modules:
        yield module
        members, is_stack = vars(module), is_of_the_stack(module.__name__)
        for name in (names & members.keys()) - _BOOKKEEPING:
            value = members[name]
            if _is_module(value):
                modules += [] if any(value is each for each in modules) else [value]
            elif not is_stack or type(value) in _SCALARS or _is_function(value):
                yield GlobalVariable(module.__name__, "", name)


def _parts_of(value: Any, code: list[Any]) -> list[Any]:
    kind = type(value)
    if kind in (list, tuple):
        return list(value)
    if kind in (dict, types.MappingProxyType):
        return [part for item in list(value.items()) for part in item]
    if kind in (set, frozenset):
        return sorted(digest_of(item, code) for item in list(value))
    if issubclass(kind, type | types.ModuleType | types.FunctionType):
        code.append(value)
        return _parts_of_code(value)
    if kind in _DESCRIPTORS:
        return [getattr(value, n, None) for n in ("__func__", "func", "fget", "fset", "fdel")]
    if kind in _METHODS and _is_part_of_the_stack(value):
        return [value.__qualname__]
    if kind is contextvars.ContextVar:
        return [value.name, value.get(Absent)]
    if kind is CACHED and (entries := entries_of(value)):
        return [value.__wrapped__, entries]
    if issubclass(kind, enum.Enum) and is_users_module(kind.__module__):
        # Its pickle has no attributes. Those that the class has too are cached properties.
        own = {n: x for n, x in vars(value).items() if n[0] != "_" and not hasattr(kind, n)}
        return [kind, value.value, own]
    if kind is types.CodeType:
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    with contextlib.suppress(Exception):  # It cannot be pickled, and is described instead.
        return [kind, *_parts_of_pickle(value)]
    with contextlib.suppress(Exception):  # So its type has to do.
        if hasattr(kind, "state_dict"):  # The weights of a scripted module are no attributes.
            return [kind, vars(value), value.state_dict()]
        return [kind, getattr(value, "__dict__", None) or re.sub(r"0x\w+", "", repr(value))]
    return [kind]


def _parts_of_code(value: Any) -> list[Any]:
    if _is_module(value):
        return [value.__name__]
    home = GlobalVariable.home_of(value)
    if type(value) is not types.FunctionType:
        is_named = home.value is value or is_of_the_stack(home.module)
        members = {} if is_named else {name: vars(value)[name] for name in names_in(value)}
        return [*home, value.__bases__, members]
    if is_single_dispatch(value) and not is_of_the_stack(home.module):
        return [vars(value)["registry"]]  # The rest is a cache, which any call fills.
    module = str(value.__globals__.get("__name__"))
    if is_of_the_stack(module) and is_of_the_stack(home.module) and home.value is not Absent:
        return [*home]
    parts = [*home, _digest_of_code(value.__code__), value.__defaults__, value.__kwdefaults__]
    if module == "__main__" or module not in sys.modules:  # Then they are no `GlobalVariable`s.
        parts += map(value.__globals__.get, globals_read(value.__code__))
    return [*parts, vars(value), *_cells_of(value)]


def _parts_of_pickle(value: Any) -> list[Any]:
    if hasattr(type(value), "untyped"):  # A storage of torch's, whose pickle holds its address.
        storage = getattr(value, "_untyped_storage", value).cpu()  # `untyped` would warn.
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        return [hashlib.blake2b(memory).digest()]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # It goes by its name.
        is_plain = not is_of_the_stack(type(value).__module__)
        return [reduced, vars(value) if is_plain else getattr(value, "__wrapped__", None)]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


@functools.lru_cache(maxsize=1 << 15)
def _digest_of_code(code: types.CodeType) -> bytes:
    return digest_of(code)


def _is_part_of_the_stack(method: Any) -> bool:
    """As `random.random` is, whose object is the process's own."""
    module = type(method.__self__).__module__
    members = getattr(sys.modules.get(module), "__dict__", {})
    return is_of_the_stack(module) and members.get(method.__name__) is method


def _cells_of(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            yield cell.cell_contents


def _is_module(value: object) -> bool:
    """Not `isinstance`, which wakes a lazy proxy."""
    return issubclass(type(value), types.ModuleType)


def _is_function(value: object) -> bool:
    return callable(value) and not issubclass(type(value), type | types.MethodType)


class Patches:
    """A whole search takes longer than a small export, so later ones look only at new values."""

    def __init__(self) -> None:
        self._live: list[Any] = []
        self._then: list[Any] = []
        self._found: list[GlobalVariable] = []
        # By id and name. Holding a value keeps its id from being reused.
        self._cleared: dict[tuple[int, str], object] = {}

    def __call__(self) -> list[GlobalVariable]:
        now = list(itertools.chain.from_iterable(self._live))
        if not now or len(now) != len(self._then) or any(map(operator.is_not, now, self._then)):
            self._search()
        return self._found

    def once(self) -> list[GlobalVariable]:
        return self._found if self._live else self()

    def _search(self) -> None:
        namespaces = dict(_namespaces())
        self._live = [sys.modules.values(), *(each.values() for each in namespaces.values())]
        self._then = list(itertools.chain.from_iterable(self._live))
        earlier, self._cleared, self._found = self._cleared, {}, []
        for place, members in namespaces.items():
            for name, value in list(members.items()):
                if (key := (id(value), name)) in earlier or not _is_the_users(value, name):
                    self._cleared[key] = value
                else:
                    self._found.append(GlobalVariable(*place, name))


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
