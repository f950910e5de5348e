"""Verdicts by class and target, as text for a terminal."""

from __future__ import annotations

import io
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxconform.core.errors import printable
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Verdict
from onnxconform.reports.summary import SCOREBOARD_COLUMNS, scoreboard
from onnxconform.results.records import Record

_LEAST_WIDTH = 120
_MOST_FAILURES_LISTED = 25


def verdict_tables(records: Sequence[Record]) -> str:
    """By target and class; and after a sweep, its operators."""
    groups: defaultdict[Target, defaultdict[str, list[Record]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for record in records:
        groups[record.target][record.case.partition("[")[0].rpartition("::")[0]].append(record)
    rows = [
        (str(target) if index == 0 else "", topic, *_counts(by_topic[topic]))
        for target, by_topic in sorted(groups.items())
        for index, topic in enumerate(sorted(by_topic))
    ]
    tables = [plain_table(("target", "class", "pass", "skipped", "known", "new"), rows)]
    if operators := scoreboard(records):
        tables.append(plain_table(("operators", *SCOREBOARD_COLUMNS), operators))
    return "\n\n".join(tables)


def new_failures(records: Iterable[Record]) -> Iterator[str]:
    """By case id, and with wrong values first, since a long log would bury them."""
    new = [record for record in records if record.is_new]
    new.sort(key=lambda record: (record.verdict is not Verdict.MISMATCH, record.key))
    if new:
        yield "\nNew failures:"
    for record in new[:_MOST_FAILURES_LISTED]:
        yield f"  {record.verdict} (blame: {record.blame}): {record.case} on {record.target}"
    if left_out := len(new[_MOST_FAILURES_LISTED:]):
        yield f"  and {left_out:,} more"


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    rows = list(rows)
    # The first column has names, which are not to be broken.
    table.columns[0].no_wrap = all(len(row[0]) <= width // 2 for row in rows)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # As Text, so it is not markup.
    # An ASCII stream has rich draw the rule with hyphens, which every terminal and log can show.
    console = Console(file=io.TextIOWrapper(io.BytesIO(), "ascii"), width=width, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _counts(records: Sequence[Record]) -> tuple[str, ...]:
    verdicts = Counter(record.verdict for record in records)
    known = Counter(record.verdict for record in records if record.failed and record.known)
    new = Counter(record.verdict for record in records if record.is_new)
    stale = sum(record.stale for record in records)
    return (
        str(verdicts[Verdict.PASS]),
        str(verdicts[Verdict.SKIPPED] or ""),
        _list(known),
        ", ".join(filter(None, (_list(new), f"{stale} now passing" if stale else ""))),
    )


def _list(counts: Counter[Verdict]) -> str:
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
