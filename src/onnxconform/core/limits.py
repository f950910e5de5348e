"""Bounds on the size and nesting of input, and on the memory that one run may take."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

MIB = 1 << 20
LARGEST_TEXT = 64 * MIB
"""A baseline, a list of cases, a `meta.json` or `data.json`, or one line of a results file."""
LARGEST_INDEX = 256 * MIB
LONGEST_MESSAGE = 1 * MIB
"""In characters. With that, a result always fits into a line."""
DEEPEST_NESTING = 100
MOST_ARGUMENTS = 100_000
"""Counting every value in the containers among them."""
MOST_GENERATED = 500_000_000
"""Values in the inputs that `compare` makes up."""
# How Python, NumPy, torch, onnxruntime and C++ itself say so.
_OUT_OF_MEMORY = re.compile(r"MemoryError|bad_alloc|(can't|[Ff]ailed to|not) allocate memory")
_RESIDENT, _DATA = 1, 5


def is_out_of_memory(error: str) -> bool:
    return _OUT_OF_MEMORY.search(error) is not None


def resident_bytes() -> int:
    return _own_bytes(_RESIDENT) if sys.platform == "linux" else 0


@contextlib.contextmanager
def growing_at_most(room: int) -> Iterator[None]:
    """An allocation beyond so many further bytes fails, and so raises instead of being killed."""
    if sys.platform != "linux":
        yield
        return
    import resource

    # Not the address space, of which CUDA and malloc reserve far more than they use.
    before, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _own_bytes(_DATA) + room
    is_tighter = before == resource.RLIM_INFINITY or limit < before
    resource.setrlimit(resource.RLIMIT_DATA, (limit if is_tighter else before, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (before, hard))


def _own_bytes(field: int) -> int:
    import resource

    return int(Path("/proc/self/statm").read_bytes().split()[field]) * resource.getpagesize()
