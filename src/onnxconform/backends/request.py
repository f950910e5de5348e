"""What a backend is given, and what it returns."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxconform.backends.providers import Provider
from onnxconform.core.errors import Unsupported

Feeds = dict[str, Any]
Runner = Callable[[Feeds], Sequence[Any]]
_NO_KERNEL = re.compile(
    "NOT_IMPLEMENTED|is not a registered function/op|Current official support for domain"
)


@dataclass(frozen=True)
class BackendRequest:
    """A model to load. Past 2 GB, protobuf cannot serialize `model`, so load it from `path`."""

    model: onnx.ModelProto
    path: Path
    providers: tuple[Provider, ...]
    optimize: bool = True
    """False asks for the graph to be run as it is, to learn whether a rewrite is at fault."""


@contextlib.contextmanager
def declining_missing_kernels() -> Iterator[None]:
    """For onnxruntime and what is built on it, whose errors say so only in words."""
    try:
        yield
    except Exception as error:
        if _NO_KERNEL.search(str(error)):
            raise Unsupported from error
        raise
