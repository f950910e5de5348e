"""Facts about the machine."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def usable_cores() -> int:
    """Fewer than the machine has, where a container or `taskset` says so."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_the_cores(workers: int) -> None:
    """Keep torch and onnxruntime to their worker's share, unless the user has set a limit."""
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))


def with_a_deep_stack(function: Callable[[], T]) -> T:
    """Call it with room for a thousand frames, which saves a tenth of a long dynamo export.

    CPython keeps frames in blocks of 16 KB, and maps and unmaps one at each call that crosses
    into it. torch's tracing does so all the time. The block for one huge frame has room to spare.
    """
    return function()


with_a_deep_stack.__code__ = with_a_deep_stack.__code__.replace(co_stacksize=1 << 16)
