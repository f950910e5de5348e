"""Other values for a floating-point input. Its NaNs and infinities stay where they are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxconform.core.tolerance import Array, largest_magnitude, widen
from onnxconform.probes.roles import Role, Shapes, Variants

Changes = dict[str, Callable[[Array], Array]]

LARGER, HUGE = "larger values", "huge values"
_SCALE = 8
# The variance of the tiny ones is below the usual epsilons, and `exp` overflows on the huge ones.
_TINY, _HUGE = 2e-3, 200.0
_EXTREME_SCALES = (30, 1 / 30, 400, 1e-3, 1e4, 1e-6, 1e6, 1e-10, 1e12)
_FURTHER_DRAWS = 6
_MOST_PLANTINGS = 4


class Floats(Role):
    def first_variants(self) -> Variants:
        return self._finite(
            {
                "other values in the same range": self._drawn,
                "the example negated": np.negative,
                LARGER: functools.partial(self._scaled, _SCALE),
                "larger positive values": lambda x: np.abs(self._drawn(x)) * _SCALE,
                "smaller positive values": lambda x: np.abs(self._drawn(x)) / _SCALE,
            }
        )

    def variants(self, numbers: Sequence[float]) -> Variants:
        if self.example.dtype.kind == "c":
            return {}
        changes: Changes = {
            "values with ties, halves and zeros": self._on_a_grid,
            "tiny values": functools.partial(self._reaching, _TINY),
        }
        if self.example.itemsize > 2 and largest_magnitude(self.example) * _SCALE < _HUGE:
            changes[HUGE] = functools.partial(self._reaching, _HUGE)
        for start in range(0, len(numbers), self.example.size)[:_MOST_PLANTINGS]:
            again = ", again" if start else ""
            label = f"values equal to numbers that the model compares with{again}"
            changes[label] = functools.partial(self._planted, numbers=numbers, start=start)
        return self._finite(changes)

    def last_resorts(self) -> Variants:
        """These keep the sum and the range of each row, and the first its norm as well."""
        if not self.example.ndim:
            return {}
        return self._finite(
            {
                "the example shuffled": lambda x: np.roll(x, 1, -1),
                "the example blended with itself": lambda x: x * 0.75 + np.roll(x, 1, -1) * 0.25,
            }
        )

    def wider(self) -> Variants:
        def from_zero(x: Array) -> Array:
            return np.asarray(x * self.rng.random(x.shape))

        return self._finite({"values from zero up to the example's": from_zero})

    def extremes(self, numbers: Sequence[float]) -> Variants:
        changes: Changes = {
            "all zeros": np.zeros_like,
            "negative values": lambda x: -np.abs(x),
        }
        for scale in _EXTREME_SCALES:
            changes[f"the example times {scale:.3g}"] = functools.partial(
                np.multiply, np.float64(scale)
            )
        for number in numbers:
            for near in (number, *(number + side * (abs(number) or 1) / 50 for side in (1, -1))):
                changes[f"all values {near:.6g}"] = functools.partial(np.full_like, fill_value=near)
            if number:
                reaching = functools.partial(self._reaching, abs(number) * 1.02)
                changes[f"values up to just past {abs(number):.6g}"] = reaching
        for scale in (1, 30, -30, 1e4, -1e4):
            changes[f"values near {scale:g}"] = functools.partial(self._near, scale)
        changes["values that end in zeros"] = lambda x: x * (_position(x) < 0.5)
        changes["sorted values"] = lambda x: np.sort(widen(x).real, axis=None).reshape(x.shape)
        for draw in range(_FURTHER_DRAWS):
            changes[f"further values ({draw + 1})"] = functools.partial(
                self._scaled, 4 ** (draw // 2)
            )
        non_finite = {
            f"values with {what}": functools.partial(self._planted, self.example, [number])
            for what, number in (("infinities", math.inf), ("NaNs", math.nan))
        }
        return self._finite(changes) | non_finite

    def fresh(self, shapes: Shapes) -> Array:
        drawn = _where_finite(self.stretched(shapes), self._drawn)
        return _where_finite(drawn, _summing_to_one) if self._holds_probabilities else drawn

    @property
    def _holds_probabilities(self) -> bool:
        x = widen(self.example).real
        return bool(x.ndim and x.shape[-1] > 1 and x.min() >= 0 and np.allclose(x.sum(-1), 1, 1e-3))

    def _finite(self, changes: Changes) -> Variants:
        return {
            label: functools.partial(_where_finite, self.example, change)
            for label, change in changes.items()
        }

    def _drawn(self, like: Array) -> Array:
        """Uniform over the array's own range, which is likely to be within the model's domain."""
        if like.dtype.kind == "c":
            return np.asarray(self._drawn(like.real) + 1j * self._drawn(like.imag), like.dtype)
        low, high = _range_of(like)
        share = self.rng.random(like.shape)
        return np.asarray(low * (1 - share) + high * share).astype(like.dtype)

    def _scaled(self, scale: float, like: Array) -> Array:
        return self._drawn(like) * scale

    def _near(self, centre: float, like: Array) -> Array:
        return self._reaching(abs(centre) / 4, like) + centre

    def _reaching(self, magnitude: float, like: Array) -> Array:
        """With the example's signs: if it has both, values reach that far on both sides."""
        drawn, (low, high) = np.array(widen(self._drawn(like)).real), _range_of(like.real)
        drawn *= magnitude / (largest_magnitude(drawn) or 1)
        if low < 0 < high and drawn.size > 1:
            drawn.flat[[drawn.argmin(), drawn.argmax()]] = -magnitude, magnitude
        return drawn

    def _on_a_grid(self, like: Array) -> Array:
        """Four to eight levels that are exact in binary, of which every second is a half."""
        low, high = _range_of(like)
        step = math.ldexp(1, math.frexp(high / 4 - low / 4)[1] - 1)
        levels = np.round(widen(self._drawn(like)) / step)
        return np.asarray(levels * step + (levels % 2 / 2 if step >= 1 else 0) + 0.0)


def magnification(example: Array, varied: Array) -> float:
    """How many times as large the values are; 1 if that is no more than for "larger values"."""
    factor = largest_magnitude(varied) / (largest_magnitude(example) or 1)
    return factor if factor > _SCALE else 1.0


def _range_of(array: Array) -> tuple[float, float]:
    finite = array[np.isfinite(array)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low == high:
        low, high = sorted((low / 2, low * 2)) if low else (-1.0, 1.0)
    return low, high


def _summing_to_one(array: Array) -> Array:
    return np.asarray(array / array.sum(-1, keepdims=True))


def _position(array: Array) -> Array:
    """Of each element, from 0 to 1."""
    return np.arange(array.size).reshape(array.shape) / array.size


def _where_finite(array: Array, change: Callable[[Array], Array]) -> Array:
    """A value that the change takes out of the dtype's range stays as it was, too."""
    with np.errstate(all="ignore"):
        changed = np.asarray(change(array)).astype(array.dtype)
        return np.where(np.isfinite(array) & np.isfinite(changed), changed, array)
