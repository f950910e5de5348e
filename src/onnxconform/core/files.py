"""Reading and writing users' files, and the version of their formats."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import portalocker

from onnxconform.core.errors import UsageError
from onnxconform.core.limits import DEEPEST_NESTING, LARGEST_TEXT, MIB

_LONGEST_WAIT_SECONDS = 600
TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} levels deep"
FORMAT = 1


def read_text(path: Path, what: str, limit: int = LARGEST_TEXT) -> str:
    """Without a byte-order mark, and with Unix line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            # A pipe has no size to ask for.
            if path.stat().st_size <= limit and len(text := file.read(limit + 1)) <= limit:
                return text
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error
    raise UsageError(f"cannot read {what} {path}: it is over the limit of {limit // MIB} MiB")


def read_json(path: Path, limit: int = LARGEST_TEXT) -> Any:
    text = read_text(path, "the file", limit)
    try:
        return json.loads(text)
    except RecursionError:
        raise UsageError(f"cannot read {path}: {TOO_DEEP}") from None
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old content or the new, never a part."""
    path = path.resolve()  # Write through a symbolic link, not over it.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(text.encode())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """For a block that reads `path` and then replaces it. Other processes wait for its end."""
    try:
        with lock_beside(path, wait=True):
            yield
    except portalocker.LockException as error:
        raise OSError(f"cannot lock {path}: {error}") from error


def lock_beside(path: Path, *, wait: bool) -> portalocker.TemporaryFileLock:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    return portalocker.TemporaryFileLock(
        path.with_name(f".{path.name}.lock"),
        timeout=_LONGEST_WAIT_SECONDS,
        check_interval=0.02,
        fail_when_locked=not wait,
    )


def open_stream(path: Path) -> BinaryIO | None:
    """To add to, if `path` is a pipe, a device, or a descriptor that a shell has opened for us."""
    if not path.exists():
        return None
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # It is closed.
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                sys.stdout.flush()
                return os.fdopen(os.dup(descriptor), "wb")
    is_a_descriptor = path.parent.resolve() == Path("/dev/fd").resolve()
    return path.open("ab") if is_a_descriptor or not path.is_file() else None


def require_readable_format(found: object, file: Path) -> None:
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise UsageError(f"{file}: expected format = {FORMAT}, found {found!r}")
    if found > FORMAT:
        raise UsageError(
            f"{file} has format {found}, and this onnxconform reads up to {FORMAT}; upgrade it"
        )
