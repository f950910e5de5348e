"""Python values as arguments: what is unusual about each, and what it shrinks to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnxconform.fuzz.program import Literal
from onnxconform.fuzz.style import PLAIN_DTYPE

SCALAR = "scalar"
_ODD_SUBSCRIPTS = {"None": "new axis", "1:1": "empty slice", "...": "ellipsis"}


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
