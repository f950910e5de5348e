"""Other values for flags and masks, which keep to the example's two values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.core.tolerance import Array
from onnxconform.probes.roles import Role, Shapes, Variants


class Switch(Role):
    def variants(self, numbers: Sequence[float]) -> Variants:
        return {f"{self.name} flipped": lambda: np.asarray(~self.example)}

    def fresh(self, shapes: Shapes) -> Array:
        """One for each row of a batch, of which the first stays."""
        flags = np.array(self.stretched(shapes))
        flags.reshape(-1)[1::2] ^= True
        return flags


@dataclass(frozen=True, eq=False)
class Mask(Role):
    """Positions that are kept or hidden, in no pattern that need hold."""

    kept: float = 1
    hidden: float = 0
    otherwise: Role | None = None
    """What it may be instead, since ones and zeros are also what people type for an example."""

    def variants(self, numbers: Sequence[float]) -> Variants:
        return {"another mask": lambda: self.rng.permuted(self.example, axis=self._axis)}

    def last_resorts(self) -> Variants:
        return self._hiding_nothing()

    def extremes(self, numbers: Sequence[float]) -> Variants:
        shape = self.example.shape
        variants = self._hiding_nothing() | {
            "a random mask": lambda: self._of(self.rng.random(shape) < 0.5),
            "a mask that keeps one position": lambda: self._of(_positions(shape, self._axis) == 0),
            "a mask that hides everything": lambda: self._of(np.zeros(shape, bool)),
        }
        if self.otherwise:
            variants |= self.otherwise.variants(numbers) | self.otherwise.extremes(numbers)
        return variants

    @property
    def _axis(self) -> int:
        return _sequence_axis(self.example)

    def _hiding_nothing(self) -> Variants:
        return {"a mask that hides nothing": lambda: self._of(np.ones(self.example.shape, bool))}

    def _of(self, is_kept: Array) -> Array:
        return np.where(is_kept, self.kept, self.hidden).astype(self.example.dtype)


class PaddingMask(Mask):
    """Each row keeps one stretch at either end, and never hides everything."""

    def variants(self, numbers: Sequence[float]) -> Variants:
        shape = self.example.shape
        return {
            "a mask with right padding": lambda: self._padded(shape),
            "a mask with left padding": lambda: np.flip(self._padded(shape), self._axis).copy(),
        }

    def stretched(self, shapes: Shapes) -> Array:
        array = super().stretched(shapes)
        is_kept = array == self.kept
        is_empty = ~is_kept.any(self._axis, keepdims=True)
        return self._of(is_kept | is_empty) if is_empty.any() else array

    def fresh(self, shapes: Shapes) -> Array:
        return self._padded(shapes[self.name])

    def padding(self, array: Array) -> Array:
        """The positions that it hides, by batch and by place in the sequence."""
        rest = [axis for axis in range(1, array.ndim) if axis != self._axis % array.ndim]
        return np.asarray((array == self.hidden).all(tuple(rest)))

    def _padded(self, shape: tuple[int, ...]) -> Array:
        """In a batch of several the first is full, and the others follow by length."""
        length, rows = shape[self._axis], shape[0] if len(shape) + self._axis else 1
        lengths = np.sort(self.rng.integers(1, max(length, 2), rows))[::-1]
        if rows > 1:
            lengths[0] = length
        return self._of(
            _positions(shape, self._axis) < lengths.reshape(-1, *[1] * (len(shape) - 1))
        )


class CausalMask(Mask):
    """A triangle in its last two axes, which it stays at any size."""

    def variants(self, numbers: Sequence[float]) -> Variants:
        return {}

    def extremes(self, numbers: Sequence[float]) -> Variants:
        return self._hiding_nothing()

    def stretched(self, shapes: Shapes) -> Array:
        *_, rows, columns = shape = shapes[self.name]
        return self._of(np.broadcast_to(np.tri(rows, columns, max(columns - rows, 0), bool), shape))


def mask_of(plain: Role, values: tuple[float, float], otherwise: Role | None) -> Mask:
    """The kind of mask that an input is. It has no other than these two `values`."""
    array, (kept, hidden) = plain.example, values
    as_mask = functools.partial(_mask, plain, otherwise)
    if array.ndim > 1 and 1 < array.shape[-2] <= array.shape[-1]:
        rows, columns = array.shape[-2:]
        triangle = np.tri(rows, columns, columns - rows, bool)
        if (array == np.where(triangle, kept, hidden)).all():
            return as_mask(CausalMask, kept, hidden)
        if (array == np.where(triangle, hidden, kept)).all():
            return as_mask(CausalMask, hidden, kept)
    scattered = as_mask(Mask, kept, hidden)
    axis = _sequence_axis(array)
    lines = np.moveaxis(array == kept, axis, -1).reshape(-1, array.shape[axis])
    if (np.count_nonzero(lines[:, 1:] != lines[:, :-1], axis=1) > 1).any():
        return scattered
    # Some masks mark what is hidden. A full row shows that, or else their name does.
    full = lines[(lines == lines[:, :1]).all(1), 0]
    if full.any() and not full.all():
        return scattered
    is_inverted = not full.any() if full.size else "pad" in plain.name and not lines[:, 0].any()
    return as_mask(PaddingMask, *((hidden, kept) if is_inverted else (kept, hidden)))


def _mask(
    plain: Role, otherwise: Role | None, kind: type[Mask], kept: float, hidden: float
) -> Mask:
    return kind(plain.name, plain.example, plain.rng, kept, hidden, otherwise)


def _sequence_axis(mask: Array) -> int:
    """The last, unless that is only there to be broadcast, as in (batch, time, 1)."""
    return -2 if mask.ndim > 2 and mask.shape[-1] == 1 else -1


def _positions(shape: tuple[int, ...], axis: int) -> Array:
    """Of each element, along that axis."""
    along = np.arange(shape[axis]).reshape(-1, *[1] * (-1 - axis))
    return np.broadcast_to(along, shape)
