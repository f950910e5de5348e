"""Notes that differ only in a name, which are told as one."""

from __future__ import annotations

from collections.abc import Iterable


class NamedNote(str):
    parts: tuple[str, str, str]


def about(before: str, name: str, after: str = "") -> str:
    note = NamedNote(f"{before}{name}{after}")
    note.parts = before, name, after
    return note


def joined(notes: Iterable[str]) -> tuple[str, ...]:
    """Each once, in their order."""
    names: dict[tuple[str, str], dict[str, None]] = {}
    for note in notes:
        before, name, after = note.parts if isinstance(note, NamedNote) else (note, "", "")
        names.setdefault((before, after), {})[name] = None
    return tuple(f"{before}{', '.join(each)}{after}" for (before, after), each in names.items())
