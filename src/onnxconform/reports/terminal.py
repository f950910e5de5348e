"""The tables and lines that end a run and make up `report`. Unless verbose, they fit a screen."""

from __future__ import annotations

import io
import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxconform.core.errors import printable
from onnxconform.core.target import Target, format_opsets
from onnxconform.core.verdicts import Verdict
from onnxconform.reports.causes import FailureGroup, by_cause, foremost
from onnxconform.reports.operators import OPERATOR_COLUMNS, gaps, operator_rows
from onnxconform.reports.summary import SCOREBOARD_COLUMNS, not_tested, scoreboard, work_of_passes
from onnxconform.results.records import Record

_LEAST_WIDTH = 120
_MOST_TARGETS_APART = 8
_BESIDE_NAMES = 100
_WIDTH = 120
_NEW_CAUSES, _KNOWN_CAUSES, _NOTES, _REMARKS = 26, 4, 3, 5


def _verdict_tables(records: Sequence[Record], *, by_class: bool) -> str:
    """By target, and perhaps by class; and after a sweep, its operators."""
    tables = [_by_class(records) if by_class else _by_target(records)]
    if operators := scoreboard(records):
        tables.append(plain_table(("operators", *SCOREBOARD_COLUMNS), operators))
    return "\n\n".join(tables)


def _by_target(records: Sequence[Record]) -> str:
    """Of many targets, those that differ only in their opset share a row."""
    are_many = len({record.target for record in records}) > _MOST_TARGETS_APART
    groups: defaultdict[Target, list[Record]] = defaultdict(list)
    for record in records:
        groups[replace(record.target, opset=0) if are_many else record.target].append(record)
    rows = []
    for target, own in sorted(groups.items()):
        passed, skipped, _, new = _counts(own)
        known = sum(record.failed and record.known for record in own)
        label = target.label(format_opsets(record.target.opset for record in own))
        rows.append((label, passed, skipped, str(known or ""), new))
    return plain_table(("target", "pass", "skipped", "known", "new"), rows)


def _by_class(records: Sequence[Record]) -> str:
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
    return plain_table(("target", "class", "pass", "skipped", "known", "new"), rows)


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, names: int = 1) -> str:
    """The first columns have `names`, which are not broken unless they are very long."""
    table, rows = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False), list(rows)
    of_names = sum(max((len(row[n]) for row in rows), default=0) for n in range(names))
    is_unbroken = of_names <= _LEAST_WIDTH
    least = max(_LEAST_WIDTH, of_names + _BESIDE_NAMES if is_unbroken else 0)
    width = max(shutil.get_terminal_size().columns, least)
    for position, heading in enumerate(headings):
        table.add_column(heading, overflow="fold", no_wrap=is_unbroken and position < names)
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


def verdicts_and_causes(records: Sequence[Record], *, verbose: bool) -> Iterator[str]:
    shows_where = len({(record.target.backend, record.target.provider) for record in records}) > 1
    yield _verdict_tables(records, by_class=verbose)
    yield from (f"\n{line}" for line in (*not_tested(records), *work_of_passes(records)))
    if new := by_cause(records, known=False):
        yield "\nNew failures:"
        yield from _causes(new, None if verbose else _NEW_CAUSES, shows_where)
    if known := by_cause(records, known=True):
        yield "\nKnown failures:"
        yield from _causes(known, None if verbose else _KNOWN_CAUSES, shows_where)


def commonest_notes(records: Sequence[Record]) -> Iterator[str]:
    cases_by_note: defaultdict[str, list[str]] = defaultdict(list)
    for record in records:
        for note in record.message.splitlines() if record.verdict is Verdict.PASS else ():
            cases_by_note[note].append(record.case)
    commonest = sorted(cases_by_note.items(), key=lambda pair: -len(pair[1]))
    if commonest:
        yield (
            "\nNotes on passes (the commonest):"
            if len(commonest) > _NOTES
            else "\nNotes on passes:"
        )
    for note, cases in commonest[:_NOTES]:
        yield f"{len(cases):6} x {textwrap.shorten(note, _WIDTH)}; as in {min(cases)}"


def some_of(remarks: Sequence[str], *, verbose: bool) -> list[str]:
    if verbose or len(remarks) <= _REMARKS + 1:
        return list(remarks)
    return [*remarks[:_REMARKS], f"and {len(remarks) - _REMARKS:,} more, which -v lists"]


def operator_table(
    records: Sequence[Record], translatable: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    if not (rows := list(operator_rows(records))):
        yield "These results record no operators."
        return
    yield plain_table(OPERATOR_COLUMNS, rows, names=2)
    for subject, finding, names in gaps(records, translatable):
        yield f"\n{subject} {finding}{':' if names else '.'}"
        yield from textwrap.wrap(
            ", ".join(names), _WIDTH, initial_indent="  ", subsequent_indent="  "
        )


def _causes(causes: Sequence[FailureGroup], most: int | None, shows_where: bool) -> Iterator[str]:
    shown, rest = foremost(causes, most or len(causes))
    for cause in shown:
        example, text = cause.example, " ".join(cause.text.split())
        if len(text) > _WIDTH:  # The root cause is often at the end.
            text = f"{text[: _WIDTH // 2]} ... {text[-_WIDTH // 2 :]}"
        target = example.target if shows_where else example.target.at_home
        line = f"{len(cause.records):6} x {example.verdict} (blame: {example.blame}): {text}"
        yield f"{line.rstrip(': ')}; as in {example.case} on {target}".replace("\n", r"\n")
    if rest:
        count = sum(len(cause.records) for cause in rest)
        yield f"{count:6} with {len(rest):,} other causes, which -v lists"
