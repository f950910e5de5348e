"""What a model is meant for, as far as the caller has said: the `sizes` and `values` options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxconform.core.tolerance import Array, is_inexact, widen

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Domain:
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the name of an axis, in ascending order."""
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    """By input, the least and the most that it may hold."""
    fixed: frozenset[str] = frozenset()
    """The inputs that keep the example's values."""

    def admits(self, name: str, array: Array) -> bool:
        if name not in self.bounds:
            return name not in self.fixed
        low, high = self.ends(name, array)
        return bool(((array >= low) & (array <= high)).all())

    def clipped(self, name: str, array: Array) -> Array:
        if name not in self.bounds:
            return array
        return np.asarray(np.clip(array, *self.ends(name, array)), array.dtype)

    def spanning(self, name: str, like: Array, rng: np.random.Generator) -> Array:
        """Values over the whole range, with both of its ends where those are finite."""
        low, high = widen(self.ends(name, like))
        # An open range goes on well past the example.
        reach = 100 * max(float(np.abs(widen(like)).max(initial=0)), 1)
        if not np.isfinite(self.bounds[name][0]):
            low = max(low, min(high, 0) - reach)
        if not np.isfinite(self.bounds[name][1]):
            high = min(high, max(low, 0) + reach)
        share = rng.random(like.shape)
        if like.size > 1:
            share.flat[[share.argmin(), share.argmax()]] = 0, 1
        drawn = np.asarray(low * (1 - share) + high * share)
        return self.clipped(name, (drawn if is_inexact(like) else drawn.round()).astype(like.dtype))

    def ends(self, name: str, like: Array) -> Array:
        """Of the range, in that array's dtype."""
        low, high = self.bounds[name]
        if is_inexact(like):
            with np.errstate(over="ignore"):
                return np.array([low, high]).astype(like.dtype)
        limits = np.iinfo(np.uint8 if like.dtype == bool else like.dtype)
        # As a float, the largest int64 would round to one beyond it.
        least, most = max(limits.min, -(2**62)), 1 if like.dtype == bool else min(limits.max, 2**62)
        return np.clip([np.ceil(low), np.floor(high)], least, most).astype(like.dtype)
