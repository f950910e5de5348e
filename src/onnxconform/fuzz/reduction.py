"""Finding the few of many items that a failure needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def fewest(items: Sequence[T], still_fails: Callable[[list[T]], bool]) -> list[T]:
    """Halve while a half fails, since most faults need one item. Then delete ever shorter runs."""
    kept = list(items)
    while len(kept) > 1:
        halves = kept[: len(kept) // 2], kept[len(kept) // 2 :]
        if (half := next(filter(still_fails, halves), None)) is None:
            break
        kept = half
    run = len(kept) // 4 or 1
    while len(kept) > 2:
        before = len(kept)
        for start in reversed(range(0, len(kept), run)):
            rest = kept[:start] + kept[start + run :]
            if rest and still_fails(rest):
                kept = rest
        if run == 1 and len(kept) == before:
            break
        run = run // 2 or 1
    return kept
