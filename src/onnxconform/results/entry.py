"""One entry of a baseline: which cases and targets are known to fail, how, and why."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from onnxconform.backends.providers import short_name
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.known import KnownFailure
from onnxconform.core.target import INITIALIZER_STYLES, Target, parse_opsets
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.core.versions import installed
from onnxconform.results.case_sets import CaseSet

E = TypeVar("E", bound=StrEnum)

FUZZ_CASES = "Fuzz::"
"""How the id of a finding starts. No run collects such a case."""
# The key of an entry that selects by each field of a target.
TARGET_KEYS = {
    "exporter": "exporter",
    "passes": "passes",
    "opset": "opsets",
    "initializers": "initializers",
    "backend": "backend",
    "provider": "provider",
}
# How a wrong graph shows itself depends on what runs it.
_RUN_VERDICTS = (Verdict.MISMATCH, Verdict.RUNTIME_ERROR, Verdict.NO_KERNEL, Verdict.INVALID_MODEL)
_KEYS = (
    "cases",
    *TARGET_KEYS.values(),
    "verdict",
    "blame",
    "error",
    "reason",
    "versions",
    "strict",
)


class EntryError(UsageError):
    """A mistake in an entry, at this key."""

    def __init__(self, key: str, problem: object) -> None:
        super().__init__(str(problem))
        self.key = key


@dataclass(frozen=True, eq=False)
class Entry:
    cases: tuple[str, ...]
    """Case ids, in which `*` stands for any text. One that starts with `!` is an exception."""
    targets: Mapping[str, frozenset[Any]]
    """For each field of a target that the entry restricts, the values that it applies to."""
    failure: KnownFailure
    reason: str
    versions: Mapping[str, SpecifierSet]
    strict: bool
    """Whether its cases must fail in this way, or only may."""
    place: str
    """File and line."""

    @classmethod
    def parse(cls, table: Mapping[str, Any], place: str) -> Entry:
        for key in table:
            if key not in _KEYS:
                raise EntryError(key, unknown_name("key", key, _KEYS))
        for key in ("cases", "verdict", "reason"):
            if not table.get(key) or not str(table[key]).strip():
                raise EntryError(key, f"an entry needs its {key}")
        verdict = _member(Verdict, table, "verdict")
        if verdict in (Verdict.PASS, Verdict.SKIPPED):
            raise EntryError("verdict", f"{verdict.value!r} is not a failure")
        blame = _member(Blame, table, "blame") if "blame" in table else Blame.UNKNOWN
        targets = {
            field: _target_values(table, key) for field, key in TARGET_KEYS.items() if key in table
        }
        targets.setdefault("passes", frozenset([()]))
        if not isinstance(strict := table.get("strict", True), bool):
            raise EntryError("strict", f"strict must be true or false, not {strict!r}")
        failure = KnownFailure(verdict, _pattern(table), blame)
        cases, reason = _texts(table, "cases"), _text(table, "reason")
        return cls(cases, targets, failure, reason, _versions(table), strict, place)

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
        return all(getattr(target, field) in values for field, values in self.targets.items())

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
        return self.failure.verdict in _RUN_VERDICTS

    def is_inherited_by(self, target: Target) -> bool:
        """Whether it is about a wrong export, which the target's other backend is merely given."""
        is_open = self.targets.keys().isdisjoint(("backend", "provider")) and not target.passes
        return (
            is_open and self.blames_the_graph and self.shows_in_a_run and target != target.at_home
        )

    def applies_to(self, case: str, target: Target) -> bool:
        return self.names(case) and self.covers(target) and self.fits_installed_versions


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


def _versions(table: Mapping[str, Any]) -> dict[str, SpecifierSet]:
    ranges = table.get("versions", {})
    try:
        return {package: SpecifierSet(str(allowed)) for package, allowed in ranges.items()}
    except (AttributeError, InvalidSpecifier) as error:
        problem = f'versions must be like {{ torch = ">=2.13,<2.16" }}, not {ranges!r}'
        raise EntryError("versions", problem) from error
