"""A baseline: a TOML file whose entries say which cases and targets fail, how, and why."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from onnxconform.backends.request import short_name
from onnxconform.baselines.boxes import TARGET_KEYS, USUAL_TARGETS, Box, holds
from onnxconform.baselines.case_sets import CaseSet
from onnxconform.core.errors import UsageError, describe, unknown_name
from onnxconform.core.files import TOO_DEEP, read_text, require_readable_format
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.limits import DEEPEST_NESTING
from onnxconform.core.packages import installed
from onnxconform.core.target import INITIALIZER_STYLES, Target, parse_opsets
from onnxconform.core.verdicts import (
    AGAINST_THE_HOME_BACKEND,
    FOUND_BY_RUNNING,
    Blame,
    KnownFailure,
    Verdict,
)
from onnxconform.results.records import Record

E = TypeVar("E", bound=StrEnum)
UNEXPLAINED = "Not explained yet: say here what is wrong."
FUZZ_CASES = "Fuzz::"
"""How the id of a finding starts. No run collects such a case."""
PINS = "fingerprints"
_KEYS = (
    "cases",
    *TARGET_KEYS.values(),
    "verdict",
    "blame",
    "error",
    "reason",
    "versions",
    "strict",
    "when",
    PINS,
)
_TRAIT = re.compile(r"(!?)(\w+(?:\.\w+)*)(?:([=<>])([^=<>\s]+))?")
_SHIPPED = Path(__file__).with_name("shipped")
_FILE_KEYS = ("format", "recorded_with", "known")
_PART_OF_A_KEY = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_PART_OF_A_KEY}){{{DEEPEST_NESTING}}}")
ENTRY_HEADER = re.compile(r"\s*\[\[\s*known\s*\]\]")


class EntryError(UsageError):
    """A mistake in an entry, at this key."""

    def __init__(self, key: str, problem: object) -> None:
        super().__init__(str(problem))
        self.key = key


class Trait(NamedTuple):
    """Something that may hold for a call, as `!input.dtype=float16,float32`."""

    is_denied: bool
    path: Sequence[str]
    relation: str
    values: Sequence[str]


class Pin(NamedTuple):
    """The fingerprint that one case had on some targets."""

    targets: Box
    fingerprint: Fingerprint


@dataclass(frozen=True, eq=False)
class Entry:
    cases: tuple[str, ...]
    """Case ids, in which `*` stands for any text. One that starts with `!` is an exception."""
    targets: Box
    """For each field of a target that the entry restricts, the values that it applies to."""
    failure: KnownFailure
    reason: str
    versions: Mapping[str, SpecifierSet]
    strict: bool
    """Whether its cases must fail in this way, or only may."""
    place: str
    """File and line."""
    when: Sequence[Sequence[Trait]] = ()
    """How to know the fault in any model: one trait of each of these must hold."""
    pins: Mapping[str, Sequence[Pin]] = field(default_factory=dict)
    """By case."""

    @classmethod
    def parse(cls, table: Mapping[str, Any], place: str) -> Entry:
        for key in table:
            if key not in _KEYS:
                raise EntryError(key, unknown_name("key", key, _KEYS))
        for key in ("cases", "verdict", "reason"):
            if not table.get(key) or not str(table[key]).strip():
                raise EntryError(key, f"an entry needs its {key}")
        verdict = _member(Verdict, table, "verdict")
        if verdict is Verdict.SKIPPED:
            raise EntryError("verdict", f"{verdict.value!r} is not a failure")
        blame = _member(Blame, table, "blame") if "blame" in table else Blame.UNKNOWN
        targets = _box(table)
        if not isinstance(strict := table.get("strict", True), bool):
            raise EntryError("strict", f"strict must be true or false, not {strict!r}")
        failure = KnownFailure(verdict, _pattern(table), blame)
        cases, reason = _texts(table, "cases"), _text(table, "reason")
        versions, when = _versions(table), _when(table)
        return cls(cases, targets, failure, reason, versions, strict, place, when, _pins(table))

    def names(self, case: str) -> bool:
        return case in self._wanted and not self.excepts(case)

    def excepts(self, case: str) -> bool:
        return case in self._excepted

    @functools.cached_property
    def _wanted(self) -> CaseSet:
        return CaseSet(case for case in self.cases if not case.startswith("!"))

    @functools.cached_property
    def _excepted(self) -> CaseSet:
        return CaseSet(case[1:] for case in self.cases if case.startswith("!"))

    def covers(self, target: Target) -> bool:
        return holds(self.targets, target)

    def fingerprint(self, case: str, target: Target) -> Fingerprint | None:
        pins = self.pins.get(case, ())
        return next((pin.fingerprint for pin in pins if holds(pin.targets, target)), None)

    @functools.cached_property
    def fits_installed_versions(self) -> bool:
        return all(
            (version := installed(package).get(package))
            and allowed.contains(version, prereleases=True)
            for package, allowed in self.versions.items()
        )

    @property
    def blames_the_graph(self) -> bool:
        return self.failure.blame in (Blame.EXPORTER, Blame.OPTIMIZER)

    @property
    def shows_in_a_run(self) -> bool:
        return self.failure.verdict in (*FOUND_BY_RUNNING, Verdict.INVALID_MODEL)

    def is_inherited_by(self, target: Target) -> bool:
        """Whether it is about a wrong export, which the target's other backend is merely given."""
        is_open = self.targets.keys().isdisjoint(("backend", "provider")) and not target.passes
        return (
            is_open and self.blames_the_graph and self.shows_in_a_run and target != target.at_home
        )

    def applies_to(self, case: str, target: Target) -> bool:
        return self.names(case) and self.covers(target) and self.fits_installed_versions

    def explains(self, record: Record) -> bool:
        return self.applies_to(*record.key) and self.describes(record)

    def describes(self, record: Record) -> bool:
        """Whether that has failed in this way, whatever its case and target."""
        is_new = record.message.startswith(AGAINST_THE_HOME_BACKEND)
        if is_new and self.is_inherited_by(record.target):
            return False
        return replace(self.failure, fingerprint=self.fingerprint(*record.key)).is_shown_by(record)


def _text(table: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := table.get(key, ""), str):
        raise EntryError(key, f"{key} must be text, not {value!r}")
    return value


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    values = [table[key]] if isinstance(table[key], str) else table[key]
    if not isinstance(values, Sequence) or not all(isinstance(value, str) for value in values):
        raise EntryError(key, f"{key} must be text or a list of texts, not {table[key]!r}")
    return tuple(values)


def _member(kind: type[E], table: Mapping[str, Any], key: str) -> E:
    if (name := _text(table, key)) not in list(kind):
        raise EntryError(key, unknown_name(key, name, [member.value for member in kind]))
    return kind(name)


def _pattern(table: Mapping[str, Any]) -> str:
    try:
        return re.compile(_text(table, "error")).pattern
    except re.error as error:
        raise EntryError("error", f"error is not a regular expression: {error}") from error


def _box(table: Mapping[str, Any]) -> Box:
    given = {name: _target_values(table, key) for name, key in TARGET_KEYS.items() if key in table}
    return {"passes": frozenset([()])} | given


def _pins(table: Mapping[str, Any]) -> dict[str, list[Pin]]:
    pins: dict[str, list[Pin]] = {}
    try:
        for line in table.get(PINS, ()):
            pin = Pin(USUAL_TARGETS | _box(line), Fingerprint.from_json(line))
            pins.setdefault(line["case"], []).append(pin)
    except (EntryError, KeyError, TypeError, ValueError, OverflowError) as error:
        problem = f"a fingerprint is damaged ({describe(error)}); delete it, and record again"
        raise EntryError(PINS, problem) from error
    return pins


def _target_values(table: Mapping[str, Any], key: str) -> frozenset[Any]:
    if key == "opsets":
        written = table[key] if isinstance(table[key], list) else [table[key]]
        if written == ["all"]:
            return frozenset(range(1000))
        try:
            return frozenset(parse_opsets(",".join(map(str, written))))
        except UsageError as error:
            raise EntryError(key, error) from error
    values = _texts(table, key)
    if key == "passes":
        return frozenset([values])
    if key == "initializers" and (unknown := set(values) - {*INITIALIZER_STYLES}):
        raise EntryError(key, unknown_name("initializer style", min(unknown), INITIALIZER_STYLES))
    return frozenset(map(short_name, values) if key == "provider" else values)


def _when(table: Mapping[str, Any]) -> list[list[Trait]]:
    def trait(text: str) -> Trait:
        if (parts := _TRAIT.fullmatch(text)) is None:
            raise EntryError("when", f"a trait must be like input.dtype=float16, not {text!r}")
        denial, path, relation, values = parts.groups("")
        return Trait(bool(denial), path.split("."), relation, values.split(","))

    written = _texts(table, "when") if "when" in table else ()
    return [list(map(trait, either.split("|"))) for either in written]


def _versions(table: Mapping[str, Any]) -> dict[str, SpecifierSet]:
    ranges = table.get("versions", {})
    try:
        return {package: SpecifierSet(str(allowed)) for package, allowed in ranges.items()}
    except (AttributeError, InvalidSpecifier) as error:
        problem = f'versions must be like {{ torch = ">=2.13,<2.16" }}, not {ranges!r}'
        raise EntryError("versions", problem) from error


@dataclass(frozen=True)
class Baseline:
    entries: tuple[Entry, ...] = ()
    recorded_with: tuple[Mapping[str, str], ...] = ()
    source: tuple[str, str] = ("", "")
    """Its path and its text."""

    @classmethod
    def read(cls, path: Path) -> Baseline:
        if not path.exists():
            raise UsageError(
                f"the baseline {path} does not exist; "
                "to write it, run once with --record FILE, which is --onnx-record in pytest"
            )
        return cls.parse(read_text(path, "the baseline"), path)

    @classmethod
    def parse(cls, text: str, path: Path) -> Baseline:
        try:
            if _DEEP_KEY.search(text):  # tomllib would take quadratic time and memory for it.
                raise RecursionError
            document = tomllib.loads(text)
        except RecursionError:
            raise UsageError(f"cannot read the baseline {path}: {TOO_DEEP}") from None
        except tomllib.TOMLDecodeError as error:
            last = f"line {len(text.splitlines())}, the end"
            problem = str(error).replace("end of document", last)
            raise UsageError(f"{path} is not valid TOML: {problem}") from error
        if document:
            require_readable_format(document.get("format"), path)
        lines = text.split("\n")
        for key, value in document.items():
            place = f"{path}, line {_line_of(key, lines, 0, len(lines))}"
            if key not in _FILE_KEYS:
                raise UsageError(f"{place}: {unknown_name('key', key, _FILE_KEYS)}")
            if key != "format" and not _is_list_of_tables(value):
                raise UsageError(f"{place}: {key} must be a list of tables, as in [[{key}]]")
        entries = tuple(_entries(document.get("known", []), lines, path))
        return cls(entries, tuple(document.get("recorded_with", ())), (str(path), text))

    @functools.cached_property
    def is_current(self) -> bool:
        """Whether the installed packages are ones that it was recorded with, if it names any."""
        return not self.recorded_with or bool(self.current_versions)

    @property
    def current_versions(self) -> list[Mapping[str, str]]:
        """Those of `recorded_with` that are installed."""
        return [versions for versions in self.recorded_with if installed(*versions) == versions]

    def entries_for(self, case: str) -> list[Entry]:
        """Those that name it, in their order."""
        numbers = {n for each in self._written.matching(case) for n in self._numbers[each]}
        return [self.entries[n] for n in sorted(numbers) if not self.entries[n].excepts(case)]

    def unmatched(self, cases: Collection[str]) -> Iterator[tuple[Entry, str]]:
        """What is written under `cases` in an entry and names none of these."""
        matched = {written for case in cases for written in self._written.matching(case)}
        for entry in self.entries:
            for written in entry.cases:
                if written not in matched and not written.startswith(("!", FUZZ_CASES)):
                    yield entry, written

    @functools.cached_property
    def _numbers(self) -> dict[str, list[int]]:
        """For each id as it is written, the entries that have it."""
        numbers: dict[str, list[int]] = {}
        for number, entry in enumerate(self.entries):
            for written in (each for each in entry.cases if not each.startswith("!")):
                numbers.setdefault(written, []).append(number)
        return numbers

    @functools.cached_property
    def _written(self) -> CaseSet:
        return CaseSet(self._numbers)


@functools.cache
def shipped_baselines() -> tuple[Baseline, ...]:
    """One for each topic of the suite."""
    return tuple(map(Baseline.read, sorted(_SHIPPED.glob("*.toml"))))


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _entries(tables: list[dict[str, Any]], lines: list[str], path: Path) -> Iterator[Entry]:
    # No TOML parser tells where a value stood, so the headers are looked for in the text.
    starts = [index for index, line in enumerate(lines) if ENTRY_HEADER.match(line)]
    if len(starts) != len(tables):
        starts = [_line_of("known", lines, 0, len(lines)) - 1] * len(tables)
    for table, start, end in zip(tables, starts, [*starts[1:], len(lines)], strict=False):
        try:
            yield Entry.parse(table, f"{path}, line {start + 1}")
        except EntryError as error:
            line = _line_of(error.key, lines, start, end)
            raise UsageError(f"{path}, line {line}: {error}") from error


def _line_of(key: str, lines: list[str], start: int, end: int) -> int:
    sets_key = re.compile(rf"[\s\[\"']*{re.escape(key)}[\s\"']*[=.\]]")
    return 1 + next((index for index in range(start, end) if sets_key.match(lines[index])), start)
