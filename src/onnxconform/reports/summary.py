"""The figures that every form of the report leads with."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnxconform.core.target import Target
from onnxconform.core.verdicts import Verdict
from onnxconform.results.records import Record

# An operator is filed under the first of these that one of its samples earns.
STANDINGS = {
    "silently wrong": {Verdict.MISMATCH},
    "crashes or hangs": {Verdict.CRASH, Verdict.TIMEOUT},
    "broken model": {
        Verdict.INVALID_MODEL,
        Verdict.RUNTIME_ERROR,
        Verdict.NO_KERNEL,
        Verdict.IGNORED_REQUEST,
    },
    "not exported": {Verdict.UNSUPPORTED, Verdict.EXPORT_ERROR, Verdict.WRONG_STRUCTURE},
    "right": {Verdict.PASS},
    "skipped": {Verdict.SKIPPED, Verdict.INCONCLUSIVE},
}
SCOREBOARD_COLUMNS = ("right", *(name for name in STANDINGS if name != "right"))
_SWEPT = re.compile(r"TestSweep::test_operator\[(.+)-\w+-\w+\]")


class Share(NamedTuple):
    standing: str
    verdict: Verdict
    results: int


def verdicts_by_target(records: Iterable[Record]) -> dict[Target, dict[Verdict, int]]:
    """In the order of `Verdict`, and without those that do not occur."""
    counts: defaultdict[Target, Counter[Verdict]] = defaultdict(Counter)
    for record in records:
        counts[record.target][record.verdict] += 1
    return {
        target: {verdict: tally[verdict] for verdict in Verdict if tally[verdict]}
        for target, tally in sorted(counts.items())
    }


def verdicts_by_standing(records: Iterable[Record]) -> dict[Target, list[Share]]:
    """New failures come first, then the known ones, then passes and skips."""
    counts: defaultdict[Target, Counter[tuple[int, Verdict]]] = defaultdict(Counter)
    for record in records:
        standing = 0 if record.is_new else 1 if record.failed else 2
        counts[record.target][standing, record.verdict] += 1
    return {
        target: [
            Share(word, verdict, tally[standing, verdict])
            for standing, word in enumerate(("new", "known", ""))
            for verdict in Verdict
            if tally[standing, verdict]
        ]
        for target, tally in sorted(counts.items())
    }


def by_case(records: Iterable[Record]) -> list[list[Record]]:
    """Cases with a new failure come first."""
    groups: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        groups[record.case].append(record)
    return sorted(
        groups.values(), key=lambda group: (not any(r.is_new for r in group), group[0].case)
    )


def scoreboard(records: Iterable[Record]) -> list[Sequence[str]]:
    """A row for each target of a sweep, with its count of operators for each column."""
    verdicts: defaultdict[tuple[Target, str], set[Verdict]] = defaultdict(set)
    for record in records:
        if swept := _SWEPT.fullmatch(record.case):
            verdicts[record.target, swept[1]].add(record.verdict)
    counts: defaultdict[Target, Counter[str]] = defaultdict(Counter)
    for (target, _), earned in verdicts.items():
        counts[target][next(name for name, these in STANDINGS.items() if these & earned)] += 1
    return [
        (str(target), *(str(tally[column]) for column in SCOREBOARD_COLUMNS))
        for target, tally in sorted(counts.items())
    ]


def not_tested(records: Sequence[Record]) -> list[str]:
    """A line for each provider that has left whole cases to the CPU."""
    counts = Counter(record.target.provider for record in records if record.is_untested)
    return [
        f"{count:,} cases were not tested on {provider}, which left all their nodes to the CPU; "
        "the table has them as skipped"
        for provider, count in sorted(counts.items())
    ]


def work_of_passes(records: Sequence[Record]) -> list[str]:
    """A line for each list of passes. A green run says little of one that has changed nothing."""
    flags: defaultdict[tuple[str, ...], list[bool]] = defaultdict(list)
    for record in records:
        flags[record.target.passes] += record.changed
    return [
        f"{', then '.join(passes)} changed {sum(own):,} of {len(own):,} graphs"
        for passes, own in sorted(flags.items())
        if own
    ]


def in_one_line(records: Sequence[Record]) -> str:
    verdicts = Counter(record.verdict for record in records)
    new = sum(record.is_new for record in records)
    known = sum(record.failed for record in records) - new
    untested = sum(record.is_untested for record in records)
    line = (
        f"{len(records):,} results: {verdicts[Verdict.PASS]:,} passed, {new:,} new failures, "
        f"{known:,} known failures, {verdicts[Verdict.SKIPPED] - untested:,} skipped"
    )
    return f"{line}, {untested:,} not tested" if untested else line
