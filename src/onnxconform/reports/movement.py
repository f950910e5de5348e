"""How the accuracy of a case's outputs has moved between two results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from onnxconform.core.accuracy import Metrics
from onnxconform.results.records import Record

# Above this, float32's rounding is all that is left, and it differs from machine to machine.
_EXACT_DB = 120.0
_LEAST_DB = 0.1
_LEAST_SHARE_OF_MAX_ABS = 0.1
_DIGITS = {"sqnr_db": 4, "cosine": 6, "top1": 4, "max_abs": 3}


class Movement(NamedTuple):
    output: str
    old: Metrics
    new: Metrics

    @property
    def gain_db(self) -> float:
        old, new = (min(side.sqnr_db, _EXACT_DB) for side in (self.old, self.new))
        return 0.0 if old == new else new - old

    @property
    def is_noticeable(self) -> bool:
        old, new = self.old, self.new
        if min(old.sqnr_db, new.sqnr_db) >= _EXACT_DB:
            return False
        is_as_far_off = math.isclose(old.max_abs, new.max_abs, rel_tol=_LEAST_SHARE_OF_MAX_ABS)
        return abs(self.gain_db) >= _LEAST_DB or old.top1 != new.top1 or not is_as_far_off

    def __str__(self) -> str:
        moved = []
        for name, digits in _DIGITS.items():
            sides = [getattr(side, name) for side in (self.old, self.new)]
            old, new = ("none" if x is None else f"{x:.{digits}g}" for x in sides)
            moved += [f"{name} {old} -> {new}"] if old != new else []
        return f"{self.output}: {', '.join(moved)}"


def movements(old: Record | None, new: Record | None) -> list[Movement]:
    """Of the outputs that both have, the largest loss first."""
    before, after = (dict(_metrics_in(side)) if side else {} for side in (old, new))
    has_several = any(number > 1 for number, _ in (*before, *after))
    found = (
        Movement(f"check {number}, {path}" if has_several else path, metrics, after[number, path])
        for (number, path), metrics in before.items()
        if (number, path) in after
    )
    return sorted((each for each in found if each.is_noticeable), key=lambda each: each.gain_db)


def _metrics_in(record: Record) -> Iterator[tuple[tuple[int, str], Metrics]]:
    for number, check in enumerate(record.checks, 1):
        yield from (((number, path), each) for path, each in check.metrics.items())
