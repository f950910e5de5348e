"""The version of the file formats."""

from __future__ import annotations

from pathlib import Path

from onnxconform.core.errors import UsageError

FORMAT = 1


def require_readable_format(found: object, file: Path) -> None:
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise UsageError(f"{file}: expected format = {FORMAT}, found {found!r}")
    if found > FORMAT:
        raise UsageError(
            f"{file} has format {found}, and this onnxconform reads up to {FORMAT}; upgrade it"
        )
