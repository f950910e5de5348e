"""What the baselines expect of one case on one target, and how its result stands to that."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from onnxconform.core.result import Blame, Symptom, Verdict
from onnxconform.core.target import Target
from onnxconform.results.baseline import Baseline, shipped_baselines
from onnxconform.results.entry import Entry

_FAULTS_OF_THE_GRAPH = (Blame.EXPORTER, Blame.OPTIMIZER)
# How a wrong graph shows itself depends on what runs it.
_RUN_VERDICTS = (Verdict.MISMATCH, Verdict.RUNTIME_ERROR, Verdict.NO_KERNEL, Verdict.INVALID_MODEL)


class Standing(StrEnum):
    AS_EXPECTED = "as expected"
    KNOWN = "known"
    NEW = "new"
    CHANGED = "changed"
    FIXED = "fixed"


@dataclass(frozen=True)
class Expectation:
    entry: Entry
    symptoms: tuple[Symptom, ...]
    current: bool
    """Whether its file was recorded with the installed versions."""
    binding: bool
    """Whether the case must fail so. An entry about a like target may not hold on this one."""
    before_passes: bool
    """Whether it is about the model that the target's passes are given."""


@dataclass(frozen=True)
class Assessment:
    standing: Standing
    acceptable: bool
    expectation: Expectation | None = None
    symptom: Symptom | None = None


def expectations_of(
    case: str, target: Target, own: Sequence[Baseline], family: str | None
) -> list[Expectation]:
    """The user's entries, or else those shipped for `family`, the built-in exporter it extends."""
    found = list(_own(case, target, own, before_passes=False))
    if target.passes and not _has_strict(found):
        found += _own(case, dataclasses.replace(target, passes=()), own, before_passes=True)
    if family and not _has_strict(found):
        found += _shipped(case, target, family)
    return found


def _has_strict(expectations: Sequence[Expectation]) -> bool:
    return any(expectation.entry.strict for expectation in expectations)


def _own(
    case: str, target: Target, baselines: Sequence[Baseline], *, before_passes: bool
) -> Iterator[Expectation]:
    for baseline in baselines:
        for entry in baseline.entries:
            if entry.applies_to(case, target):
                binding = entry.strict and not before_passes
                yield Expectation(
                    entry, (entry.symptom,), baseline.is_current, binding, before_passes
                )


def _shipped(case: str, target: Target, family: str) -> Iterator[Expectation]:
    plain = dataclasses.replace(target, exporter=family, passes=())
    at_home = dataclasses.replace(plain, backend=Target.backend, provider=Target.provider)
    named = ((b, entry) for b in shipped_baselines() for entry in b.entries if entry.names(case))
    for baseline, entry in named:
        symptoms: tuple[Symptom, ...] = (entry.symptom,)
        of_the_graph = entry.symptom.blame in _FAULTS_OF_THE_GRAPH
        if not entry.applies_to(case, at_home if of_the_graph else plain):
            continue
        binding = (at_home if of_the_graph else plain) == target
        if of_the_graph and plain != at_home and entry.symptom.verdict in _RUN_VERDICTS:
            # A graph that gave wrong values can be run, so a missing kernel is not its fault.
            runs = entry.symptom.verdict is Verdict.MISMATCH
            verdicts = (v for v in _RUN_VERDICTS if not (runs and v is Verdict.NO_KERNEL))
            symptoms = tuple(Symptom(verdict, "", entry.symptom.blame) for verdict in verdicts)
        yield Expectation(entry, symptoms, baseline.is_current, binding, bool(target.passes))


def assess(
    expectations: Sequence[Expectation],
    verdict: Verdict,
    message: str,
    *,
    may_be_known: bool = True,
) -> Assessment:
    """`may_be_known` is False for a failure that the harness has shown to be a new one."""
    failed = verdict not in (Verdict.PASS, Verdict.SKIPPED)
    if failed and may_be_known:
        for expectation in expectations:
            for symptom in expectation.symptoms:
                if symptom.matches(verdict, message):
                    return Assessment(Standing.KNOWN, True, expectation, symptom)
    binding = next((e for e in expectations if e.binding), None)
    if binding is None or verdict is Verdict.SKIPPED:
        return Assessment(Standing.NEW, False) if failed else Assessment(Standing.AS_EXPECTED, True)
    # On other versions a known failure may well change or go, but silent wrong numbers are news.
    acceptable = not binding.current and verdict is not Verdict.MISMATCH
    return Assessment(Standing.CHANGED if failed else Standing.FIXED, acceptable, binding)
