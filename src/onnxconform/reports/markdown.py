"""The report as Markdown, short enough for a CI summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from onnxconform.core.errors import printable
from onnxconform.core.verdicts import Verdict
from onnxconform.reports import summary
from onnxconform.reports.causes import FailureGroup, by_cause, foremost
from onnxconform.reports.operators import OPERATOR_COLUMNS, gaps, operator_rows
from onnxconform.results.merged import MergedResults

_MOST_NEW_CAUSES, _MOST_KNOWN_CAUSES = 50, 10
_LONGEST_TEXT = 300


def markdown(run: MergedResults, *, by_operator: bool = False) -> str:
    counts = summary.verdicts_by_target(run.records)
    verdicts = [v for v in Verdict if any(v in tally for tally in counts.values())]
    rows = [(str(t), *(str(tally.get(v, "")) for v in verdicts)) for t, tally in counts.items()]
    sections = [
        "# ONNX conformance",
        summary.in_one_line(run.records),
        *map(_code, summary.work_of_passes(run.records)),
        *(f"**Warning:** {_code(warning)}" for warning in run.warnings),
        _table(("target", *verdicts), rows),
        _table(("operators", *summary.SCOREBOARD_COLUMNS), summary.scoreboard(run.records)),
        *_causes("New failures", by_cause(run.records, known=False), _MOST_NEW_CAUSES),
        *_causes("Known failures", by_cause(run.records, known=True), _MOST_KNOWN_CAUSES),
        *(_operators(run) if by_operator else ()),
        f"With {_code(run.stack)}",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A cell is a number, or else is set as code."""
    body = [[x if x.isdecimal() else _code(x).replace("|", r"\|") for x in row] for row in rows]
    columns = zip(*body, strict=True)
    rule = ["--:" if "".join(column).isdecimal() else "---" for column in columns]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *body)) if body else ""


def _causes(title: str, causes: Sequence[FailureGroup], most: int) -> Iterator[str]:
    shown, rest = foremost(causes, most)
    if causes:
        yield f"## {title} ({sum(len(cause.records) for cause in causes):,})"
        yield "\n".join(map(_item, shown))
    if rest:
        count = sum(len(cause.records) for cause in rest)
        yield f"And {count:,} more with {len(rest):,} other causes, which the HTML report has."


def _item(cause: FailureGroup) -> str:
    example = cause.example
    return (
        f"- **{len(cause.records):,} x {example.verdict}** (blame: {example.blame}): "
        f"{_code(cause.text)}; as in {_code(example.case)} on {_code(str(example.target))}"
    )


def _operators(run: MergedResults) -> Iterator[str]:
    yield "## Operators"
    table = _table(OPERATOR_COLUMNS, operator_rows(run.records))
    yield table or "None are recorded."
    for gap in gaps(run.records, run.translatable) if table else ():
        if gap.operators:
            yield f"{_code(gap.subject)} {gap.finding}: {', '.join(map(_code, gap.operators))}"


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention has any effect."""
    line = " ".join(printable(text).split())
    if len(line) > _LONGEST_TEXT:
        line = f"{line[:_LONGEST_TEXT]}..."
    ticks = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " if "`" in line else ""
    return f"{ticks}{padding}{line}{padding}{ticks}" if line else ""
