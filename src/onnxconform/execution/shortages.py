"""A full disk or a lack of memory is nobody's verdict, though it makes a check fail."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from onnxconform.core.errors import NO_SPACE, DiskFull, UsageError, describe
from onnxconform.core.result import Result

_FEWEST_FREE_BYTES = 1 << 16


@contextlib.contextmanager
def telling_what_ran_out() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise UsageError(f"there is not enough memory for this check: {describe(error)}") from None
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        raise _full(os.strerror(error.errno)) from None


def require_room(result: Result) -> None:
    """To be called while the check's files are still there. C++ often loses the error's words."""
    if result.ok:
        return
    if cause := next((x for x in map(os.strerror, NO_SPACE) if x in result.message), None):
        raise _full(cause)
    usage = shutil.disk_usage(tempfile.gettempdir())
    if usage.free < _FEWEST_FREE_BYTES < usage.total:  # Some file systems report only zeros.
        raise _full(os.strerror(NO_SPACE[0]))


def _full(cause: str) -> DiskFull:
    folder = tempfile.gettempdir()
    return DiskFull(f"cannot write to {folder}: {cause}; make room there, or set TMPDIR")
