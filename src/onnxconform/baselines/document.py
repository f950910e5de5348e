"""A baseline's text as TOML that can be edited without losing a comment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.items import Table

from onnxconform.baselines.entries import ENTRY_HEADER


@dataclass
class TextBlock:
    """One entry with the comments right above it, and the loose comments that follow it."""

    document: tomlkit.TOMLDocument
    trailer: str

    @property
    def table(self) -> Table:
        entries = self.document["known"]
        assert isinstance(entries, list)
        table: Table = entries[0]
        return table

    def text(self, tables: list[Table]) -> str:
        """With these in the place of its entry, which may be the first of them."""
        if tables and tables[0] is self.table:
            kept, tables = tomlkit.dumps(self.document), tables[1:]
        else:
            kept = ""
        return "\n".join(filter(None, [kept, *map(entry_text, tables)])) + self.trailer


def split(text: str) -> tuple[tomlkit.TOMLDocument, list[TextBlock]]:
    """What comes before the first entry, and the entries."""
    lines = [f"{line}\n" for line in text.rstrip("\n").split("\n")]
    starts = [_with_comments(lines, n) for n, line in enumerate(lines) if ENTRY_HEADER.match(line)]
    blocks = []
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        last = max(n for n in range(start, end) if lines[n].strip()[:1] not in ("", "#"))
        document = tomlkit.parse("".join(lines[start : last + 1]))
        blocks.append(TextBlock(document, "".join(lines[last + 1 : end])))
    return tomlkit.parse("".join(lines[: starts[0]] if starts else lines)), blocks


def _with_comments(lines: list[str], start: int) -> int:
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start


def entry_text(table: Table) -> str:
    return f"[[known]]\n{table.as_string()}"


def listed(items: Iterable[Any]) -> Any:
    array = tomlkit.array()
    array.extend(items)
    return array


def inline(values: Mapping[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def joined(head: tomlkit.TOMLDocument, entries: Iterable[str]) -> str:
    parts = (text.strip("\n") for text in (tomlkit.dumps(head), *entries))
    return "\n\n".join(filter(None, parts)) + "\n"
