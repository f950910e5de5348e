"""The report as one page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2

from onnxconform.core.errors import printable
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.reports import summary
from onnxconform.reports.causes import FailureGroup, by_cause, foremost
from onnxconform.reports.operators import by_operator, gaps
from onnxconform.results.merged import MergedResults
from onnxconform.results.records import Record

_SOURCES = Path(__file__).with_name("page")
_MOST_CAUSES_IN_VIEW = 12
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
    Verdict.INCONCLUSIVE: "?",
    Verdict.CRASH: "C",
    Verdict.TIMEOUT: "T",
    Verdict.WRONG_STRUCTURE: "S",
    Verdict.SKIPPED: "\N{EN DASH}",
}


def page(run: MergedResults) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"printable": lambda text: printable(str(text))}
    template, style, script = (
        (_SOURCES / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    shares = summary.verdicts_by_standing(run.records)
    new, known = (
        list(chain(*foremost(by_cause(run.records, known=is_known), _MOST_CAUSES_IN_VIEW)))
        for is_known in (False, True)
    )
    return environment.from_string(template).render(
        run=run,
        in_one_line=summary.in_one_line(run.records),
        shares=shares,
        scoreboard_columns=summary.SCOREBOARD_COLUMNS,
        scoreboard=summary.scoreboard(run.records),
        new=new,
        known=known,
        most_causes=_MOST_CAUSES_IN_VIEW,
        operators=by_operator(run.records),
        gaps=gaps(run.records, run.translatable),
        signs=_SIGNS,
        verdicts=[verdict for verdict in Verdict if any(r.verdict is verdict for r in run.records)],
        blames=[blame for blame in Blame if any(r.blame is blame for r in run.records)],
        data=_compact(run.records, list(shares), [*new, *known]),
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _compact(
    records: Sequence[Record], targets: Sequence[Target], causes: Sequence[FailureGroup]
) -> dict[str, Any]:
    """Each text is held once, since most messages recur on every target."""
    columns = {target: number for number, target in enumerate(targets)}
    cause_of = {r.key: number for number, cause in enumerate(causes, 1) for r in cause.records}
    numbers: dict[str, int] = {}

    def number_of(text: str) -> int:
        return numbers.setdefault(text, len(numbers))

    def cell(record: Record) -> list[int]:
        reason = record.reason and f"known: {record.reason}\n\n"
        texts = (record.verdict, record.blame or "", reason + record.message, record.repeat)
        place = (columns[record.target], int(record.known), cause_of.get(record.key, 0))
        return [*place, *map(number_of, (*texts, " ".join(record.operators)))]

    rows = [
        [printable(group[0].case), list(map(cell, group))] for group in summary.by_case(records)
    ]
    texts, names = list(map(printable, numbers)), [printable(str(target)) for target in targets]
    return {"targets": names, "signs": _SIGNS, "texts": texts, "rows": rows}
