"""Finding the few of many items that a failure needs."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def fewest(items: Sequence[T], still_fails: Callable[[list[T]], bool]) -> list[T]:
    """Halve while a half fails, since most faults need one item. Then bisect for each needed one.

    The last list for which `still_fails` is true is the one that is returned.
    """
    open_items = list(items)
    while len(open_items) > 1:
        halves = open_items[: len(open_items) // 2], open_items[len(open_items) // 2 :]
        if (half := next(filter(still_fails, halves), None)) is None:
            break
        open_items = half
    needed: list[T] = []

    def suffices(count: int) -> bool:
        return still_fails(open_items[:count] + needed)

    while open_items and not (needed and suffices(0)):
        # The shortest prefix that will do ends with an item that is needed.
        count = bisect.bisect_left(range(len(open_items)), True, lo=1, key=suffices)
        *open_items, last = open_items[:count]
        needed.insert(0, last)
    return needed
