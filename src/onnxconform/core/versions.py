"""The versions of the packages that decide a verdict, read without importing them."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from typing import Any

STACK = ("torch", "onnx", "onnxscript", "onnxruntime")
# These are all imported as `onnxruntime`. The plain one comes last: it is the one they replace.
_DISTRIBUTIONS = {"onnxruntime": ("onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime")}


@functools.cache
def version_of(package: str) -> str | None:
    """The installed version, without a local part such as `+cpu`."""
    for distribution in _DISTRIBUTIONS.get(package, (package,)):
        try:
            return importlib.metadata.version(distribution).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def installed(*packages: str) -> dict[str, str]:
    return {package: version for package in packages if (version := version_of(package))}


def environment() -> dict[str, Any]:
    """What every file that records a result says about where it was made."""
    versions = installed("onnxconform", *STACK) | {"python": platform.python_version()}
    return {"versions": versions, "platform": platform.platform()}
