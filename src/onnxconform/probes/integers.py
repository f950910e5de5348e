"""Other values for an integer input, which keep what the example has: order, distinctness, sign."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxconform.core.sample import IntegerUses
from onnxconform.core.tolerance import Array
from onnxconform.probes.roles import Role, Shapes, Variants

_OTHER = "other integers"
_FURTHER_DRAWS = 4
# An integer may well be a size, so these grow slowly enough for a search to see the cost coming.
_FACTORS = (4, 16, 64, 256, 1024)
_LARGEST_PLANTED = 1 << 20
_LARGEST_DRAWN = 1 << 62


@dataclass(frozen=True, eq=False)
class Integers(Role):
    """Order and distinctness are those along the last axis."""

    uses: IntegerUses = field(default_factory=IntegerUses)
    shapes: Shapes = field(default_factory=dict)
    """Of the example's other inputs, which these may be indices into."""

    def variants(self, numbers: Sequence[float]) -> Variants:
        shape, (low, high) = self.example.shape, self._range
        variants: Variants = {_OTHER: lambda: self._drawn(shape, low, high)}
        if self.uses.rows_of_table is None:
            if high < self._limits[1]:
                variants["larger integers"] = lambda: self._drawn(shape, low, high + 1, ends=True)
            # Zero and negative numbers often mean something else, such as "none" or "from the end".
            if low > self._limits[0] and low not in (0, 1):
                variants["smaller integers"] = lambda: self._drawn(shape, low - 1, high, ends=True)
        if self.uses.names_groups and shape:
            variants["integers with repeats"] = lambda: np.repeat(self.example, 2, -1)[
                ..., : shape[-1]
            ]
        if self.uses.is_divided and not self.uses.is_index and self._limits[0] < 0 <= low:
            variants["negative integers"] = lambda: self._drawn(shape, -max(high, 1), -1)
        if whole := self._whole(numbers):
            label = "integers equal to numbers that the model compares with"
            variants[label] = lambda: self._in_order(self._planted(self.example, whole))
        return variants

    def last_resorts(self) -> Variants:
        """Not all of a range need be valid: class labels may be -100, but not -50."""
        if self._direction or self.example.size < 2:
            return self._further_draws()
        return {"the example shuffled": lambda: np.roll(self.example, 1, -1)}

    def extremes(self, numbers: Sequence[float]) -> Variants:
        example, (low, high) = self.example, self._range
        nearby = [n + step for n in self._whole(numbers) for step in (0, 1, -1)]
        variants: Variants = {
            f"all integers {number}": functools.partial(np.full_like, example, number)
            for number in self._whole([0, 1, -1, low, high, *nearby])
        }
        for number in self._whole([0, -1, *nearby]) if example.size > 1 else ():
            variants[f"some integers {number}"] = functools.partial(
                self._planted, example, [number]
            )
        for number in self._whole([0, *numbers]) if example.shape[-1:] > (1,) else ():
            variants[f"rows that end in {number}"] = functools.partial(self._ending_in, number)
        variants["the integers shuffled"] = lambda: self.rng.permuted(example.ravel()).reshape(
            example.shape
        )
        variants |= self._further_draws()
        for factor in _FACTORS:
            if max(high, 1) * factor <= self._limits[1] and low * factor >= self._limits[0]:
                scaled = functools.partial(np.multiply, np.where(example, example, 1), factor)
                variants[f"the integers times {factor}"] = scaled
        return variants

    def fresh(self, shapes: Shapes) -> Array:
        shape, (low, high) = shapes[self.name], self._range
        if self.uses.rows_of_table is None:
            # From too narrow a range, all rows would be alike, and one would do for another.
            low, high = (min(low, high // 2), high) if low > 1 else (low, max(high, low + 1))
            if self._is_distinct and shape and shape[-1] > high - low:
                low = min(low, 0)
                high = min(max(high, low + shape[-1] - 1), self._limits[1])
            high = min([high, *(size - 1 for size in self._shrunk_axes(shapes))])
        return self._drawn(shape, min(low, high), high)

    @functools.cached_property
    def _range(self) -> tuple[int, int]:
        low, high = int(self.example.min()), int(self.example.max())
        if self.uses.rows_of_table is not None:
            low, high = min(low, 0), max(high, min(self.uses.rows_of_table - 1, self._limits[1]))
        return max(low, -_LARGEST_DRAWN), min(high, _LARGEST_DRAWN)

    @functools.cached_property
    def _limits(self) -> tuple[int, int]:
        limits = np.iinfo(self.example.dtype)
        return max(limits.min, -_LARGEST_DRAWN), min(limits.max, _LARGEST_DRAWN)

    @functools.cached_property
    def _direction(self) -> int:
        """1 if the rows ascend, -1 if they descend, else 0."""
        rows = np.atleast_1d(self.example)
        rises, falls = (
            (rows[..., 1:] > rows[..., :-1]).any(),
            (rows[..., 1:] < rows[..., :-1]).any(),
        )
        return int(rises) - int(falls)

    @functools.cached_property
    def _is_distinct(self) -> bool:
        ordered = np.sort(np.atleast_1d(self.example))
        return not self.uses.names_groups and bool((ordered[..., 1:] != ordered[..., :-1]).all())

    def _drawn(self, shape: tuple[int, ...], low: int, high: int, *, ends: bool = False) -> Array:
        """With `ends`, one value is beyond the example's range. Sorted rows keep both bounds."""
        high = max(low, high)
        rows = self.rng.integers(low, high, shape or (1,), endpoint=True)
        length = rows.shape[-1]
        if self._is_distinct and 1 < length <= high - low + 1:
            # Distinct by construction: sorted draws from a shorter range, each one step further on.
            rows = np.sort(self.rng.integers(low, high - length + 1, rows.shape, endpoint=True))
            rows = self.rng.permuted(rows + np.arange(length), axis=-1)
        if self.uses.is_divisor or (low < 0 < high and self.example.all()):  # It may be one.
            rows[rows == 0] = high or low or 1
        keeps_bounds = bool(self._direction) and self.uses.rows_of_table is None and length > 2
        if rows.size and (keeps_bounds or (ends and low < self._range[0])):
            np.put_along_axis(rows, rows.argmin(-1)[..., None], low, -1)
        if rows.size and (keeps_bounds or (ends and high > self._range[1])):
            np.put_along_axis(rows, rows.argmax(-1)[..., None], high, -1)
        return self._in_order(rows).reshape(shape).astype(self.example.dtype)

    def _further_draws(self) -> Variants:
        drawn = functools.partial(self._drawn, self.example.shape, *self._range)
        return {f"further integers ({draw + 1})": drawn for draw in range(_FURTHER_DRAWS)}

    def _ending_in(self, number: int) -> Array:
        """As rows of ids do that are padded or finished."""
        rows = self.example.copy()
        rows[..., rows.shape[-1] // 2 :] = number
        return rows

    def _in_order(self, rows: Array) -> Array:
        return np.sort(rows)[..., :: self._direction].copy() if self._direction else rows

    def _whole(self, numbers: Sequence[float]) -> list[int]:
        least, most = (
            max(self._limits[0], -_LARGEST_PLANTED),
            min(self._limits[1], _LARGEST_PLANTED),
        )
        whole = [int(n) for n in dict.fromkeys(numbers) if least <= n <= most and n == int(n)]
        return [n for n in whole if n or not self.uses.is_divisor]  # A runtime may die of it.

    def _shrunk_axes(self, shapes: Shapes) -> list[int]:
        """The new sizes of other inputs' axes that the example's values were valid indices of."""
        return [
            new
            for name, shape in self.shapes.items()
            for old, new in zip(shape, shapes[name], strict=True)
            if 0 < new <= self._range[1] < old
        ]


class Positions(Integers):
    """Rows that count up by one. They go on counting, from another start."""

    def variants(self, numbers: Sequence[float]) -> Variants:
        room = self._range[1] + (self.uses.rows_of_table is None) - int(self.example.max())
        if not 0 < room <= self._limits[1] - int(self.example.max()):
            return {}
        return {_OTHER: lambda: self.example + int(self.rng.integers(1, room, endpoint=True))}

    def last_resorts(self) -> Variants:
        return {}

    def stretched(self, shapes: Shapes) -> Array:
        starts = super().stretched(shapes)[..., :1]
        return np.asarray(starts + np.arange(shapes[self.name][-1]), starts.dtype)

    def fresh(self, shapes: Shapes) -> Array:
        return self.stretched(shapes)


class Permutation(Integers):
    def variants(self, numbers: Sequence[float]) -> Variants:
        return {_OTHER: lambda: np.roll(self.example, 1, -1)}

    def stretched(self, shapes: Shapes) -> Array:
        ranks = super().stretched(shapes).argsort(kind="stable").argsort(kind="stable")
        return np.asarray(ranks, self.example.dtype)

    def fresh(self, shapes: Shapes) -> Array:
        return self.rng.permuted(self.stretched(shapes), axis=-1)


@dataclass(frozen=True, eq=False)
class Lengths(Integers):
    """How much of each sequence counts. As in any padded batch, the longest fills its axis."""

    axis: tuple[str, int] = ("", 0)

    def variants(self, numbers: Sequence[float]) -> Variants:
        return {_OTHER: lambda: self._up_to(self.example.shape, self._range[1])}

    def stretched(self, shapes: Shapes) -> Array:
        lengths = super().stretched(shapes).astype(np.int64)
        longest = shapes[self.axis[0]][self.axis[1]]
        return np.asarray(-(-lengths * longest // lengths.max(initial=1)), self.example.dtype)

    def fresh(self, shapes: Shapes) -> Array:
        return self._up_to(shapes[self.name], shapes[self.axis[0]][self.axis[1]])

    def _up_to(self, shape: tuple[int, ...], longest: int) -> Array:
        least = min(self._range[0], 1)
        lengths = self.rng.integers(least, longest, shape, endpoint=True)
        if lengths.size:
            lengths[lengths.argmin()] *= least  # Offsets start at 0.
            lengths[lengths.argmax()] = longest
        # Equal lengths count as sorted the way that a packed sequence needs them.
        if self.example.min() == self.example.max():
            lengths = np.sort(lengths)[::-1]
        return self._in_order(lengths).astype(self.example.dtype)
