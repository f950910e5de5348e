"""The metrics of the caller's own inputs, pooled, and the limits that `accept` sets on them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxconform.core.accuracy import Accuracy
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.metrics import Metrics, Tally
from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict


class _Worst(NamedTuple):
    rank: tuple[bool, float]
    metrics: Metrics
    sample: Sample
    fed: NamedValues
    actual: Sequence[Array]


@dataclass
class Pool:
    """Of the inputs themselves it keeps only the worst, so any number of them fit in memory."""

    limits: Mapping[int, Accuracy]
    """By the position of the output."""
    tallies: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    _paths: dict[int, str] = field(default_factory=dict)
    _masked: set[int] = field(default_factory=set)
    _inputs: int = 0
    _short_alone: Counter[int] = field(default_factory=Counter)
    _worst: dict[int, _Worst] = field(default_factory=dict)

    def add(
        self, sample: Sample, fed: NamedValues, expected: Sequence[Output], actual: Sequence[Array]
    ) -> None:
        if len(expected) != len(actual):
            return
        self._inputs += 1
        for position, (output, got) in enumerate(zip(expected, actual, strict=True)):
            self._paths[position] = output.path
            if (tally := Tally.of(output, got)) is None:
                continue
            self.tallies[position].include(tally)
            if output.mask is not None and output.value.size:
                self._masked.add(position)
            if accuracy := self.limits.get(position):
                metrics = tally.metrics
                falls_short = bool(accuracy.shortfalls(metrics))
                self._short_alone[position] += falls_short
                rank = falls_short, -metrics.sqnr_db
                if position not in self._worst or rank > self._worst[position].rank:
                    self._worst[position] = _Worst(rank, metrics, sample, fed, actual)

    def metrics(self, graph_names: Sequence[str]) -> ByOutput[Metrics]:
        by_path = {self._paths[n]: tally.metrics for n, tally in self.tallies.items()}
        paths = list(self._paths.values())
        return ByOutput(by_path, paths, graph_names if len(graph_names) == len(paths) else ())

    def require_a_comparison(self) -> None:
        if self._masked and not any(self.tallies[position].count for position in self._masked):
            raise UsageError("where hides every position on every input, so nothing was compared")

    def require_accuracy(self, notes: list[str]) -> None:
        short = {
            position: shortfalls
            for position in self._worst
            if (shortfalls := self.limits[position].shortfalls(self.tallies[position].metrics))
        }
        if not short:
            notes += [
                f"{self._paths[position]} is accurate enough over all inputs, but "
                + self._about_the_worst(position)
                for position, count in self._short_alone.items()
                if count
            ]
            return
        position, *others = short
        path, worst = self._paths[position], self._worst[position]
        lines = [f"{path}: values differ too much: {'; '.join(short[position])}"]
        lines.append(f"  {self.tallies[position].metrics}")
        if others:
            lines.append("  also differing: " + ", ".join(self._paths[n] for n in others))
        if self._inputs > 1:
            lines.append(f"that is over all inputs; {self._about_the_worst(position)}")
        raise Failure(
            Verdict.MISMATCH,
            Stage.COMPARE,
            "\n".join(lines),
            "values",
            path,
            worst.sample,
            worst.actual,
            fed=worst.fed,
        )

    def _about_the_worst(self, position: int) -> str:
        worst = self._worst[position]
        return (
            f"{self._short_alone[position]} of {self._inputs} inputs failed on their own, "
            f"and the worst was {worst.sample.label}: {worst.metrics}"
        )
