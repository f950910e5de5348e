"""Which packages an exporter, a pass or a backend comes from."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

from onnxconform.core.loading import name_of
from onnxconform.core.versions import STACK, installed, version_of

# These are named anyway, or are imported by all glue code whatever it glues.
_NOT_UNDER_TEST = {"onnxconform", "numpy", "pytest", *STACK, *sys.stdlib_module_names}


def packages_behind(thing: object) -> list[str]:
    """Its own package; and for a few lines of glue, the installed ones that their file imports."""
    return list(_behind_module(name_of(thing).partition(":")[0]))


def _behind_module(module: str) -> Iterator[str]:
    top = module.partition(".")[0]
    if top in _NOT_UNDER_TEST:
        return
    own = _packages_of(top)
    yield from own
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if file.endswith(".py") and not any(map(version_of, own)):
        for imported in sorted(imported_by(Path(file)) - _NOT_UNDER_TEST):
            yield from _packages_of(imported)


def _packages_of(top: str) -> list[str]:
    """The slow search is for a distribution that is not named as its module is."""
    if version_of(top):
        return [top]
    return _distributions().get(top) or list(installed(top))


@functools.cache
def _distributions() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


def imported_by(file: Path) -> set[str]:
    """Also inside its functions, which may not have run yet."""
    modules = []
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Then Python imports nothing by it either.
        return set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
