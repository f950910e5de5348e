"""The metrics of the caller's own inputs, pooled, and the limits that `accept` sets on them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxconform.comparison.ruin import RUINED, Channels, is_ruined
from onnxconform.core.accuracy import ANY_NUMBERS, Accuracy, Criterion
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.metrics import Metrics, Tally
from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.core.verdicts import Verdict

LOSSLESS_DB = 90
"""In float32, a right model is far above this many decibels."""
_CHANNELS_SHOWN = 8


class _Worst(NamedTuple):
    rank: tuple[bool, float]
    metrics: Metrics
    sample: Sample
    fed: NamedValues
    actual: Sequence[Array]


@dataclass
class Pool:
    """Of the inputs themselves it keeps only the worst, so any number of them fit in memory."""

    criteria: Mapping[int, Criterion]
    """By the position of the output."""
    tallies: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    has_floats: bool = False
    first_actual: Sequence[Array] = ()
    _paths: dict[int, str] = field(default_factory=dict)
    _channels: dict[tuple[int, int], Channels | None] = field(default_factory=dict)
    """By output and axis. One whose size varies has positions, and no channels."""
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
        self.first_actual = self.first_actual or actual
        for position, (output, got) in enumerate(zip(expected, actual, strict=True)):
            self._paths[position] = output.path
            if (tally := Tally.of(output, got)) is None:
                continue
            self.tallies[position].include(tally)
            if output.mask is not None and output.value.size:
                self._masked.add(position)
            self.has_floats |= is_inexact(output.value)
            if (criterion := self.criteria.get(position)) is None:
                continue
            metrics = tally.metrics
            falls_short = isinstance(criterion, Accuracy) and bool(criterion.shortfalls(metrics))
            self._short_alone[position] += falls_short
            rank = falls_short, -metrics.sqnr_db
            if position not in self._worst or rank > self._worst[position].rank:
                self._worst[position] = _Worst(rank, metrics, sample, fed, actual)
            if criterion != ANY_NUMBERS:
                self._add_channels(position, Channels.by_axis(output, got))

    @property
    def largest_errors(self) -> dict[int, float]:
        return {position: tally.max_abs for position, tally in self.tallies.items()}

    @property
    def is_lossless(self) -> bool:
        return all(tally.metrics.sqnr_db >= LOSSLESS_DB for tally in self.tallies.values())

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
            if (shortfalls := self._shortfalls(position))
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

    def _add_channels(self, position: int, by_axis: Mapping[int, Channels]) -> None:
        for axis, channels in by_axis.items():
            key = position, axis
            if key not in self._channels:
                self._channels[key] = channels
            elif (earlier := self._channels[key]) and len(earlier.count) == len(channels.count):
                self._channels[key] = earlier.joined(channels)
            else:
                self._channels[key] = None

    def _shortfalls(self, position: int) -> list[str]:
        criterion, tally = self.criteria[position], self.tallies[position]
        if isinstance(criterion, Accuracy) and (found := criterion.shortfalls(tally.metrics)):
            return found
        if criterion != ANY_NUMBERS and is_ruined(
            self._worst[position].sample.expected[position], tally
        ):
            return [RUINED]
        return [
            f"{_listed(ruined)} along axis {axis} {'is' if len(ruined) == 1 else 'are'} ruined, "
            "which the metrics do not show"
            for (output, axis), channels in self._channels.items()
            if output == position and channels and (ruined := channels.ruined)
        ]

    def _about_the_worst(self, position: int) -> str:
        worst = self._worst[position]
        return (
            f"{self._short_alone[position]} of {self._inputs} inputs failed on their own, "
            f"and the worst was {worst.sample.label}: {worst.metrics}"
        )


def _listed(channels: Sequence[int]) -> str:
    shown, rest = channels[:_CHANNELS_SHOWN], channels[_CHANNELS_SHOWN:]
    numbers = ", ".join(map(str, shown)) + (f" and {len(rest)} more" if rest else "")
    return f"{'channel' if len(channels) == 1 else 'channels'} {numbers}"
