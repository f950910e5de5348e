"""Writes silent-errors.md from the shipped baselines: `python docs/silent_errors.py`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from onnxconform.baselines.entries import Baseline, Entry, shipped_baselines
from onnxconform.core.target import Target, format_opsets
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.exporters.interface import resolve_exporter
from onnxconform.plugin.tiers import ARCHITECTURES

PAGE = Path(__file__).with_name("silent-errors.md")
REASON = re.compile(
    r"(?P<operator>.+?): (?P<condition>.+?)\. "
    r"(?P<example>[A-Z`].*) should be (?P<right>`.+?`), but is (?P<wrong>`.+`)\."
)
# The architectures have a page of their own. The others have no examples in PyTorch.
_LEFT_OUT = (ARCHITECTURES.name, "fuzz", "fuzz_rare", "nodes_of_onnx")
_RUNTIME = (Blame.RUNTIME, Blame.RUNTIME_OPTIMIZER)
_INTRODUCTION = """\
# What goes silently wrong

Each of these exports, loads and runs without an error, and gives a wrong result. The list is
generated from the [shipped baselines](ci.md#the-shipped-baselines) by
`docs/silent_errors.py`, and holds for {versions}.

Its opsets are those at which the suite shows the fault. A fault marked *optimizer* goes away with
that side's optimizations off: `do_constant_folding=False` for TorchScript, `optimize=False` for
dynamo, `ORT_DISABLE_ALL` for onnxruntime. The descriptions are model-written, and a test runs
every example. In an example, a list stands for a tensor. Tensors are inputs of the model, unless
they are marked `constant` or `parameter`, and `;` stands for a new line.
"""


def mismatches() -> list[tuple[Baseline, Entry]]:
    """What the page lists."""
    return [
        (baseline, entry)
        for baseline in shipped_baselines()
        if Path(baseline.source[0]).stem not in _LEFT_OUT
        for entry in baseline.entries
        if entry.failure.verdict is Verdict.MISMATCH
        if Target.backend in entry.targets.get("backend", [Target.backend])
    ]


def page() -> str:
    baselines, entries = zip(*mismatches(), strict=True)
    stacks = baselines[0].recorded_with
    versions = "; ".join(
        f"{name} {', '.join(dict.fromkeys(stack[name] for stack in stacks))}" for name in stacks[0]
    )
    of_exporters = [entry for entry in entries if not _is_of_the_runtime(entry)]
    sections = {
        "The TorchScript exporter": _rows(of_exporters, ["torchscript"]),
        "The dynamo exporter": _rows(of_exporters, ["dynamo"]),
        "ONNX itself, and onnxruntime on the CPU": _rows(
            [entry for entry in entries if entry not in of_exporters], ["torchscript", "dynamo"]
        ),
    }
    lines = [_INTRODUCTION.format(versions=versions)]
    for title, rows in sections.items():
        lines += [f"## {title}", "", "| Operator | Condition | Example | Right | Wrong | Opsets |"]
        lines += [
            "|---" * 6 + "|",
            *sorted(_distinct(rows), key=lambda row: row.lower().replace("`", "")),
            "",
        ]
    return "\n".join(lines)


def _distinct(rows: Iterator[str]) -> set[str]:
    """A row for one exporter adds nothing to the same row for both."""
    general = {row: re.sub(r", from \w+(?=[^|]*\|$)", "", row) for row in rows}
    return {row for row, for_both in general.items() if row == for_both or for_both not in general}


def _is_of_the_runtime(entry: Entry) -> bool:
    """Where ONNX leaves a result open or is itself wrong, the runtime decides it without blame."""
    blame = entry.failure.blame
    return blame in _RUNTIME or (blame is Blame.UNKNOWN and "backend" in entry.targets)


def _rows(entries: list[Entry], exporters: list[str]) -> Iterator[str]:
    for entry in entries:
        affected = [name for name in exporters if name in entry.targets.get("exporter", exporters)]
        if not affected:
            continue
        parts = REASON.fullmatch(entry.reason)
        if parts is None:
            raise ValueError(f"{entry.place}: write the reason like those of the other mismatches")
        opsets = {opset for name in affected for opset in resolve_exporter(name).opsets}
        listed = (
            format_opsets(opsets & entry.targets["opset"]) if "opset" in entry.targets else "any"
        )
        if len(affected) < len(exporters):
            listed += f", from {affected[0]}"
        listed += "".join(f", on {name} {allowed}" for name, allowed in entry.versions.items())
        cells = parts.groupdict() | {"opsets": listed}
        if entry.failure.blame in (Blame.OPTIMIZER, Blame.RUNTIME_OPTIMIZER):
            cells["condition"] += " (*optimizer*)"
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells.values()) + " |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
