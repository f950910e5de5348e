"""Outputs and channels that are of no use any more, which a pooled metric can hide.

A cosine does not see a wrong scale, and no metric sees scores of up to 1 beside boxes of up to 640.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.metrics import Tally
from onnxconform.core.tolerance import Array, is_inexact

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
RUINED = "the output is ruined: it has another scale, or is no nearer than zeros would be"


def is_ruined(output: Output, tally: Tally) -> bool:
    if not is_inexact(output.value) or tally.max_abs <= _ROUNDING_ERROR:
        return False
    signal, left = tally.expected_energy, tally.actual_energy
    if tally.count < _FEW or not signal:
        return bool(signal) and not signal / _FAR_OFF < left < signal * _FAR_OFF
    return tally.error_energy >= _MOST_ERROR * signal or left <= _LEAST_LEFT * signal


@dataclass
class Channels:
    """Sums for each index of one axis, over all the other axes and all the inputs."""

    count: Array
    signal: Array
    error: Array
    peak: Array
    least: Array
    most: Array
    """With `least`, the range of the actual values."""

    @classmethod
    def by_axis(cls, output: Output, got: Array) -> dict[int, Channels]:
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
    def _of(cls, wanted: Array, actual: Array, counts: Array, axis: int) -> Channels:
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

    def joined(self, other: Channels) -> Channels:
        return Channels(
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
