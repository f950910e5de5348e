"""Facts about the machine."""

from __future__ import annotations

import os


def usable_cores() -> int:
    """Fewer than the machine has, where a container or `taskset` says so."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_the_cores(workers: int) -> None:
    """Keep torch and onnxruntime to their worker's share, unless the user has set a limit."""
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))
