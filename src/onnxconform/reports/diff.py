"""What differs between two runs, or between two exporters, passes, backends or providers."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from onnxconform.baselines.patterns import pattern_for
from onnxconform.core.errors import UsageError, headline, printable, unknown_name
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.target import Target, format_opsets
from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.reports.movement import movements
from onnxconform.results.records import Key, Record

_LONGEST_REASON = 200
_MOST_MOVED, _MOST_OUTPUTS = 20, 3


class ChangeKind(StrEnum):
    REGRESSION = "Regressions"
    FIX = "Fixes"
    CHANGED = "Changed failures"
    VANISHED = "Vanished or now skipped"
    ADDED = "Failures that had not been checked"
    ACCURACY = "Accuracy has moved"


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    old: Record | None
    new: Record | None

    @property
    def record(self) -> Record:
        record = self.new or self.old
        assert record is not None
        return record


class _Aspect(NamedTuple):
    """A part of a target, by which two sets of results can be told apart."""

    fields: tuple[str, ...]
    name_of: Callable[[Target], str]

    def names_in(self, records: Iterable[Record]) -> list[str]:
        return sorted(set(map(self.name_of, {record.target for record in records})))


_BLANK = Target("", 0)
_AFTER_THE_EXPORT = (
    _Aspect(("passes",), lambda target: ",".join(target.passes) or "none"),
    _Aspect(("backend",), lambda target: target.backend),
    _Aspect(("provider",), lambda target: target.provider),
)
_ASPECTS = (
    _Aspect(("exporter",), lambda target: target.exporter),
    *_AFTER_THE_EXPORT,
    _Aspect(tuple(vars(_BLANK)), str),
)


def between_runs(old: Sequence[Record], new: Sequence[Record]) -> list[Change]:
    """Two runs that differ only in their passes, backend or provider are compared across that."""
    before, after = ({record.key: record for record in side} for side in (old, new))
    if before.keys().isdisjoint(after):
        for aspect in _AFTER_THE_EXPORT:
            old_names, new_names = aspect.names_in(old), aspect.names_in(new)
            if len(old_names) == len(new_names) == 1 and old_names != new_names:
                return between_targets(old, new, *old_names, *new_names)
    return _changes(before, after, same_wording=True)


def between_targets(
    old: Sequence[Record], new: Sequence[Record], old_name: str, new_name: str
) -> list[Change]:
    """Exporters are compared at the opsets that both ran; or, if each ran just one, at those."""
    aspect = _aspect_named(old, new, old_name, new_name)
    before = [record for record in old if aspect.name_of(record.target) == old_name]
    after = [record for record in new if aspect.name_of(record.target) == new_name]
    old_opsets, new_opsets = ({r.target.opset for r in side} for side in (before, after))
    one_each = len(old_opsets) == len(new_opsets) == 1
    blanks: dict[str, Any] = {name: getattr(_BLANK, name) for name in aspect.fields}
    blanks |= {"opset": 0} if one_each else {}

    def by_key(records: list[Record]) -> dict[Key, Record]:
        return {
            (r.case, dataclasses.replace(r.target, **blanks)): r
            for r in records
            if one_each or r.target.opset in old_opsets & new_opsets
        }

    return _changes(by_key(before), by_key(after), same_wording=False)


def as_text(changes: Sequence[Change]) -> str:
    sections = []
    for kind in ChangeKind:
        lines = _accuracy_lines if kind is ChangeKind.ACCURACY else _lines
        if of_kind := [change for change in changes if change.kind is kind]:
            sections.append("\n".join([f"{kind} ({len(of_kind)})", *lines(of_kind)]))
    return printable("\n\n".join(sections)) or "No result differs."


def _aspect_named(
    old: Sequence[Record], new: Sequence[Record], old_name: str, new_name: str
) -> _Aspect:
    for aspect in _ASPECTS:
        if old_name in aspect.names_in(old) and new_name in aspect.names_in(new):
            return aspect
    for name, records in ((old_name, old), (new_name, new)):
        if name not in (
            known := [each for aspect in _ASPECTS for each in aspect.names_in(records)]
        ):
            raise unknown_name("exporter, pass, backend or provider", name, known)
    raise UsageError(f"{old_name} and {new_name} are not of one kind, such as two backends")


def _changes(old: dict[Key, Record], new: dict[Key, Record], *, same_wording: bool) -> list[Change]:
    if old.keys().isdisjoint(new):
        raise UsageError(
            "the two have no case and target in common; to compare targets, give --from and --to"
        )
    pairs = [(old.get(key), new.get(key)) for key in sorted(old.keys() | new.keys())]
    changes = [Change(kind, *pair) for pair in pairs if (kind := _kind(*pair, same_wording))]
    return changes + [Change(ChangeKind.ACCURACY, *pair) for pair in pairs if movements(*pair)]


def _kind(old: Record | None, new: Record | None, same_wording: bool) -> ChangeKind | None:
    if old is None or old.verdict is Verdict.SKIPPED:
        return ChangeKind.ADDED if new and new.failed else None
    if new is None or new.verdict is Verdict.SKIPPED:
        return ChangeKind.VANISHED
    if not new.failed:
        return ChangeKind.FIX if old.failed else None
    # An error that has turned into wrong numbers, a crash or a hang is worse than it was.
    is_grave = new.verdict in (Verdict.MISMATCH, *DEATHS)
    if not old.failed or (is_grave and old.verdict is not new.verdict):
        return ChangeKind.REGRESSION
    reworded = same_wording and pattern_for(old.messages[0]) != pattern_for(new.messages[0])
    return ChangeKind.CHANGED if reworded or old.verdict is not new.verdict else None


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
                if EXAMPLE_PASSED in side.message:
                    reason += f" ({EXAMPLE_PASSED})"
                yield f"      {word} (blame: {side.blame}): {reason}"


def _accuracy_lines(changes: Sequence[Change]) -> Iterator[str]:
    """The largest losses first."""
    moved = [(change.record, movements(change.old, change.new)) for change in changes]
    moved.sort(key=lambda pair: pair[1][0].gain_db)
    for record, outputs in moved[:_MOST_MOVED]:
        yield f"  {_on_one_line(record.case)} on {_labels([record.target])}"
        yield from (f"      {_on_one_line(str(each))}" for each in outputs[:_MOST_OUTPUTS])
        if rest := outputs[_MOST_OUTPUTS:]:
            yield f"      and {len(rest)} more outputs"
    if len(moved) > _MOST_MOVED:
        yield f"  and {len(moved) - _MOST_MOVED:,} more, which lost less or gained"


def _labels(targets: Iterable[Target]) -> str:
    opsets: defaultdict[Target, list[int]] = defaultdict(list)
    for target in targets:
        opsets[dataclasses.replace(target, opset=0)].append(target.opset)
    labels = (target.label(format_opsets(these)) for target, these in opsets.items())
    return _on_one_line("; ".join(labels))


def _on_one_line(name: str) -> str:
    return name.replace("\n", r"\n")
