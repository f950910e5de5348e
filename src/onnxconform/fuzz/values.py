"""The dtypes, shapes, values and Python literals that a program draws, and their plain forms."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.program import LeafKind, Literal

PLAIN_DTYPE = "float32"
ODD_DTYPES = ("int64", "int64", "int32", "uint8", "int8", "bool", "bool", "float16", "float64")
DYNAMIC_SIZE = 7
"""No other axis is drawn with this size, so those that have it are the dynamic ones."""
NEAR_NEUTRAL = (0.0, 1.0, 1.0, -1.0, 1e-8, -1e-7, 1.000004, 0.999996)
# Many functions have a value only in one of the narrower ranges.
_RANGES = ((-3, 3), (-3, 3), (-3, 3), (-1, 1), (0.1, 0.9), (0.1, 0.9), (1.1, 3), (-0.9, -0.1))
_ODD_SHARE = 0.5
_LARGE = (-120, 120)
_SIZES = (1, 2, 2, 3, 3, 4, 4, 5)
_PLAIN_SIZES = (*_SIZES, 2, 3, 4)
SCALAR = "scalar"
_ODD_SUBSCRIPTS = {"None": "new axis", "1:1": "empty slice", "...": "ellipsis"}


@dataclass(frozen=True)
class Style:
    """Each program keeps to a few oddities, so that one of them does not mask all the others.

    Plain programs seldom fail, so they are long, and test pairs of operators. Odd ones are short.
    """

    rng: random.Random
    is_odd: bool = False
    length: int = 1
    variety: float = 0.0
    """How often a hole gets another of its choices than the first."""
    dtypes: Sequence[str] = (PLAIN_DTYPE,)
    span: tuple[float, float] = (0.1, 0.9)
    ranks: Sequence[int] = (2, 3, 3, 4, 4, 4)
    sizes: Sequence[int] = _SIZES
    kinds: Sequence[LeafKind] = (LeafKind.INPUT,)
    """Of the leaves that are not weights."""
    weights: Sequence[LeafKind] = (*[LeafKind.PARAMETER] * 2, LeafKind.CONSTANT, LeafKind.INPUT)
    is_coarse: bool = False
    """Whether values are halves, so that there are ties, zeros and values at a threshold."""
    is_dynamic: bool = False

    @classmethod
    def draw(cls, rng: random.Random) -> Style:
        is_odd = rng.random() < _ODD_SHARE

        def oddly(chance: float) -> bool:
            return is_odd and rng.random() < chance

        dtypes = [rng.choice(ODD_DTYPES) if oddly(0.6) else PLAIN_DTYPE]
        dtypes += [rng.choice((PLAIN_DTYPE, *ODD_DTYPES))] if oddly(0.3) else []
        inputs = rng.choice((1, 3, 12) if is_odd else (4, 12))
        return cls(
            rng,
            is_odd=is_odd,
            length=rng.randint(2, 4) if is_odd else rng.randint(11, 18),
            variety=0.5 if is_odd else 0.25,
            dtypes=dtypes,
            span=_LARGE if oddly(0.06) else rng.choice(_RANGES),
            ranks=(0, 0, 1, 1, 2) if oddly(0.45) else (5,) if oddly(0.03) else cls.ranks,
            sizes=(0, 1, 2, 3) if oddly(0.1) else _SIZES if is_odd else _PLAIN_SIZES,
            kinds=[LeafKind.INPUT] * inputs + [LeafKind.CONSTANT, LeafKind.PARAMETER],
            is_coarse=rng.random() < (0.5 if is_odd else 0.15),
            is_dynamic=rng.random() < (0.2 if is_odd else 0.05),
        )

    def shape(self) -> tuple[int, ...]:
        shape = self.rng.choices(self.sizes, k=self.rng.choice(self.ranks))
        if len(shape) > 3:
            shape[0] = min(shape[0], 2)
        if shape and self.is_dynamic:
            shape[self.rng.randrange(len(shape))] = DYNAMIC_SIZE
        return tuple(shape)

    def values(self, shape: Sequence[int], dtype: str) -> Array:
        """With few digits, since a finding's script spells them out."""
        share = np.array([self.rng.random() for _ in range(math.prod(shape))]).reshape(shape)
        low, high = self.span
        if dtype == "bool":
            values = share < 0.5
        elif "int" in dtype:
            reach = 100 if self.span == _LARGE else 6
            lowest = 1 if low > 0 else 0 if dtype == "uint8" else -reach
            values = np.floor(lowest + share * (reach + 1 - lowest))
        else:
            values = low + share * (high - low)
            values = np.round(2 * values) / 2 if self.is_coarse else np.round(values, 2)
        return np.asarray(values + 0, dtype)  # Adding 0 leaves no negative zero.


def plain_literal(value: object) -> Literal:
    return Literal("torch.inf" if value == math.inf else repr(value))


def in_place_of(usual: Literal, chosen: Literal, keyword: str) -> Literal:
    """A choice other than the first. A word is its own trait, and a number has its keyword's."""
    trait = chosen.trait or keyword
    if chosen.text[0] == "'" and chosen.text[1].isalpha():
        trait = chosen.text.strip("'")
    elif keyword and chosen.text in ("None", "False"):
        trait = f"{keyword}={chosen.text}"
    return Literal(chosen.text, trait, (*usual.plainer, usual, *chosen.plainer))


def axis(
    positions: Sequence[int], rank: int, *, from_the_end: bool, listed: bool = False
) -> Literal:
    def text(offset: int) -> str:
        axes = tuple(position - offset for position in positions)
        return str(axes if listed else axes[0])

    counted_forward = Literal(text(0), plainer=() if listed else (Literal("0"),))
    if not from_the_end:
        return counted_forward
    return Literal(text(max(rank, 1)), "negative dim", (counted_forward,))


def number_literal(number: float, plainest: int = 2) -> Literal:
    def literal(value: float) -> Literal:
        return Literal(str(value), SCALAR if repr(value) == repr(plainest) else _trait_of(value))

    own = literal(number)
    plainer = [literal(plainest)]
    plainer += [literal(plainest + 0.5)] if isinstance(number, float) else []
    plainer += [literal(-2)] if number < 0 else []
    return Literal(own.text, own.trait, tuple(each for each in plainer if each != own))


def subscript_literal(parts: Sequence[str]) -> Literal:
    def literal(*parts: str, plainer: tuple[Literal, ...] = ()) -> Literal:
        traits = (trait for part, trait in _ODD_SUBSCRIPTS.items() if part in parts)
        return Literal(", ".join(parts), next(traits, ""), plainer)

    fewer = itertools.combinations(parts, len(parts) - 1)
    simpler = dict.fromkeys([("0",), (":1",), *zip(parts), *filter(None, fewer)])
    return literal(*parts, plainer=tuple(literal(*each) for each in simpler))


def dtype_literal(name: str) -> Literal:
    plainer = dict.fromkeys((PLAIN_DTYPE, "int64" if "int" in name else PLAIN_DTYPE))
    others = (Literal(f"torch.{other}", f"to {other}") for other in plainer if other != name)
    return Literal(f"torch.{name}", f"to {name}", tuple(others))


def _trait_of(number: float) -> str:
    if isinstance(number, bool):
        return f"bool {SCALAR}"
    for neutral in (0, 1):
        if abs(number - neutral) < 1e-3:
            return f"{SCALAR} {neutral}" if number == neutral else f"{SCALAR} near {neutral}"
    if number < 0:
        return f"negative {SCALAR}"
    return f"float {SCALAR}" if isinstance(number, float) else SCALAR
