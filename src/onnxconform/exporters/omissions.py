"""Work that torch does in each dynamo export, and of which no export reads the result."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock


def omissions() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """What a version of torch does not have is passed over."""
    # A tenth of a small export goes into the state of a generator that only this setting uses.
    uses_philox = _found("torch._functorch.config", "functionalize_rng_ops") is not False
    if not uses_philox and _found("torch._functorch.aot_autograd", "PhiloxStateTracker"):
        yield mock.patch("torch._functorch.aot_autograd.PhiloxStateTracker", contextlib.nullcontext)
    # After compiling a loop or a branch, dynamo flushes the CPU's caches to time its guards.
    if _found("torch._dynamo.guards", "profile_guard_manager"):
        yield mock.patch("torch._dynamo.guards.profile_guard_manager", _no_time)


def _no_time(*_: object) -> float:
    return 0.0


def _found(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
