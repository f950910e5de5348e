"""Reading and writing users' text files."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from onnxconform.core.errors import UsageError


def read_text(path: Path, what: str) -> str:
    """Without a byte-order mark, and with Unix line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error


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
