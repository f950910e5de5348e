"""The few lines of a traceback that say where someone else's error came from."""

from __future__ import annotations

import site
import sysconfig
import traceback
from pathlib import Path

from onnxconform.core.errors import causes, describe

_OWN = str(Path(__file__).parents[1])
_INSTALLED = (_OWN, "<", sysconfig.get_path("stdlib"), *site.getsitepackages())
_INNERMOST = 2


def is_users_code(file: str) -> bool:
    """As opposed to that of Python, of an installed package or of onnxconform."""
    return not file.startswith(_INSTALLED)


def with_origin(error: BaseException) -> str:
    """The root cause, its innermost frames, and before those the last one in the user's code."""
    *_, root = causes(error)
    frames = traceback.extract_tb(root.__traceback__)
    foreign = [frame for frame in frames if not frame.filename.startswith(_OWN)]
    shown = foreign[-_INNERMOST:]
    users = [frame for frame in foreign if is_users_code(frame.filename)]
    if users and users[-1] not in shown:
        shown.insert(0, users[-1])
    return "\n".join([describe(error), "".join(traceback.format_list(shown))]).rstrip()
