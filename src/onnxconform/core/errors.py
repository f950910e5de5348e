"""The exceptions that users meet, and how other people's exceptions are put into words."""

from __future__ import annotations

import difflib
import errno
import re
from collections.abc import Iterable, Iterator

from onnxconform.core.limits import LONGEST_MESSAGE

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_DESCRIPTION = 1500
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UsageError(ValueError):
    """A mistake of the caller's. It is never a verdict on an exporter or a runtime."""


class DiskFull(UsageError):
    """It ends a whole run, since every further check would fail for the same reason."""


class NotTransferable(UsageError):
    """The check can be run only in the caller's own process."""


class Unsupported(Exception):
    """Raised by an exporter or a backend to decline a model plainly."""


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    written = str(name).lower()
    longer = [choice for choice in by_lower_case if written and choice.startswith(written)]
    if nearest := difflib.get_close_matches(written, by_lower_case, n=1) or longer:
        return UsageError(f"unknown {kind} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?")
    if 0 < len(by_lower_case) <= 20:
        choices = ", ".join(by_lower_case.values())
        return UsageError(f"unknown {kind} {name!r}; choose from {choices}")
    return UsageError(f"unknown {kind} {name!r}")


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then whatever it was raised from, ending with the root cause."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__


def kind_of(error: BaseException) -> str:
    """The name of the root cause's type."""
    *_, root = causes(error)
    return type(root).__name__


def describe(error: BaseException) -> str:
    """The root cause as plain text: exporters bury it under pages of general advice."""
    *_, root = causes(error)
    text = shortened(printable(str(root)[:LONGEST_MESSAGE]).strip(), _LONGEST_DESCRIPTION)
    return f"{type(root).__name__}: {text}" if text else type(root).__name__


def printable(text: str) -> str:
    """`text` without anything that a terminal would obey."""
    plain = _COLOUR_CODE.sub("", text).encode(errors="backslashreplace").decode()
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", plain)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} ..."


def headline(text: str) -> str:
    return text.strip().partition("\n")[0]
