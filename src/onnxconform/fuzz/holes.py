"""What the holes in the tables' forms stand for."""

from __future__ import annotations

import functools
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.evaluation import Evaluation, dtype_name
from onnxconform.fuzz.operators import SUBJECTS, Form, Hole
from onnxconform.fuzz.program import Leaf, LeafKind, Literal, Statement, Variable
from onnxconform.fuzz.values import (
    DYNAMIC_SIZE,
    NEAR_NEUTRAL,
    ODD_DTYPES,
    PLAIN_DTYPE,
    Style,
    axis,
    dtype_literal,
    in_place_of,
    number_literal,
    plain_literal,
    subscript_literal,
)

_NUMBERS = (2, 3, -2, 0, 1, -1, 1.5, 0.5, -2.5, 2.0, *NEAR_NEUTRAL)
_ODD_NUMBERS = (*_NUMBERS, True)
_NEARLY_ZEROS = ([0], [0], [0, 1.5], [1.5, 0], [-1.5, 1.5], [-1.5], [0.005], [1])
_SUBSCRIPTS = ("0", "-1", "1:", ":-1", "::2", "1::2", "-2:", ":9", "-9:2", "1:1", ":", "None")
_HELD = (LeafKind.CONSTANT, LeafKind.PARAMETER)


class Holes:
    """Draws the arguments of one statement. A cached name has one value throughout it."""

    inf = math.inf

    def __init__(
        self,
        style: Style,
        so_far: Evaluation,
        chain: Sequence[str],
        picks: Mapping[int, int] | None = None,
    ) -> None:
        """`chain` has a motif's values so far, and ends with the subject.

        With `picks`, which are by place, a hole gets that choice or else its first.
        """
        self.new_leaves: dict[str, Leaf] = {}
        self._style, self._rng, self._so_far, self._chain = style, style.rng, so_far, chain
        self._picks = picks
        self._subject = subject = so_far.values[chain[-1]]
        self.start = tuple(so_far.values[chain[0]].shape)
        self._dtype = dtype_name(subject)
        self.shape, self.rank = tuple(subject.shape), subject.ndim
        self.first, self.last = (self.shape[0], self.shape[-1]) if self.shape else (1, 1)
        self.channels = self.shape[1] if self.rank > 1 else 1
        self.inner = self.shape[-2] if self.rank > 1 else self.last

    def statement(self, form: Form) -> Statement | None:
        """None if the form does not take the subject, or asks for an axis that it lacks."""
        if not form.takes(self._subject):
            return None
        try:
            arguments = tuple(itertools.starmap(self._filled, enumerate(form.holes)))
        except (IndexError, ValueError):
            return None
        result = None if form.writes else f"result{len(self._so_far.statements)}"
        return Statement(form.operator, form.code, arguments, result)

    def __getitem__(self, name: str) -> Any:
        """This makes it the namespace in which holes are evaluated."""
        if name in SUBJECTS:
            return Variable(self._chain[-1])
        if name[0] == "v" and name[1:].isdecimal():
            return Variable(self._chain[int(name[1:])])
        if name not in vars(self) and name not in vars(Holes):
            raise KeyError(name)
        return getattr(self, name)

    def _filled(self, place: int, hole: Hole) -> Variable | Literal:
        first = self._evaluated(hole.choices[0])
        if self._picks is not None:
            choice = self._picks.get(place, 0)
        else:
            is_varied = len(hole.choices) > 1 and self._rng.random() < self._style.variety
            choice = self._rng.randrange(1, len(hole.choices)) if is_varied else 0
        if not choice:
            return first
        chosen = self._evaluated(hole.choices[choice])
        if isinstance(chosen, Variable) or isinstance(first, Variable) or chosen == first:
            return chosen
        return in_place_of(first, chosen, hole.keyword)

    def _evaluated(self, expression: str) -> Variable | Literal:
        value = eval(_compiled(expression), {}, self)  # type: ignore[arg-type]
        return value if isinstance(value, Variable | Literal) else plain_literal(value)

    # Axes, sizes and positions.

    @cached_property
    def _axes(self) -> list[int]:
        return self._rng.sample(range(self.rank), self.rank) or [0]

    def _axis(self, position: int, rank: int) -> Literal:
        return axis([position], rank, from_the_end=self._rng.random() < 0.4)

    @cached_property
    def dim(self) -> Literal:
        return self._axis(self._axes[0], self.rank)

    @property
    def other_dim(self) -> Literal:
        return self._axis(self._axes[-1], self.rank)

    @property
    def single_dim(self) -> Literal:
        """One of size 1."""
        return self._axis(next(a for a in self._axes if self.shape[a] == 1), self.rank)

    @property
    def new_dim(self) -> Literal:
        return self._axis(self._rng.randint(0, self.rank), self.rank + 1)

    @property
    def dims(self) -> Literal:
        return axis(self._axes[:2], self.rank, from_the_end=self._rng.random() < 0.4, listed=True)

    @property
    def order(self) -> Literal:
        return axis(self._axes, self.rank, from_the_end=self._rng.random() < 0.2, listed=True)

    @property
    def size(self) -> int:
        """That of `dim`."""
        return self.shape[self._axes[0]] if self.shape else 1

    @cached_property
    def n(self) -> int:
        return self._rng.choice((1, 2, 2, 3, self.last))

    @cached_property
    def m(self) -> int:
        return self._rng.randint(1, 3)

    def along(self, size: int) -> list[int]:
        """The subject's shape, with this size at `dim`."""
        return [size if a == self._axes[0] else own for a, own in enumerate(self.shape)]

    @property
    def without_dim(self) -> list[int]:
        return [size for a, size in enumerate(self.shape) if a != self._axes[0]]

    @property
    def index(self) -> Literal:
        position = self._rng.randrange(self.size or 1)
        if self._rng.random() < 0.6:
            return Literal(str(position), plainer=(Literal("0"),))
        return Literal(str(position - self.size), "negative index", (Literal(str(position)),))

    @property
    def subscript(self) -> Literal:
        parts = self._rng.choices(_SUBSCRIPTS, k=self._rng.randint(1, min(self.rank, 3)))
        if self._rng.random() < 0.3:
            parts.insert(self._rng.randint(0, len(parts)), "...")
        return subscript_literal(parts)

    @property
    def sizes(self) -> Literal:
        """Another shape with as many elements."""
        sizes = self._rng.sample([*self.shape, 1], self.rank + 1)
        if len(sizes) > 1 and self._rng.random() < 0.7:
            sizes[:2] = [sizes[0] * sizes[1]]
        if self._rng.random() < 0.5:
            sizes[self._rng.randrange(len(sizes))] = -1
        return Literal(str(tuple(sizes)), plainer=(Literal("(-1,)"),))

    @property
    def expanded(self) -> tuple[int, ...]:
        own = (self._rng.choice((-1, self.m if size == 1 else size)) for size in self.shape)
        first = self.n
        return (first, *own) if self._rng.random() < 0.5 or not self.rank else tuple(own)

    @property
    def repeats(self) -> tuple[int, ...]:
        return tuple(self._rng.choices((1, 1, 2), k=max(1, self.rank + self._rng.randint(0, 1))))

    @property
    def padding(self) -> Literal:
        amounts = self._rng.choices((0, 1, 1, 2, -1), k=2 * self._rng.randint(1, min(self.rank, 2)))
        padding = Literal(str(tuple(map(abs, amounts))))
        return Literal(str(tuple(amounts)), "crop", (padding,)) if -1 in amounts else padding

    # Numbers and dtypes.

    @property
    def number(self) -> Literal:
        return number_literal(self._rng.choice(_ODD_NUMBERS if self._style.is_odd else _NUMBERS))

    @cached_property
    def _bounds(self) -> list[float]:
        """Of one type: the dynamo exporter takes no integer beside a float."""
        bounds = sorted(self._rng.sample((-2, -1, -0.5, 0, 0.5, 1, 2.5, 6), 2))
        return [*map(float, bounds)] if any(isinstance(x, float) for x in bounds) else bounds

    @property
    def low(self) -> Literal:
        return number_literal(self._bounds[0], plainest=0)

    @property
    def high(self) -> Literal:
        return number_literal(self._bounds[1])

    @property
    def dtype(self) -> Literal:
        return dtype_literal(self._rng.choice((PLAIN_DTYPE, PLAIN_DTYPE, *ODD_DTYPES)))

    @property
    def any_dtype(self) -> Literal:
        return dtype_literal(self._rng.choice(sorted({PLAIN_DTYPE, *ODD_DTYPES} - {"int8"})))

    def dtype_named(self, name: str) -> Literal:
        return dtype_literal(name)

    @property
    def wide_dtype(self) -> Literal | None:
        """Seldom any, in a random program that is not about dtypes."""
        is_plain = self._picks is None and list(self._style.dtypes) == [PLAIN_DTYPE]
        if is_plain and self._rng.random() < 0.8:
            return None
        return dtype_literal(self._rng.choice(("float32", "float64", "int64", "int32")))

    # Tensors of data: a value that the program has already, or a new leaf.

    @property
    def y(self) -> Variable:
        """One that broadcasts with the subject."""
        shape = self._smaller_shape()
        if self._rng.random() < 0.1:
            shape = [self.m, *(size if size != 1 else self.n for size in self.shape)]
        return self._data(shape, self._partner_dtype(), lambda own: _broadcast(own, self.shape))

    @property
    def onto(self) -> Variable:
        """One that broadcasts to the subject's shape."""
        return self._data(self._smaller_shape(), self._partner_dtype(), self._fits_onto)

    @property
    def same(self) -> Variable:
        return self._data(self.shape, self._partner_dtype())

    @property
    def floats_onto(self) -> Variable:
        return self._data(self._smaller_shape(), PLAIN_DTYPE, self._fits_onto)

    @property
    def floats_like(self) -> Variable:
        return self.floats_of(*self.shape)

    def floats_of(self, *shape: int) -> Variable:
        return self._data(shape, PLAIN_DTYPE)

    def tensor(self, *shape: int) -> Variable:
        return self._data(shape, self._dtype)

    def weight(self, *shape: int) -> Variable:
        return self._leaf(self._style.values(shape, self._dtype), self._style.weights)

    def positive(self, *shape: int) -> Variable:
        values = np.abs(self._style.values(shape, PLAIN_DTYPE)) + 0.5
        return self._leaf(np.asarray(values, self._dtype), self._style.weights)

    def ascending(self, length: int) -> Variable:
        return self._leaf(np.sort(self._style.values([length], self._dtype)), self._style.weights)

    @property
    def k(self) -> Variable:
        per_channel = [self.channels, *[1] * (self.rank - 2)]
        ones = [[], [], [1], [1] * self.rank, [1] * (self.rank + 1)]
        shape = self._rng.choice([*ones, per_channel, [self.last], self._smaller_shape()])
        values = self._style.values(shape, self._dtype)
        if self._rng.random() < 0.4:
            values[...] = abs(self._rng.choice(NEAR_NEUTRAL))
        return self._leaf(values, _HELD)

    def constant(self, values: float | Sequence[float], *shape: int) -> Variable:
        return self._leaf(np.resize(values, shape).astype(self._dtype), _HELD)

    def neutral(self, value: float) -> Variable:
        """It leaves the values as they are, but may add axes, or differ in one place."""
        shape = self._rng.choice([[], [], [1], [1] * (self.rank + 1), [2, *[1] * self.rank]])
        if self._rng.random() < 0.2:
            return self.constant([value, value + 2], self.last)
        return self.constant(value, *shape)

    def nearly_zeros(self, length: int) -> Variable:
        return self.constant(self._rng.choice(_NEARLY_ZEROS), length)

    @property
    def bound(self) -> Variable:
        """Mostly one value, as an optimizer wants for a bound."""
        values = self._rng.sample((-2, -1, -0.5, 0, 0.5, 1, 2), 3)
        shape = self._rng.choice([[], [], [], [1], [self.last]])
        return self._leaf(np.resize(values, shape).astype(self._dtype), self._style.weights)

    def operand(self, step: int, place: int) -> Variable | Literal:
        """An argument of an earlier step of the motif."""
        return self._so_far.statements[step - len(self._chain) + 1].arguments[place]

    # Masks and indices.

    @property
    def mask(self) -> Variable:
        return self._mask(self._smaller_shape())

    @property
    def whole_mask(self) -> Variable:
        return self._mask(self.shape)

    @property
    def row_mask(self) -> Variable:
        return self._mask(self.shape[:1])

    def mask_of(self, *shape: int) -> Variable:
        return self._mask(shape)

    def listed(self, *positions: int) -> Variable:
        return Variable(self._leaf(np.array(positions, np.int64), _HELD[:1]).name, selects=True)

    def indices_below(self, size: int, *shape: int) -> Variable:
        return self._integers(shape, 0, size)

    def indices(self, *shape: int) -> Variable:
        """Positions along `dim`."""
        return self._integers(shape, 0, self.size)

    def signed_indices(self, *shape: int) -> Variable:
        return self._integers(shape, self._rng.choice((0, -self.size)), self.size)

    def rows(self, *shape: int) -> Variable:
        return self._integers(shape, self._rng.choice((0, -self.first)), self.first)

    def indices_of_rows(self, *shape: int) -> Variable:
        return self._integers(shape, 0, self.first)

    def columns(self, *shape: int) -> Variable:
        return self._integers(shape, self._rng.choice((0, -self.last)), self.last)

    @property
    def classes(self) -> Variable:
        return self._integers([self.first, *self.shape[2:]], 0, self.channels)

    @property
    def counts(self) -> Variable:
        return self._integers([self.size], 0, 3)

    def _mask(self, shape: Sequence[int]) -> Variable:
        return Variable(self._data(shape, "bool").name, selects=True)

    def _integers(self, shape: Sequence[int], start: int, stop: int) -> Variable:
        drawn = self._rng.choices(range(start, stop or 1), k=math.prod(shape))
        leaf = self._leaf(np.array(drawn, np.int64).reshape(shape), self._style.kinds)
        return Variable(leaf.name, selects=True)

    def _partner_dtype(self) -> str:
        dtypes = self._style.dtypes
        return self._rng.choice(dtypes) if len(dtypes) > 1 else self._dtype

    def _smaller_shape(self) -> list[int]:
        if self._rng.random() < 0.5:
            return list(self.shape)
        trailing = self.shape[self._rng.randint(0, self.rank) :]
        return [size if self._rng.random() < 0.7 else 1 for size in trailing]

    def _fits_onto(self, shape: Sequence[int]) -> bool:
        pairs = zip(reversed(shape), reversed(self.shape), strict=False)
        return len(shape) <= self.rank and all(own in (1, size) for own, size in pairs)

    def _data(
        self, shape: Sequence[int], dtype: str, fits: Callable[[torch.Size], bool] | None = None
    ) -> Variable:
        if self._rng.random() < 0.5:
            existing = [
                name
                for name, value in self._so_far.values.items()
                if dtype_name(value) == dtype and (name != self._chain[-1] or self.m == 1)
                if (fits(value.shape) if fits else value.shape == tuple(shape))
            ]
            if existing:
                return Variable(self._rng.choice(existing))
        return self._leaf(self._style.values(shape, dtype), self._style.kinds)

    def _leaf(self, values: Array, kinds: Sequence[LeafKind]) -> Variable:
        name = f"leaf{len(self._so_far.statements)}_{len(self.new_leaves)}"
        kind = LeafKind.INPUT if DYNAMIC_SIZE in values.shape else self._rng.choice(kinds)
        self.new_leaves[name] = Leaf(kind, values)
        return Variable(name)


@functools.cache
def _compiled(expression: str) -> types.CodeType:
    return compile(expression, "<hole>", "eval")


def _broadcast(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(one == other or 1 in (one, other) for one, other in pairs)
