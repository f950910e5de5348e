"""Bringing a baseline into line with a run, while keeping what people wrote in it."""

from __future__ import annotations

import codecs
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Table

from onnxconform.baselines.boxes import TARGET_KEYS, boxes_of, spelt, targets_in
from onnxconform.baselines.case_sets import CaseSet, as_written, is_a_pattern
from onnxconform.baselines.document import entry_text, inline, joined, listed, split
from onnxconform.baselines.entries import FUZZ_CASES, PINS, UNEXPLAINED, Baseline, Entry
from onnxconform.baselines.patterns import pattern_for
from onnxconform.baselines.pins import pinned
from onnxconform.core.errors import UsageError
from onnxconform.core.files import FORMAT, read_text, replace_text, taking_turns
from onnxconform.core.packages import STACK, installed
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, KnownFailure, Verdict
from onnxconform.results.records import Record

_MOST_DELETIONS = 100
_NEW_FILE = "# Known failures. Say in each entry's reason what is wrong.\n"


class Changes(NamedTuple):
    """How many results a baseline gained and lost."""

    added: int
    removed: int


@dataclass
class _EntryDraft:
    """Results that fail in one way and for one reason, and are to be written as entries."""

    template: Mapping[str, Any]
    targets: defaultdict[str, set[Target]] = field(default_factory=lambda: defaultdict(set))


def read_for_recording(path: Path) -> Baseline:
    """Also refuses, before a run rather than after it, a file that cannot be edited safely."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file, so a baseline cannot be recorded in it")
    text = _text_or_new(path)
    baseline = Baseline.parse(text, path)
    try:
        head, blocks = split(text)
        editable = "known" not in head and all(len(block.document) == 1 for block in blocks)
    except TOMLKitError:
        editable = False
    if not editable:
        raise UsageError(f"{path}: to be recorded, it must end in nothing but [[known]] tables")
    return baseline


def record_baseline(
    path: Path, records: Sequence[Record], cases: Collection[str], packages: Sequence[str] = STACK
) -> Changes:
    """`records` are what the run covered, and `cases` all that it collected.

    `packages` are those whose versions decided the verdicts.
    """
    with taking_turns(path):
        return _record(path, records, cases, packages)


def _record(
    path: Path, records: Sequence[Record], cases: Collection[str], packages: Sequence[str]
) -> Changes:
    baseline = read_for_recording(path)
    head, blocks = split(_text_or_new(path))
    by_case: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.verdict is not Verdict.SKIPPED:
            by_case[record.case].append(record)
    unexplained = {
        record
        for record in itertools.chain(*by_case.values())
        if record.failed and not record.known
        if not any(entry.explains(record) for entry in baseline.entries_for(record.case))
    }
    covered, collected = _named_by_entry(baseline, by_case), _named_by_entry(baseline, cases)
    texts = []
    added, removed = len(unexplained), 0
    for entry, block in zip(baseline.entries, blocks, strict=True):
        table, own = block.table, {case: by_case[case] for case in covered[entry]}
        group, stale = _revised(entry, table, own, unexplained)
        removed += stale
        tables = _rewritten(entry, table, group, collected[entry]) if group.targets else [table]
        texts.append(block.text([pinned(each, entry.pins, own) for each in tables]))
    for group in _grouped(unexplained):
        own = {case: by_case[case] for case in group.targets}
        texts += [entry_text(pinned(table, {}, own)) for table in _tables(group)]
    head.setdefault("format", FORMAT)
    _set_versions(head, baseline, packages, only_these=bool(removed))
    _write_like(path, joined(head, texts))
    return Changes(added, removed)


def _text_or_new(path: Path) -> str:
    text = read_text(path, "the baseline") if path.exists() else ""
    return text if text.strip() else _NEW_FILE


def _write_like(path: Path, text: str) -> None:
    """With the file's own line ends and byte-order mark."""
    old = path.read_bytes() if path.exists() else b""
    if b"\r\n" in old:
        text = text.replace("\n", "\r\n")
    replace_text(path, f"\ufeff{text}" if old.startswith(codecs.BOM_UTF8) else text)


def _set_versions(
    document: Any, baseline: Baseline, packages: Sequence[str], *, only_these: bool
) -> None:
    now = installed(*packages)
    current = baseline.current_versions
    if any(now.items() <= versions.items() for versions in current):
        return
    # Entries that were dropped for these versions may still be needed on the earlier ones.
    kept = [] if only_these and not current else baseline.recorded_with
    now = {name: version for versions in (*current, now) for name, version in versions.items()}
    stacks = (*(versions for versions in kept if versions not in current), now)
    document["recorded_with"] = listed(map(inline, stacks)).multiline(True)


def _named_by_entry(baseline: Baseline, cases: Iterable[str]) -> Mapping[Entry, list[str]]:
    named: defaultdict[Entry, list[str]] = defaultdict(list)
    for case in cases:
        for entry in baseline.entries_for(case):
            named[entry].append(case)
    return named


def _revised(
    entry: Entry, table: Table, by_case: Mapping[str, list[Record]], unexplained: set[Record]
) -> tuple[_EntryDraft, int]:
    """The new targets of each case of the entry that gains or loses any; and how many are lost."""
    group = _EntryDraft({k: x for k, x in table.unwrap().items() if k not in ("cases", PINS)})
    lost = 0
    revisable = entry.strict and entry.fits_installed_versions
    for case in by_case if revisable else ():
        records = [r for r in by_case[case] if r.target.passes in entry.targets["passes"]]
        # How a wrong graph fails on another backend says nothing against its entry.
        records = [r for r in records if not (r.failed and entry.is_inherited_by(r.target))]
        covered = [record for record in records if entry.covers(record.target)]
        # A slow machine shows nothing against a failure that there was no time to reach.
        covered_in_time = (record for record in covered if record.verdict is not Verdict.TIMEOUT)
        stale = {record.target for record in covered_in_time if not entry.describes(record)}
        gained = {r for r in records if r in unexplained and entry.describes(r)}
        if stale or gained:
            lost += len(stale)
            unexplained -= gained
            targets = _listed_targets(entry, [record.target for record in covered or records])
            group.targets[case] = (targets - stale) | {record.target for record in gained}
    return group, lost


def _listed_targets(entry: Entry, seen: Sequence[Target]) -> set[Target]:
    """A field that the entry leaves open is taken to have the values that the run gave it."""
    values = {
        name: entry.targets.get(name) or {getattr(t, name) for t in seen} for name in TARGET_KEYS
    }
    return targets_in(values)


def _rewritten(
    entry: Entry, table: Table, group: _EntryDraft, cases: Collection[str]
) -> list[Table]:
    """The entry without the group's cases, then entries for what is left of those."""
    moved = group.targets.keys()
    patterns = CaseSet(
        written for written in entry.cases if is_a_pattern(written) and written[0] != "!"
    )
    spent = {written for case in moved for written in (as_written(case), *patterns.matching(case))}
    spent -= {pattern for case in cases if case not in moved for pattern in patterns.matching(case)}
    staying = [written for written in entry.cases if written not in spent]
    new = list(_tables(group))
    if any(not written.startswith("!") for written in staying):
        exceptions = [f"!{as_written(c)}" for c in sorted(moved) if {*patterns.matching(c)} - spent]
        _set_cases(table, [*staying, *exceptions])
        return [table, *new]
    if not new:
        return []
    # The first takes the old one's place, and so keeps its comments.
    _set_cases(table, list(new[0]["cases"]))
    for key in TARGET_KEYS.values():
        if key not in new[0]:
            table.pop(key, None)
        elif table.get(key) != new[0][key]:
            table[key] = new[0][key]
    return [table, *new[1:]]


def _set_cases(table: Any, cases: Sequence[str]) -> None:
    """Item by item, so that comments inside the list stay."""
    if isinstance(table["cases"], str):
        table["cases"] = _case_list(cases)
        return
    items, wanted = table["cases"], set(cases)
    # Each deletion goes through the whole list, so a long one without comments is written anew.
    if len(set(items) - wanted) > _MOST_DELETIONS and not _has_comments(items):
        table["cases"] = _case_list(cases)
        return
    for index in reversed(range(len(items))):
        if items[index] not in wanted:
            del items[index]
    present = set(items)
    items.extend([case for case in cases if case not in present])


def _has_comments(items: Any) -> bool:
    return bool(items.as_string().count("#") > sum(case.count("#") for case in items))


def _grouped(records: Iterable[Record]) -> list[_EntryDraft]:
    groups: dict[tuple[KnownFailure, str], _EntryDraft] = {}
    for record in sorted(records, key=lambda record: (record.case, record.target)):
        failure = KnownFailure(
            record.verdict, pattern_for(record.messages[0]), record.blame or Blame.UNKNOWN
        )
        template = {
            "verdict": failure.verdict.value,
            "blame": failure.blame.value,
            "error": tomlkit.string(failure.pattern, literal="'" not in failure.pattern),
            "reason": UNEXPLAINED,
        }
        # Wrong values all read alike, so they are one fault only within one test's variants.
        kin = record.case.partition("[")[0] if record.verdict is Verdict.MISMATCH else ""
        if record.case.startswith(FUZZ_CASES):
            # Its id says how it fails, and other programs with that cause have other messages.
            kin = record.case
            del template["error"]
        group = groups.setdefault((failure, kin), _EntryDraft(template))
        group.targets[record.case].add(record.target)
    return list(groups.values())


def _tables(group: _EntryDraft) -> Iterator[Table]:
    cases_by_box: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for case, targets in sorted(group.targets.items()):
        for box in boxes_of(targets):
            cases_by_box[tuple(box.items())].append(as_written(case))
    for box_items, cases in cases_by_box.items():
        table = tomlkit.table()
        table["cases"] = _case_list(cases)
        for name, values in box_items:
            if text := spelt(name, values):
                table[TARGET_KEYS[name]] = text
        for key, value in group.template.items():
            if key not in TARGET_KEYS.values():
                table[key] = inline(value) if isinstance(value, dict) else value
        yield table


def _case_list(cases: Sequence[str]) -> Any:
    return listed(cases).multiline(len(cases) > 1)
