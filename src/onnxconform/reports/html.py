"""The report as one page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from onnxconform.core.errors import headline, printable
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.reports import summary
from onnxconform.reports.merging import Run
from onnxconform.results.records import Record

_SOURCES = Path(__file__).with_name("page")
_MOST_WRONG_LISTED = 12
# Each verdict has a sign of its own, so that colour is never needed.
_SIGNS = {
    Verdict.PASS: "\N{CHECK MARK}",
    Verdict.UNSUPPORTED: "U",
    Verdict.EXPORT_ERROR: "E",
    Verdict.IGNORED_REQUEST: "R",
    Verdict.INVALID_MODEL: "I",
    Verdict.NO_KERNEL: "K",
    Verdict.RUNTIME_ERROR: "X",
    Verdict.MISMATCH: "\N{NOT EQUAL TO}",
    Verdict.CRASH: "C",
    Verdict.TIMEOUT: "T",
    Verdict.WRONG_STRUCTURE: "S",
    Verdict.SKIPPED: "\N{EN DASH}",
}


def page(run: Run) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"headline": headline, "printable": lambda text: printable(str(text))}
    template, style, script = (
        (_SOURCES / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    counts = summary.verdicts_by_target(run.records)
    wrong = summary.silently_wrong(run.records)
    return environment.from_string(template).render(
        run=run,
        in_one_line=summary.in_one_line(run.records),
        counts=counts,
        scoreboard_columns=summary.SCOREBOARD_COLUMNS,
        scoreboard=summary.scoreboard(run.records),
        wrong=wrong[:_MOST_WRONG_LISTED],
        wrong_count=len(wrong),
        signs=_SIGNS,
        verdicts=[verdict for verdict in Verdict if any(verdict in c for c in counts.values())],
        blames=[blame for blame in Blame if any(r.blame is blame for r in run.records)],
        data=_compact(run.records, list(counts)),
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _compact(records: Sequence[Record], targets: Sequence[Target]) -> dict[str, Any]:
    """Each text is held once, since most messages recur on every target."""
    columns = {target: number for number, target in enumerate(targets)}
    numbers: dict[str, int] = {}

    def number_of(text: str) -> int:
        return numbers.setdefault(text, len(numbers))

    def cell(record: Record) -> list[int]:
        texts = (record.verdict, record.blame or "", record.message, record.repeat)
        return [columns[record.target], int(record.known), *map(number_of, texts)]

    rows = [
        [printable(group[0].case), list(map(cell, group))] for group in summary.by_case(records)
    ]
    texts, names = list(map(printable, numbers)), [printable(str(target)) for target in targets]
    return {"targets": names, "signs": _SIGNS, "texts": texts, "rows": rows}
