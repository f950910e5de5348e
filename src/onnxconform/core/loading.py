"""Finding users' code by name: entry points, `module:attr` and `file.py:attr`."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxconform.core.errors import UsageError, describe, headline, unknown_name


def load_named(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """The exporter or backend (`kind`) that is built in, registered or importable as `name`."""
    if name in built_in:
        return load_object(built_in[name])
    if ":" in name:
        return load_object(name)
    entry_points = importlib.metadata.entry_points(group=f"onnxconform.{kind}s")
    if name in entry_points.names:
        entry_point = entry_points[name]
        return load_object(":".join(filter(None, (entry_point.module, entry_point.attr))))
    if "." in name:
        return load_object(name)
    problem = unknown_name(kind, name, [*built_in, *sorted(entry_points.names)])
    raise UsageError(f"{problem} (your own is written module:attr)")


def load_object(reference: str) -> Any:
    """Import `module:attr`, `file.py:attr` or a whole module."""
    source, _, path = reference.rpartition(":") if ":" in reference else (reference, "", "")
    try:
        found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {reference!r}: {headline(describe(error))}") from error
    for attribute in filter(None, path.split(".")):
        if not hasattr(found, attribute):
            public = [name for name in dir(found) if not name.startswith("_")]
            problem = unknown_name("attribute", attribute, public)
            raise UsageError(f"cannot import {reference!r}: {problem}")
        found = getattr(found, attribute)
    return found


def name_of(thing: object) -> str:
    """A name for a function, module or callable object that is the same in every run."""
    if isinstance(thing, str):
        return thing
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, functools.partial):
        return name_of(thing.func)
    named: Any = thing if hasattr(thing, "__name__") else type(thing)
    home = getattr(named, "__objclass__", named)  # A method written in C has no module.
    return f"{getattr(home, '__module__', None)}:{named.__name__}"


def import_as(name: str, file: Path) -> ModuleType:
    """Run `file` as the module `name`."""
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python module")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    # pytest's importlib mode names modules after their folders, which need not be importable.
    while (name := name.rpartition(".")[0]) and name not in sys.modules:
        sys.modules[name] = ModuleType(name)
    return module


def _import(name: str) -> ModuleType:
    # A console script does not have the current folder on its path, as `python -m` does.
    top = name.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        _search_also(Path.cwd())
    return importlib.import_module(name)


def _import_file(file: Path) -> ModuleType:
    file = file.resolve(strict=True)
    _search_also(file.parent)
    if module := _import_from_package(file):
        return module
    for name in (file.stem, f"{file.stem}_{zlib.crc32(bytes(file)):x}"):
        if name not in sys.modules:
            return import_as(name, file)
        if getattr(sys.modules[name], "__file__", None) == str(file):
            break
    return sys.modules[name]


def _import_from_package(file: Path) -> ModuleType | None:
    """Under its full name, so that its own imports work; None if that leads to another file."""
    root = next((p for p in file.parents if not (p / "__init__.py").exists()), file.parent)
    parts = file.relative_to(root).with_suffix("").parts
    if len(parts) == 1 or not all(map(str.isidentifier, parts)):
        return None
    _search_also(root)
    package = importlib.util.find_spec(parts[0])
    if package is None or Path(package.origin or "").resolve().parent != root / parts[0]:
        return None
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
