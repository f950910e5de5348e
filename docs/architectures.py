"""Writes the scoreboard in architectures.md: `python docs/architectures.py`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onnxconform.baselines.entries import Entry, shipped_baselines
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Verdict
from onnxconform.plugin.tiers import ARCHITECTURES
from onnxconform.suite.architectures.architecture import Architecture, Family
from onnxconform.suite.architectures.catalog import CATALOG, GENERATORS

PAGE = Path(__file__).with_name("architectures.md")
GENERATED = re.compile(r"(?<=<!-- scoreboard -->\n).*(?=<!-- end of scoreboard -->)", re.S)
TARGETS = {"TorchScript": Target("torchscript", 20), "dynamo": Target("dynamo", 20)}
# Each `test_KIND` of TestArchitectures, with the rows that it has. A kind gets its own columns.
KINDS: dict[str, Sequence[Architecture]] = {"forward": CATALOG, "generation": GENERATORS}
[BASELINE] = (b for b in shipped_baselines() if Path(b.source[0]).stem == ARCHITECTURES.name)
_COLUMNS = {
    f"{exporter}, {kind}" if len(KINDS) > 1 else exporter: (kind, target)
    for kind in KINDS
    for exporter, target in TARGETS.items()
}


def page() -> str:
    [stack, *_] = BASELINE.recorded_with
    versions = ", ".join(f"{name} {version}" for name, version in stack.items())
    lines = ["", f"{len(CATALOG)} architectures, with {versions}.", "", *_totals()]
    for family in Family:
        rows = (_row(row) for row in CATALOG if row.family is family)
        header = ["Architecture", "Dynamic axes", *_COLUMNS, "Cause"]
        lines += [f"### {family}", "", *_table(header, sorted(rows))]
    return GENERATED.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text("utf-8"))


def _entry(row: Architecture, kind: str, target: Target) -> Entry | None:
    case = f"TestArchitectures::test_{kind}[{row.model_type}]"
    # Not `applies_to`, or the page would depend on what is installed here.
    return next((e for e in BASELINE.entries if e.names(case) and e.covers(target)), None)


def _verdict(row: Architecture, kind: str, target: Target) -> Verdict:
    entry = _entry(row, kind, target)
    return entry.failure.verdict if entry else Verdict.PASS


def _totals() -> Iterator[str]:
    counts = {
        title: Counter(_verdict(row, kind, target) for row in KINDS[kind])
        for title, (kind, target) in _COLUMNS.items()
    }
    seen = [verdict for verdict in Verdict if any(verdict in each for each in counts.values())]
    rows = ([title, *(str(count[verdict]) for verdict in seen)] for title, count in counts.items())
    return _table(["Exporter", *(f"`{verdict}`" for verdict in seen)], rows)


def _row(row: Architecture) -> list[str]:
    axes = dict.fromkeys(name for each in row.inputs for name in each.axes.values())
    verdicts, causes = [], {}
    for title, (kind, target) in _COLUMNS.items():
        if entry := _entry(row, kind, target):
            verdicts.append(f"**`{entry.failure.verdict}`**")
            causes.setdefault(entry.reason, []).append(title)
        else:
            verdicts.append("pass" if row in KINDS[kind] else "")
    cause = " ".join(
        f"*{' and '.join(titles)}:* {reason}" if len(causes) > 1 else reason
        for reason, titles in causes.items()
    )
    return [f"`{row.model_type}`", ", ".join(axes), *verdicts, cause]


def _table(header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    yield from (line(header), "|---" * len(header) + "|", *map(line, rows), "")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
