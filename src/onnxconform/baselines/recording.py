"""Bringing a baseline into line with a run, while keeping what people wrote in it."""

from __future__ import annotations

import codecs
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Table

from onnxconform.baselines.entries import (
    ENTRY_HEADER,
    FUZZ_CASES,
    TARGET_KEYS,
    UNEXPLAINED,
    USUAL_TARGETS,
    Baseline,
    Box,
    CaseSet,
    Entry,
    Pin,
    as_written,
    is_a_pattern,
)
from onnxconform.baselines.patterns import pattern_for
from onnxconform.core.errors import UsageError
from onnxconform.core.files import FORMAT, read_text, replace_text, taking_turns
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.packages import STACK, installed
from onnxconform.core.target import NO_OPSET, Target, format_opsets
from onnxconform.core.verdicts import AGAINST_THE_HOME_BACKEND, Blame, KnownFailure, Verdict
from onnxconform.results.records import Record

_MOST_DELETIONS = 100
_PINS = "fingerprints"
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
        if not any(_explains(entry, record) for entry in baseline.entries_for(record.case))
    }
    covered, collected = _named_by_entry(baseline, by_case), _named_by_entry(baseline, cases)
    texts = []
    added, removed = len(unexplained), 0
    for entry, block in zip(baseline.entries, blocks, strict=True):
        table, own = block.table, {case: by_case[case] for case in covered[entry]}
        group, stale = _revised(entry, table, own, unexplained)
        removed += stale
        tables = _rewritten(entry, table, group, collected[entry]) if group.targets else [table]
        texts.append(block.text([_pinned(each, entry.pins, own) for each in tables]))
    for group in _grouped(unexplained):
        own = {case: by_case[case] for case in group.targets}
        texts += [_entry_text(_pinned(table, {}, own)) for table in _tables(group)]
    head.setdefault("format", FORMAT)
    _set_versions(head, baseline, packages, only_these=bool(removed))
    parts = (text.strip("\n") for text in (tomlkit.dumps(head), *texts))
    _write_like(path, "\n\n".join(filter(None, parts)) + "\n")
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
    document["recorded_with"] = _listed(map(_inline, stacks)).multiline(True)


def _named_by_entry(baseline: Baseline, cases: Iterable[str]) -> Mapping[Entry, list[str]]:
    named: defaultdict[Entry, list[str]] = defaultdict(list)
    for case in cases:
        for entry in baseline.entries_for(case):
            named[entry].append(case)
    return named


def _explains(entry: Entry, record: Record) -> bool:
    return entry.applies_to(record.case, record.target) and _fails_as(entry, record)


def _fails_as(entry: Entry, record: Record) -> bool:
    if entry.is_inherited_by(record.target) and record.message.startswith(AGAINST_THE_HOME_BACKEND):
        return False
    return replace(entry.failure, fingerprint=entry.fingerprint(*record.key)).is_shown_by(record)


def _revised(
    entry: Entry, table: Table, by_case: Mapping[str, list[Record]], unexplained: set[Record]
) -> tuple[_EntryDraft, int]:
    """The new targets of each case of the entry that gains or loses any; and how many are lost."""
    group = _EntryDraft({k: x for k, x in table.unwrap().items() if k not in ("cases", _PINS)})
    lost = 0
    revisable = entry.strict and entry.fits_installed_versions
    for case in by_case if revisable else ():
        records = [r for r in by_case[case] if r.target.passes in entry.targets["passes"]]
        # How a wrong graph fails on another backend says nothing against its entry.
        records = [r for r in records if not (r.failed and entry.is_inherited_by(r.target))]
        covered = [record for record in records if entry.covers(record.target)]
        # A slow machine shows nothing against a failure that there was no time to reach.
        covered_in_time = (record for record in covered if record.verdict is not Verdict.TIMEOUT)
        stale = {record.target for record in covered_in_time if not _fails_as(entry, record)}
        gained = {r for r in records if r in unexplained and _fails_as(entry, r)}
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
    return _targets_in(values)


def _targets_in(box: Mapping[str, Collection[Any]]) -> set[Target]:
    return {Target(**dict(zip(box, row, strict=True))) for row in itertools.product(*box.values())}


def _pinned(
    table: Table, old: Mapping[str, Sequence[Pin]], by_case: Mapping[str, list[Record]]
) -> Table:
    """With the `old` fingerprints that are still its own, and the run's where it had none."""
    if table["verdict"] != Verdict.MISMATCH:
        return table
    entry, lines = Entry.parse(table.unwrap(), ""), list[dict[str, Any]]()
    for case in sorted({*old, *by_case}):
        kept = {t: pin.fingerprint for pin in old.get(case, ()) for t in _targets_in(pin.targets)}
        pins = {t: x for t, x in kept.items() if entry.names(case) and entry.covers(t)}
        for record in by_case.get(case, ()) if entry.strict else ():
            if record.fingerprint and _explains(entry, record) and not case.startswith(FUZZ_CASES):
                pins.setdefault(record.target, record.fingerprint)
        lines += _lines_for(case, pins)
    if lines != table.unwrap().get(_PINS, []):
        table.pop(_PINS, None)
        if lines:
            table[_PINS] = _listed(map(_inline, lines)).multiline(True)
    return table


def _lines_for(case: str, pins: Mapping[Target, Fingerprint]) -> Iterator[dict[str, Any]]:
    """Targets on which it goes wrong in the same way have one fingerprint."""
    groups: dict[Fingerprint, list[Target]] = {}
    for target, own in sorted(pins.items()):
        alike = (x for x in groups if not (own.departure_from(x) or x.departure_from(own)))
        groups.setdefault(next(alike, own), []).append(target)
    for fingerprint, targets in groups.items():
        for box in _boxes(targets):
            unusual = (name for name in box if box[name] != USUAL_TARGETS[name])
            where = {TARGET_KEYS[name]: _written(name, box[name]) for name in unusual}
            yield {"case": case, **where, **fingerprint.to_json()}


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
    listed, wanted = table["cases"], set(cases)
    # Each deletion goes through the whole list, so a long one without comments is written anew.
    if len(set(listed) - wanted) > _MOST_DELETIONS and not _has_comments(listed):
        table["cases"] = _case_list(cases)
        return
    for index in reversed(range(len(listed))):
        if listed[index] not in wanted:
            del listed[index]
    present = set(listed)
    listed.extend([case for case in cases if case not in present])


def _has_comments(listed: Any) -> bool:
    return bool(listed.as_string().count("#") > sum(case.count("#") for case in listed))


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
        for box in _boxes(targets):
            cases_by_box[tuple(box.items())].append(as_written(case))
    for box_items, cases in cases_by_box.items():
        table = tomlkit.table()
        table["cases"] = _case_list(cases)
        for name, values in box_items:
            if written := _written(name, values):
                table[TARGET_KEYS[name]] = written
        for key, value in group.template.items():
            if key not in TARGET_KEYS.values():
                table[key] = _inline(value) if isinstance(value, dict) else value
        yield table


def _boxes(targets: Iterable[Target]) -> list[Box]:
    """Few boxes that hold exactly these targets: merged along one field after another."""
    boxes = [{name: frozenset([getattr(t, name)]) for name in TARGET_KEYS} for t in sorted(targets)]
    for along in ("opset", "initializers", "provider", "backend", "exporter"):
        merged: dict[tuple[Any, ...], Box] = {}
        for box in boxes:
            rest = tuple(values for name, values in box.items() if name != along)
            merged.setdefault(rest, box)[along] |= box[along]
        boxes = list(merged.values())
    return boxes


def _written(name: str, values: frozenset[Any]) -> Any:
    if name == "opset":
        return format_opsets(values - {NO_OPSET})
    if name == "passes":
        [passes] = values
        return list(passes)
    return min(values) if len(values) == 1 else sorted(values)


def _case_list(cases: Sequence[str]) -> Any:
    return _listed(cases).multiline(len(cases) > 1)


def _listed(items: Iterable[Any]) -> Any:
    listed = tomlkit.array()
    listed.extend(items)
    return listed


def _inline(values: Mapping[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


@dataclass
class TextBlock:
    """One entry with the comments right above it, and the loose comments that follow it."""

    document: tomlkit.TOMLDocument
    trailer: str

    @property
    def table(self) -> Table:
        entries = self.document["known"]
        assert isinstance(entries, list)
        table: Table = entries[0]
        return table

    def text(self, tables: list[Table]) -> str:
        """With these in the place of its entry, which may be the first of them."""
        if tables and tables[0] is self.table:
            kept, tables = tomlkit.dumps(self.document), tables[1:]
        else:
            kept = ""
        return "\n".join(filter(None, [kept, *map(_entry_text, tables)])) + self.trailer


def _entry_text(table: Table) -> str:
    return f"[[known]]\n{table.as_string()}"


def split(text: str) -> tuple[tomlkit.TOMLDocument, list[TextBlock]]:
    """What comes before the first entry, and the entries."""
    lines = [f"{line}\n" for line in text.rstrip("\n").split("\n")]
    starts = [_with_comments(lines, n) for n, line in enumerate(lines) if ENTRY_HEADER.match(line)]
    blocks = []
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        last = max(n for n in range(start, end) if lines[n].strip()[:1] not in ("", "#"))
        document = tomlkit.parse("".join(lines[start : last + 1]))
        blocks.append(TextBlock(document, "".join(lines[last + 1 : end])))
    return tomlkit.parse("".join(lines[: starts[0]] if starts else lines)), blocks


def _with_comments(lines: list[str], start: int) -> int:
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start
