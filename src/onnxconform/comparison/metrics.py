"""The metrics of the caller's inputs, pooled, and the ruined channels that pooling could hide.

A cosine does not see a wrong scale, and no metric sees scores of up to 1 beside boxes of up to 640.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxconform.comparison.run import Run
from onnxconform.core.accuracy import ANY_NUMBERS, Accuracy, Criterion, Metrics, MetricSums
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.core.verdicts import Verdict

LOSSLESS_DB = 90
"""In float32, a right model is far above this many decibels."""
RUINED = "the output is ruined: it has another scale, or is no nearer than zeros would be"

# As shares of the expected energy: an error from here on is hardly better than zeros, and values
# up to here have shrunk to about half.
_MOST_ERROR, _LEAST_LEFT = 0.8, 0.3
# Fewer values may be near zero by chance. They are ruined only if their energy is this far off.
_FEW, _FAR_OFF = 4, 100
_ROUNDING_ERROR = 1e-5
# A channel counts if it reaches this share of 1, or of the output's peak if that is smaller.
_NEGLIGIBLE = 0.1
# Noise ruins any channel that happens to be small. One that errs this much more is not noisy.
_ABOVE_NOISE = 10
_MOST_CHANNELS = 1 << 16
_CHANNELS_SHOWN = 8


class _WorstInput(NamedTuple):
    rank: tuple[bool, float]
    metrics: Metrics
    output: Output
    sample: Sample
    fed: NamedValues
    returned: Sequence[Array]


@dataclass
class MetricsAccumulator:
    """Of the inputs themselves it keeps only the worst, so any number of them fit in memory."""

    criteria: Mapping[int, Criterion]
    """By the position of the output."""
    tallies: defaultdict[int, MetricSums] = field(default_factory=lambda: defaultdict(MetricSums))
    has_floats: bool = False
    first_actual: Sequence[Array] = ()
    _paths: dict[int, str] = field(default_factory=dict)
    _channels: dict[tuple[int, int], _Channels | None] = field(default_factory=dict)
    """By output and axis. One whose size varies has positions, and no channels."""
    _masked: set[int] = field(default_factory=set)
    _inputs: int = 0
    _short_alone: Counter[int] = field(default_factory=Counter)
    _worst: dict[int, _WorstInput] = field(default_factory=dict)

    def add(self, run: Run, sample: Sample, fed: NamedValues, returned: Sequence[Array]) -> None:
        """The others are for a failure: the run's own, as they were before any `postprocess`."""
        expected, actual = run.expected, run.actual
        if len(expected) != len(actual):
            return
        self._inputs += 1
        self.first_actual = self.first_actual or actual
        for position, (output, got) in enumerate(zip(expected, actual, strict=True)):
            self._paths[position] = output.path
            if (tally := MetricSums.of(output, got)) is None:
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
                self._worst[position] = _WorstInput(rank, metrics, output, sample, fed, returned)
            if criterion != ANY_NUMBERS:
                self._add_channels(position, _Channels.by_axis(output, got))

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
            worst.returned,
            fed=worst.fed,
        )

    def _add_channels(self, position: int, by_axis: Mapping[int, _Channels]) -> None:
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
        if criterion != ANY_NUMBERS and is_ruined(self._worst[position].output, tally):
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


def is_ruined(output: Output, tally: MetricSums) -> bool:
    if not is_inexact(output.value) or tally.max_abs <= _ROUNDING_ERROR:
        return False
    signal, left = tally.expected_energy, tally.actual_energy
    if tally.count < _FEW or not signal:
        return bool(signal) and not signal / _FAR_OFF < left < signal * _FAR_OFF
    return tally.error_energy >= _MOST_ERROR * signal or left <= _LEAST_LEFT * signal


@dataclass
class _Channels:
    """Sums for each index of one axis, over all the other axes and all the inputs."""

    count: Array
    signal: Array
    error: Array
    peak: Array
    least: Array
    most: Array
    """With `least`, the range of the actual values."""

    @classmethod
    def by_axis(cls, output: Output, got: Array) -> dict[int, _Channels]:
        """Channels come last, or right after the batch."""
        expected = output.value
        if not is_inexact(expected) or expected.dtype.kind == "c" or not expected.size:
            return {}
        counts = np.isfinite(expected) & np.isfinite(got)
        counts &= True if output.counts is None else output.counts
        wanted, actual = (np.where(counts, x, 0).astype(np.float32) for x in (expected, got))
        axes = {expected.ndim - 1, min(1, expected.ndim - 1)} - {-1}
        return {
            axis: cls._of(wanted, actual, counts, axis)
            for axis in axes
            if 1 < expected.shape[axis] <= _MOST_CHANNELS
        }

    @classmethod
    def _of(cls, wanted: Array, actual: Array, counts: Array, axis: int) -> _Channels:
        others = tuple(n for n in range(wanted.ndim) if n != axis)
        with np.errstate(over="ignore"):
            return cls(
                counts.sum(others),
                np.square(wanted).sum(others, np.float64),
                np.square(actual - wanted).sum(others, np.float64),
                np.abs(wanted).max(others),
                actual.min(others, initial=np.inf, where=counts),
                actual.max(others, initial=-np.inf, where=counts),
            )

    def joined(self, other: _Channels) -> _Channels:
        return _Channels(
            self.count + other.count,
            self.signal + other.signal,
            self.error + other.error,
            np.maximum(self.peak, other.peak),
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
        )

    @property
    def ruined(self) -> list[int]:
        """Those that matter in the reference, and are constant or far off in the graph."""
        matters = (self.count >= _FEW) & (self.peak >= _NEGLIGIBLE * min(self.peak.max(), 1))
        is_lost = matters & (self.error >= _MOST_ERROR * self.signal) & (self.error > 0)
        mean_error, weights = self.error / np.maximum(self.count, 1), self.signal * ~is_lost
        noise = np.average(mean_error, weights=weights) if weights.any() else 0.0
        # A class that is likely on one input alone is not ruined by one changed prediction.
        is_dense = self.signal >= _FEW * np.square(self.peak, dtype=np.float64) * 0.99
        is_far_off = is_dense & (mean_error > _ABOVE_NOISE**2 * noise)
        return [int(n) for n in np.flatnonzero(is_lost & ((self.least == self.most) | is_far_off))]


def _listed(channels: Sequence[int]) -> str:
    shown, rest = channels[:_CHANNELS_SHOWN], channels[_CHANNELS_SHOWN:]
    numbers = ", ".join(map(str, shown)) + (f" and {len(rest)} more" if rest else "")
    return f"{'channel' if len(channels) == 1 else 'channels'} {numbers}"
