"""What a check has to run on: the cores, the stack, the threads and the device."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TypeVar

device_has_failed = False
"""After most of CUDA's errors every later call fails too, so this process gets no further check."""
OWN_THREAD = "onnxconform"
"""The name of our threads, which only wait on a pipe."""
T = TypeVar("T")


def is_alone() -> bool:
    current = threading.current_thread()
    return all(each is current or each.name == OWN_THREAD for each in threading.enumerate())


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
