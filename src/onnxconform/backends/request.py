"""What a backend is given, with its execution providers, and how it answers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxconform.core.errors import Unsupported, UsageError

Feeds = dict[str, Any]
Runner = Callable[[Feeds], Sequence[Any]]
Provider = tuple[str, dict[str, Any]]
_Written = str | tuple[str, Mapping[str, Any]]
ProviderSpec = _Written | Sequence[_Written] | None

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"
FULL_NAMES = {"cpu": CPU, "cuda": CUDA, "openvino": OPENVINO}
TAKES_NO_NODE = "takes none of the nodes"
"""In the message where a provider has left the whole model to the CPU."""
# TF32 keeps 10 bits of a float32's 23, which would make right exports look wrong.
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {CUDA: {"use_tf32": "0"}}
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


def parse_providers(spec: ProviderSpec) -> tuple[Provider, ...]:
    """Full names, each with its options."""
    if isinstance(spec, list | tuple) and not _is_pair(spec):
        return tuple(map(_parse, spec or ["cpu"]))
    return (_parse("cpu" if spec is None else spec),)


def _is_pair(spec: Any) -> bool:
    return isinstance(spec, list | tuple) and len(spec) == 2 and isinstance(spec[1], Mapping)


def _parse(written: Any) -> Provider:
    name, options = written if _is_pair(written) else (written, {})
    if not isinstance(name, str):
        raise UsageError(f"a provider is a name or a (name, options) pair, not {written!r}")
    name = full_name(name)
    return name, {**_DEFAULT_OPTIONS.get(name, {}), **options}


def short_name(provider: str) -> str:
    """The one name under which a provider appears in results and baselines."""
    name = full_name(provider)
    return next((short for short, full in FULL_NAMES.items() if full == name), name)


def full_name(provider: str) -> str:
    return FULL_NAMES.get(provider.lower(), provider)


def require_cpu(providers: Sequence[Provider], backend: str) -> None:
    for name, _ in providers:
        if name != CPU:
            raise UsageError(f"backend {backend} runs only on the CPU, not on provider {name!r}")


@contextlib.contextmanager
def declining_missing_kernels() -> Iterator[None]:
    """For onnxruntime and what is built on it, whose errors say so only in words."""
    try:
        yield
    except Exception as error:
        if _NO_KERNEL.search(str(error)):
            raise Unsupported from error
        raise
