"""The report as Markdown, short enough for a CI summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from onnxconform.core.errors import headline, printable
from onnxconform.core.verdicts import Verdict
from onnxconform.reports import summary
from onnxconform.reports.merging import Run
from onnxconform.results.records import Record

_MOST_CASES_LISTED = 50
_MOST_TARGETS_NAMED = 4
_LONGEST_TEXT = 300


def markdown(run: Run) -> str:
    counts = summary.verdicts_by_target(run.records)
    verdicts = [v for v in Verdict if any(v in tally for tally in counts.values())]
    rows = [(str(t), *(str(tally.get(v, "")) for v in verdicts)) for t, tally in counts.items()]
    others = (r for r in run.records if r.is_new and r.verdict is not Verdict.MISMATCH)
    sections = [
        "# ONNX conformance",
        summary.in_one_line(run.records),
        *(f"**Warning:** {_code(warning)}" for warning in run.warnings),
        _table(("target", *verdicts), rows),
        _table(("operators", *summary.SCOREBOARD_COLUMNS), summary.scoreboard(run.records)),
        *_cases("Silently wrong", summary.silently_wrong(run.records)),
        *_cases("Other new failures", summary.by_case(others)),
        f"With {_code(run.stack)}",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first cell of each row is a name, and the others are numbers."""
    body = [(_code(name).replace("|", r"\|"), *numbers) for name, *numbers in rows]
    rule = ("---", *["--:"] * (len(headings) - 1))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *body)) if body else ""


def _cases(title: str, groups: Sequence[Sequence[Record]]) -> Iterator[str]:
    if groups:
        yield f"## {title} ({len(groups):,})"
        yield "\n".join(map(_item, groups[:_MOST_CASES_LISTED]))
    if left_out := len(groups[_MOST_CASES_LISTED:]):
        yield f"And {left_out:,} more, which the HTML report has."


def _item(group: Sequence[Record]) -> str:
    shown = next((record for record in group if record.is_new), group[0])
    alike = [
        r
        for r in group
        if (r.verdict, r.blame, r.known) == (shown.verdict, shown.blame, shown.known)
    ]
    targets = ", ".join(_code(str(record.target)) for record in alike[:_MOST_TARGETS_NAMED])
    if others := len(group) - len(alike[:_MOST_TARGETS_NAMED]):
        targets += f" (it fails on {others} more)"
    standing = f"{'known' if shown.known else '**new**'} {shown.verdict}, blame: {shown.blame}"
    return f"- {_code(shown.case)} on {targets}: {standing}. {_code(headline(shown.message))}"


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention has any effect."""
    line = " ".join(printable(text).split())
    line = line[:_LONGEST_TEXT] + "..." * (len(line) > _LONGEST_TEXT)
    ticks = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " * ("`" in line)
    return f"{ticks}{padding}{line}{padding}{ticks}" if line else ""
