"""What a backend is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxconform.backends.providers import Provider

Feeds = dict[str, Any]
Runner = Callable[[Feeds], Sequence[Any]]


@dataclass(frozen=True)
class BackendRequest:
    """A model to load. Past 2 GB, `model` lacks its weights: they lie beside `path`."""

    model: onnx.ModelProto
    path: Path
    providers: tuple[Provider, ...]
    optimize: bool = True
    """False asks for the graph to be run as it is, to learn whether a rewrite is at fault."""
