"""The search for the cheapest set of remedies with which the whole check passes."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import PurePath

from onnxconform.core.errors import headline, shortened
from onnxconform.core.result import Fix, Result
from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.diagnosis.advice import is_mendable
from onnxconform.repair import settings
from onnxconform.repair.attempts import Workbench
from onnxconform.repair.example import OtherExample
from onnxconform.repair.precision import KeptInFloat
from onnxconform.repair.remedy import Attempt, Cost, Plan, Remedy
from onnxconform.repair.rewrite_remedy import Rewrite
from onnxconform.repair.runtime import LowerLevel, WithoutTransformer

# Of two that cost the same, the earlier is tried first.
_REMEDIES: tuple[type[Remedy], ...] = (
    settings.WithoutRule,
    settings.WithoutOptimizer,
    WithoutTransformer,
    KeptInFloat,
    settings.WithoutFastPaths,
    Rewrite,
    LowerLevel,
    settings.WithoutGradients,
    OtherExample,
    settings.OtherOpset,
    settings.OtherExporter,
)
KINDS = tuple(dict.fromkeys(remedy.kind for remedy in _REMEDIES))
_FOR_A_LOSS = ("precision", "runtime")
_MOST_ATTEMPTS = 100
_MOST_COST = Cost.EXPORTER + Cost.LONG_SHOT
_LONGEST_PLAN, _LONGEST_ENDING = 90, 50


def search(bench: Workbench, kinds: Collection[str]) -> Result:
    """Cheapest first. A remedy is built on only if it has made one failure give way to another."""
    first = furthest = bench.first()
    if first.result.ok:
        return first.result
    queue: list[tuple[int, int, Plan, Attempt]] = []
    failed: set[frozenset[Remedy]] = {frozenset()}
    order = itertools.count()

    def expand(attempt: Attempt, cost: int) -> None:
        for remedy in _proposed(attempt, kinds):
            if cost + remedy.cost <= _MOST_COST:
                entry = cost + remedy.cost, next(order), remedy.added_to(attempt.plan), attempt
                heapq.heappush(queue, entry)

    expand(first, 0)
    while queue and len(bench.tried) < _MOST_ATTEMPTS:
        cost, _, plan, parent = heapq.heappop(queue)
        if frozenset(plan) in failed:
            continue
        # Another exporter's failure is a new one, even in the same words.
        is_afresh = isinstance(plan[-1], settings.OtherExporter)
        before = replace(parent.result, message="") if is_afresh else parent.result
        attempt = bench.attempt(plan, before)
        if attempt.result.ok:
            return _mended(_smallest(attempt, bench, failed), bench)
        failed.add(frozenset(plan))
        if attempt.result.message != before.message:
            furthest = attempt if _is_further(attempt, furthest, cost) else furthest
            expand(attempt, cost)
    return _unmended(furthest, bench, is_cut_short=bool(queue))


def _proposed(attempt: Attempt, kinds: Collection[str]) -> Iterator[Remedy]:
    result = attempt.result
    if not is_mendable(result) or result.verdict is Verdict.SKIPPED:
        return
    for remedy in _REMEDIES:
        if remedy.kind in kinds and (remedy.kind in _FOR_A_LOSS or not attempt.is_too_lossy):
            yield from (each for each in remedy.proposed(attempt) if each not in attempt.plan)


def _is_further(attempt: Attempt, furthest: Attempt, cost: int) -> bool:
    """Whether one line is mended, with the export otherwise the caller's, and another is next."""
    lines = [
        {x.site and x.site[:2] for x in each.result.places[:1]} for each in (attempt, furthest)
    ]
    goes_on = cost <= Cost.SETTING and attempt.plan[:-1] == furthest.plan
    return goes_on and all(lines) and lines[0] != lines[1]


def _smallest(attempt: Attempt, bench: Workbench, failed: Collection[frozenset[Remedy]]) -> Attempt:
    """A later remedy may have made an earlier one needless."""
    for remedy in attempt.plan:
        others = tuple(each for each in attempt.plan if each != remedy)
        if frozenset(others) not in failed:
            smaller = bench.attempt(others, None)
            if smaller.result.ok:
                return _smallest(smaller, bench, failed)
    return attempt


def _mended(attempt: Attempt, bench: Workbench) -> Result:
    fixes = tuple(Fix(each.summary, attempt.findings.code) for each in attempt.plan)
    return replace(attempt.result, fixes=fixes).noting(*bench.notes)


def _unmended(furthest: Attempt, bench: Workbench, *, is_cut_short: bool) -> Result:
    result, notes = furthest.result, list(bench.notes)
    if furthest.plan:
        mended = "; ".join(each.summary for each in furthest.plan)
        notes.insert(0, f"this is the failure that remains after: {mended}")
    if is_cut_short:
        notes.append(f"the search ended after {_MOST_ATTEMPTS} attempts")
    tried = (f"{shortened(what, _LONGEST_PLAN)}: {_ending(x, result)}" for what, x in bench.tried)
    return replace(result, tried=tuple(tried), advice=_left_to_do(result, bench)).noting(*notes)


def _ending(result: Result, shown: Result) -> str:
    if result.message == shown.message:
        return "this failure"
    return shortened(f"{result.verdict}: {headline(result.message)}", _LONGEST_ENDING)


def _left_to_do(result: Result, bench: Workbench) -> tuple[str, ...]:
    """The check's own advice, unless that is to try what has been tried since."""
    place = next(iter(result.places), None)
    if not bench.tried or result.layers or result.verdict in DEATHS:
        return result.advice
    where = (
        f"{PurePath(place.site.file).name}:{place.site.line}"
        if place and place.site
        else "the model"
    )
    how = result.advice[0] if place and place.frozen else "write that part with other operators"
    return (f"no remedy helps, so {where} needs a change: {how}", *result.advice[1:])
