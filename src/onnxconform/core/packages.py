"""The installed packages that decide a verdict, and their versions, read without importing them."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxconform.core.loading import name_of

PLAIN = "onnxruntime"
_KINDS = ("gpu", "openvino", "directml", "migraphx", "rocm")
_BUILDS = (*(f"{PLAIN}-{kind}" for kind in _KINDS), PLAIN)
_BUILD_INFO = "onnxruntime/capi/build_and_package_info.py"
STACK = ("torch", "onnx", "onnxscript", "onnxruntime")
EXPORTING = ("torch", "onnxscript")
"""Those of the stack that a stored model no longer needs."""
# These are named anyway, or are imported by all glue code whatever it glues.
_NOT_UNDER_TEST = {"onnxconform", "numpy", "pytest", *STACK, *sys.stdlib_module_names}


@functools.cache
def _installed_builds() -> dict[str, str]:
    """The version of each that pip takes to be installed."""
    found = ((name, importlib.metadata.distributions(name=name)) for name in _BUILDS)
    return {name: first.version for name, each in found if (first := next(iter(each), None))}


def _live_build() -> str:
    """The one whose files are there, which is the one that was installed last."""
    first, *others = _installed_builds() or [PLAIN]
    if not others:
        return first
    file = Path(str(importlib.metadata.distribution(first).locate_file(_BUILD_INFO)))
    stated = re.search(r"package_name = '(.+)'", file.read_text() if file.exists() else "")
    return stated[1] if stated and stated[1] in others else first


def conflict() -> str:
    """What is wrong and how to mend it, if more than one is installed."""
    builds, live = _installed_builds(), _live_build()
    if len(builds) < 2:
        return ""
    lost = " and ".join(f"{name} {version}" for name, version in builds.items() if name != live)
    return f"{live} {builds[live]} has overwritten {lost}. {remedy()}"


def remedy() -> str:
    """Uninstalling only one would take the other's files with it."""
    builds = _installed_builds() or {PLAIN: ""}
    wanted, version = next(iter(builds.items()))
    requirement = f"{wanted}=={version}" if version else wanted
    return f"To mend it: pip uninstall -y {' '.join(builds)} && pip install {requirement}"


@functools.cache
def version_of(package: str) -> str | None:
    """The installed version, without a local part such as `+cpu`."""
    try:
        distribution = _live_build() if package == PLAIN else package
        return importlib.metadata.version(distribution).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def installed(*packages: str) -> dict[str, str]:
    """Code that is only imported counts too, if it has a `__version__`."""
    versions = {package: version_of(package) or _stated_by(package) for package in packages}
    return {package: version for package, version in versions.items() if version}


def _stated_by(module: str) -> str | None:
    stated = getattr(sys.modules.get(module), "__dict__", {}).get("__version__")
    return stated if isinstance(stated, str) else None


def combined(version_sets: Iterable[Mapping[str, object]]) -> dict[str, str]:
    """For several files at once. Where they differ on a package, all its versions are named."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    for versions in version_sets:
        for package, version in versions.items():
            found[package].add(str(version))
    return {package: " and ".join(sorted(each)) for package, each in found.items()}


def environment(*packages: str) -> dict[str, Any]:
    """What every file that records a result says about where it was made."""
    versions = installed("onnxconform", *STACK, *packages) | {"python": platform.python_version()}
    return {"versions": versions, "platform": platform.platform()}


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
