"""What an input is to its model, which says how it may be varied."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.core.tolerance import Array, is_inexact

Shapes = Mapping[str, tuple[int, ...]]
Variants = dict[str, Callable[[], Array]]
"""By label. Each is made only when it is tried, since an input may be large."""
_FEW_INTEGERS = 4


@dataclass(frozen=True, eq=False)
class Role:
    """As it stands, an input whose values stay, such as text."""

    name: str
    example: Array
    rng: np.random.Generator

    def first_variants(self) -> Variants:
        """Those that are tried before any other probe."""
        return {}

    def variants(self, numbers: Sequence[float]) -> Variants:
        """Inputs of the same kind as the example. `numbers` are what the model compares it with."""
        return {}

    def last_resorts(self) -> Variants:
        """For a model that has rejected all the variants."""
        return {}

    def extremes(self, numbers: Sequence[float]) -> Variants:
        """Unusual inputs, which are worth comparing only if they change the model's path."""
        return {}

    def stretched(self, shapes: Shapes) -> Array:
        """The example's own values in order, so what is sorted or in one piece stays so."""
        array = self.example
        for axis, size in enumerate(shapes[self.name]):
            if size != (old := array.shape[axis]):
                if not old:
                    return np.zeros(shapes[self.name], array.dtype)
                array = array.take(np.arange(size) * old // max(size, 1), axis)
        return array

    def fresh(self, shapes: Shapes) -> Array:
        """New values, since repeated rows would hide rows that get mixed up."""
        return self.stretched(shapes)

    def _planted(self, array: Array, numbers: Sequence[float], start: int = 0) -> Array:
        """With the numbers in turn in about half of its places."""
        result = np.array(array)
        places = self.rng.permutation(result.size)[: max(result.size // 2, min(len(numbers), 4))]
        with np.errstate(all="ignore"):
            result.flat[places] = np.resize(np.roll(numbers, -start), len(places))
        return result


@dataclass(frozen=True, eq=False)
class Empty(Role):
    """An input without elements, such as a cache before the first step. It grows into values."""

    rows_of_table: int | None = None

    def stretched(self, shapes: Shapes) -> Array:
        """The tamest values, which are still not all alike where they can differ safely."""
        shape, dtype = shapes[self.name], self.example.dtype
        if dtype.kind == "b" or "mask" in self.name.lower():
            return np.ones(shape, dtype)
        return (
            self.rng.random(shape).astype(dtype)
            if is_inexact(self.example)
            else super().stretched(shapes)
        )

    def fresh(self, shapes: Shapes) -> Array:
        shape, dtype = shapes[self.name], self.example.dtype
        if dtype.kind in "iu" and "mask" not in self.name.lower():
            most = min(self.rows_of_table or _FEW_INTEGERS, np.iinfo(dtype).max)
            return self.rng.integers(0, most, shape).astype(dtype)
        if is_inexact(self.example) and "mask" not in self.name.lower():
            return self.rng.standard_normal(shape).astype(dtype)
        return self.stretched(shapes)
