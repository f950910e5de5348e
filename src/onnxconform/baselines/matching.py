"""What the baselines expect of one case on one target, and how its result stands to that."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from onnxconform.baselines.entries import UNEXPLAINED, Baseline, Entry, shipped_baselines
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.result import Result
from onnxconform.core.target import Target
from onnxconform.core.verdicts import DEATHS, KnownFailure, Scope, Verdict

_WRAPPABLE = ("torchscript", "dynamo")


class Standing(StrEnum):
    AS_EXPECTED = "as expected"
    KNOWN = "known"
    NEW = "new"
    CHANGED = "changed"
    FIXED = "fixed"


@dataclass(frozen=True)
class Expectation:
    entry: Entry
    scope: Scope
    baseline: Baseline
    fingerprint: Fingerprint | None
    binding: bool = False
    """Whether the case must fail so. An entry about a like target may not hold on this one."""
    is_shipped: bool = False
    through: str = ""

    @property
    def known(self) -> KnownFailure:
        return dataclasses.replace(
            self.entry.failure,
            scope=self.scope,
            place=self.entry.place,
            fingerprint=self.fingerprint,
            through=self.through,
        )


@dataclass(frozen=True)
class Assessment:
    standing: Standing
    acceptable: bool
    expectation: Expectation | None = None

    @property
    def reason(self) -> str:
        """For a known failure, its entry's, once somebody has written one."""
        if self.standing is not Standing.KNOWN or self.expectation is None:
            return ""
        return self.expectation.entry.reason.removeprefix(UNEXPLAINED)


def expectations_of(
    case: str, target: Target, own: Sequence[Baseline], shipped: Iterable[Expectation]
) -> list[Expectation]:
    """The user's entries, or else the shipped ones. An entry for a pass cancels those after it."""
    layers = [_own(case, target, own, Scope.TARGET)]
    if target.passes:
        layers.append(_own(case, dataclasses.replace(target, passes=()), own, Scope.EXPORT))
    found: list[Expectation] = []
    for layer in map(list, [*layers, shipped]):
        is_displaced = any(expectation.entry.strict for expectation in found)
        failures = [each for each in layer if each.entry.failure.verdict is not Verdict.PASS]
        found += [each for each in failures if not is_displaced or _sets_the_values(each)]
        if len(failures) < len(layer):
            break
    return found


def shipped_for(
    case: str, target: Target, family: str | None, *, is_stored: bool
) -> Iterator[Expectation]:
    """`family` is the built-in exporter that the target's is or extends. Any other may call one."""
    if family:
        yield from _shipped(case, target, family, is_stored)
        return
    for wrapped in _WRAPPABLE:
        for each in _shipped(case, target, wrapped, is_stored):
            yield dataclasses.replace(each, through=wrapped)


def assess(
    expectations: Sequence[Expectation], result: Result, *, strict: bool = False
) -> Assessment:
    """Unless `strict`, a shipped entry may pass.

    It may not hold on this platform or processor, or with a patched package.
    """
    verdict, known = result.verdict, result.known_as
    failed = verdict not in (Verdict.PASS, Verdict.SKIPPED)
    binding = next((e for e in expectations if e.binding), None)
    for expectation in expectations:
        # An entry for this very target is out of date once only an inherited fault is left.
        counts = (
            expectation.scope is Scope.TARGET or not binding or binding.entry is expectation.entry
        )
        if expectation.known == known and counts:
            return Assessment(Standing.KNOWN, True, expectation)
    if binding is None or verdict is Verdict.SKIPPED:
        return Assessment(Standing.NEW, False) if failed else Assessment(Standing.AS_EXPECTED, True)
    # On other versions a known failure may well change or go, but not get worse.
    is_worse = verdict is Verdict.MISMATCH or (
        verdict in DEATHS and verdict is not binding.entry.failure.verdict
    )
    acceptable = not (binding.baseline.is_current or is_worse)
    acceptable |= binding.is_shipped and not (failed or strict)
    return Assessment(Standing.CHANGED if failed else Standing.FIXED, acceptable, binding)


def _sets_the_values(expectation: Expectation) -> bool:
    """Whether it decides what a pass or a backend is held to, and so how their failures read."""
    is_mismatch = expectation.entry.failure.verdict is Verdict.MISMATCH
    return is_mismatch and expectation.scope is not Scope.TARGET


def _own(
    case: str, target: Target, baselines: Sequence[Baseline], scope: Scope
) -> Iterator[Expectation]:
    for baseline in baselines:
        for entry in baseline.entries_for(case):
            if entry.applies_to(case, target):
                here, at_home = (entry.fingerprint(case, x) for x in (target, target.at_home))
                binding = entry.strict and scope is Scope.TARGET
                yield Expectation(entry, scope, baseline, here, binding)
                if entry.is_inherited_by(target):
                    yield Expectation(entry, Scope.GRAPH, baseline, at_home)


def _shipped(case: str, target: Target, family: str, is_stored: bool) -> Iterator[Expectation]:
    plain = dataclasses.replace(target, exporter=family, passes=())
    for baseline, entry in ((b, e) for b in shipped_baselines() for e in b.entries_for(case)):
        recorded_on = plain.at_home if entry.blames_the_graph else plain
        if not entry.applies_to(case, recorded_on):
            continue
        fingerprint = entry.fingerprint(case, recorded_on)
        if recorded_on != plain and entry.shows_in_a_run:
            yield Expectation(entry, Scope.GRAPH, baseline, fingerprint)
        else:
            scope = Scope.EXPORT if target.passes else Scope.TARGET
            # A corpus holds the exports that passed where it was written, whatever is known here.
            binding = recorded_on == target and not (is_stored and entry.blames_the_graph)
            binding &= entry.strict
            yield Expectation(entry, scope, baseline, fingerprint, binding, is_shipped=True)
