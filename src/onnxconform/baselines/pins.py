"""Writing the fingerprints of a run's mismatches into their entries.

As a program, it does that for the shipped baselines, from results files.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tomlkit.items import Table

from onnxconform.baselines.boxes import TARGET_KEYS, USUAL_TARGETS, boxes_of, spelt, targets_in
from onnxconform.baselines.document import inline, joined, listed, split
from onnxconform.baselines.entries import FUZZ_CASES, PINS, Entry, Pin, shipped_baselines
from onnxconform.core.files import replace_text
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Verdict
from onnxconform.results.journal import ResultsFile
from onnxconform.results.records import Record


def pinned(
    table: Table, old: Mapping[str, Sequence[Pin]], by_case: Mapping[str, list[Record]]
) -> Table:
    """With the `old` fingerprints that are still its own, and the run's where it had none."""
    if table["verdict"] != Verdict.MISMATCH:
        return table
    entry, lines = Entry.parse(table.unwrap(), ""), list[dict[str, Any]]()
    for case in sorted(filter(entry.names, {*old, *by_case})):
        kept = {t: pin.fingerprint for pin in old.get(case, ()) for t in targets_in(pin.targets)}
        pins = {t: x for t, x in kept.items() if entry.covers(t)}
        for record in by_case.get(case, ()) if entry.strict else ():
            if record.fingerprint and entry.explains(record) and not case.startswith(FUZZ_CASES):
                pins.setdefault(record.target, record.fingerprint)
        lines += _lines_for(case, pins)
    if lines != table.unwrap().get(PINS, []):
        table.pop(PINS, None)
        if lines:
            table[PINS] = listed(map(inline, lines)).multiline(True)
    return table


def _lines_for(case: str, pins: Mapping[Target, Fingerprint]) -> Iterator[dict[str, Any]]:
    """Targets on which it goes wrong in the same way have one fingerprint."""
    groups: dict[Fingerprint, list[Target]] = {}
    for target, own in sorted(pins.items()):
        alike = (x for x in groups if not (own.departure_from(x) or x.departure_from(own)))
        groups.setdefault(next(alike, own), []).append(target)
    for fingerprint, targets in groups.items():
        for box in boxes_of(targets):
            unusual = (name for name in box if box[name] != USUAL_TARGETS[name])
            where = {TARGET_KEYS[name]: spelt(name, box[name]) for name in unusual}
            yield {"case": case, **where, **fingerprint.to_json()}


def pin_shipped(records: Iterable[Record]) -> None:
    by_case: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.fingerprint:
            by_case[record.case].append(record)
    for baseline in shipped_baselines():
        path, text = baseline.source
        head, blocks = split(text)
        pairs = zip(blocks, baseline.entries, strict=True)
        texts = [block.text([pinned(block.table, entry.pins, by_case)]) for block, entry in pairs]
        replace_text(Path(path), joined(head, texts))


if __name__ == "__main__":
    runs = (run for path in sys.argv[1:] for run in ResultsFile.read_all(Path(path)))
    pin_shipped(record for run in runs for record in run.records)
