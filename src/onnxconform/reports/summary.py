"""The figures that every form of the report leads with."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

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
    "skipped": {Verdict.SKIPPED},
}
SCOREBOARD_COLUMNS = ("right", *(name for name in STANDINGS if name != "right"))
_SWEPT = re.compile(r"TestSweep::test_operator\[(.+)-\w+-\w+\]")


def verdicts_by_target(records: Iterable[Record]) -> dict[Target, dict[Verdict, int]]:
    """In the order of `Verdict`, and without those that do not occur."""
    counts: defaultdict[Target, Counter[Verdict]] = defaultdict(Counter)
    for record in records:
        counts[record.target][record.verdict] += 1
    return {
        target: {verdict: tally[verdict] for verdict in Verdict if tally[verdict]}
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


def silently_wrong(records: Iterable[Record]) -> list[list[Record]]:
    return by_case(record for record in records if record.verdict is Verdict.MISMATCH)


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


def in_one_line(records: Sequence[Record]) -> str:
    verdicts = Counter(record.verdict for record in records)
    new = sum(record.is_new for record in records)
    known = sum(record.failed for record in records) - new
    return (
        f"{len(records):,} results: {verdicts[Verdict.PASS]:,} passed, {new:,} new failures, "
        f"{known:,} known failures, {verdicts[Verdict.SKIPPED]:,} skipped"
    )
