"""What a check has to run on: the cores, the threads and the device."""

from __future__ import annotations

import os
import threading

from onnxconform.core.errors import UsageError

device_has_failed = False
"""After most of CUDA's errors every later call fails too, so this process gets no further check."""
OWN_THREAD = "onnxconform"
"""The name of our threads, which only wait on a pipe."""


def is_alone() -> bool:
    """tqdm leaves a thread behind, which only watches its bars."""
    current, idle = threading.current_thread(), (OWN_THREAD, "tqdm_monitor")
    return all(each is current or each.name in idle for each in threading.enumerate())


def usable_cores() -> int:
    """Fewer than the machine has, where a container or `taskset` says so."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_the_cores(workers: int) -> None:
    """Keep torch and onnxruntime to their worker's share, unless the user has set a limit."""
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))


def processes_for(written: str) -> int:
    """What `-n` asks for."""
    if written in ("auto", "logical"):
        return usable_cores()
    if not written.isdecimal():
        raise UsageError(f"-n takes a number of processes, not {written!r}")
    return int(written)
