"""Failures grouped by their cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnxconform.baselines.patterns import WHAT_DIFFERS, error_in, lasting_words
from onnxconform.core.errors import headline
from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.reports.operators import charged_operators, operators_named
from onnxconform.results.records import Record


@dataclass(frozen=True)
class FailureGroup:
    """Failures with one verdict and blame, and with one known reason, error or wrong operator."""

    records: list[Record]

    @property
    def example(self) -> Record:
        return self.records[0]

    @property
    def text(self) -> str:
        """The example's."""
        example = self.example
        if example.reason:
            return example.reason
        if example.verdict is not Verdict.MISMATCH:
            return error_in(example.message)
        charged = ", ".join(charged_operators(example))
        return f"{charged}: {headline(example.message)}" if charged else headline(example.message)


def by_cause(records: Iterable[Record], *, known: bool) -> list[FailureGroup]:
    """Those that are silently wrong come first, and then the commonest."""
    groups: defaultdict[tuple[object, ...], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.key):
        if record.failed and record.known == known:
            groups[record.verdict, record.blame, *_signature(record)].append(record)
    return sorted(
        map(FailureGroup, groups.values()),
        key=lambda cause: (cause.example.verdict is not Verdict.MISMATCH, -len(cause.records)),
    )


def foremost(
    causes: Sequence[FailureGroup], most: int
) -> tuple[list[FailureGroup], list[FailureGroup]]:
    """Those to show, and the rest. Rare wrong results do not crowd out the commonest errors."""
    silent = [cause for cause in causes if cause.example.verdict is Verdict.MISMATCH]
    loud = [cause for cause in causes if cause.example.verdict is not Verdict.MISMATCH]
    room = min(len(silent), max(most - len(loud), (most + 1) // 2))
    return silent[:room] + loud[: most - room], silent[room:] + loud[most - room :]


def _signature(record: Record) -> tuple[object, ...]:
    if record.reason:
        return (record.reason,)
    if record.verdict is Verdict.MISMATCH:
        # Wrong values all read alike. With no operator to go by, only a test's variants are one.
        where = tuple(charged_operators(record)) or record.case.partition("[")[0]
        return where, *WHAT_DIFFERS.findall(headline(record.message))
    if record.verdict in DEATHS:
        return (headline(record.message).partition(" on ")[0],)  # Whichever input it was.
    error = error_in(record.message)
    return lasting_words(error), operators_named(error, record)
