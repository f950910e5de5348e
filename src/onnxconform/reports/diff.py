"""What differs between two runs, or between two exporters."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from onnxconform.core.errors import UsageError, headline, printable, unknown_name
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.target import Target, format_opsets
from onnxconform.core.verdicts import Verdict
from onnxconform.results.patterns import pattern_for
from onnxconform.results.records import Key, Record

_LONGEST_REASON = 200


class Kind(StrEnum):
    REGRESSION = "Regressions"
    FIX = "Fixes"
    CHANGED = "Changed failures"
    VANISHED = "Vanished or now skipped"
    ADDED = "Failures that had not been checked"


@dataclass(frozen=True)
class Change:
    kind: Kind
    old: Record | None
    new: Record | None

    @property
    def record(self) -> Record:
        record = self.new or self.old
        assert record is not None
        return record


def between_runs(old: Iterable[Record], new: Iterable[Record]) -> list[Change]:
    return _changes({r.key: r for r in old}, {r.key: r for r in new}, same_wording=True)


def between_exporters(
    old: Sequence[Record], new: Sequence[Record], old_name: str, new_name: str
) -> list[Change]:
    """At the opsets that both ran; or, if each ran just one, at those."""
    before, after = _of_exporter(old, old_name), _of_exporter(new, new_name)
    old_opsets, new_opsets = ({r.target.opset for r in side} for side in (before, after))
    one_each = len(old_opsets) == len(new_opsets) == 1

    def by_key(records: list[Record]) -> dict[Key, Record]:
        return {
            (
                r.case,
                dataclasses.replace(r.target, exporter="", opset=0 if one_each else r.target.opset),
            ): r
            for r in records
            if one_each or r.target.opset in old_opsets & new_opsets
        }

    return _changes(by_key(before), by_key(after), same_wording=False)


def as_text(changes: Sequence[Change]) -> str:
    sections = [
        "\n".join([f"{kind} ({len(of_kind)})", *_lines(of_kind)])
        for kind in Kind
        if (of_kind := [change for change in changes if change.kind is kind])
    ]
    return printable("\n\n".join(sections)) or "No result differs."


def _of_exporter(records: Sequence[Record], name: str) -> list[Record]:
    if own := [record for record in records if record.target.exporter == name]:
        return own
    raise unknown_name("exporter", name, sorted({record.target.exporter for record in records}))


def _changes(old: dict[Key, Record], new: dict[Key, Record], *, same_wording: bool) -> list[Change]:
    if old.keys().isdisjoint(new):
        raise UsageError(
            "the two have no case and target in common; to compare exporters, give --from and --to"
        )
    pairs = ((old.get(key), new.get(key)) for key in sorted(old.keys() | new.keys()))
    return [Change(kind, *pair) for pair in pairs if (kind := _kind(*pair, same_wording))]


def _kind(old: Record | None, new: Record | None, same_wording: bool) -> Kind | None:
    if old is None or old.verdict is Verdict.SKIPPED:
        return Kind.ADDED if new and new.failed else None
    if new is None or new.verdict is Verdict.SKIPPED:
        return Kind.VANISHED
    if not new.failed:
        return Kind.FIX if old.failed else None
    # An error that has turned into wrong numbers is worse than it was.
    if not old.failed or (new.verdict is Verdict.MISMATCH and old.verdict is not new.verdict):
        return Kind.REGRESSION
    reworded = same_wording and pattern_for(old.message) != pattern_for(new.message)
    return Kind.CHANGED if reworded or old.verdict is not new.verdict else None


def _lines(changes: Sequence[Change]) -> Iterator[str]:
    """One entry for a case that changed in the same way on several targets."""
    groups: defaultdict[tuple[str, str], list[Change]] = defaultdict(list)
    for change in changes:
        steps = " -> ".join(side.verdict if side else "absent" for side in (change.old, change.new))
        groups[change.record.case, steps].append(change)
    for (case, steps), group in groups.items():
        yield f"  {_on_one_line(case)}: {steps} on {_labels(c.record.target for c in group)}"
        for word, side in (("was", group[0].old), ("now", group[0].new)):
            if side and side.failed:
                reason = headline(side.message)[:_LONGEST_REASON]
                reason += f" ({EXAMPLE_PASSED})" * (EXAMPLE_PASSED in side.message)
                yield f"      {word} (blame: {side.blame}): {reason}"


def _labels(targets: Iterable[Target]) -> str:
    opsets: defaultdict[Target, list[int]] = defaultdict(list)
    for target in targets:
        opsets[dataclasses.replace(target, opset=0)].append(target.opset)
    labels = (target.label(format_opsets(these)) for target, these in opsets.items())
    return _on_one_line("; ".join(labels))


def _on_one_line(name: str) -> str:
    return name.replace("\n", r"\n")
