"""The rounding of a runtime that computes float32 graphs in float16, as `precision` says."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from onnxconform.comparison.allowances.allowance import Claim, RoundingAllowance
from onnxconform.comparison.float16 import Float16Runs, tolerance_for
from onnxconform.comparison.judgements import Excuse, InputRecord
from onnxconform.core.compare import Miss, by_output, count_of, nonempty
from onnxconform.core.tolerance import distance, is_inexact, widen
from onnxconform.graph.dataflow import selects_by_value

# Rounding is soon explained. If this many runs leave much, the rest would be wasted.
_RUNS_BEFORE_GIVING_UP = 8
_MANY = 16
# A selection may have more or fewer rows than any run, by this many times their own range.
_FURTHER_ROWS = 1


class Float16(RoundingAllowance):
    """An element may be what it is in some run of the graph in float16, or lie between those."""

    gives_way = False  # The caller has asked for it, and a case's tolerance is for float32.

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        if not (runs := claim.in_float16):
            return misses
        left, hopeless = misses, max(_MANY, count_of(misses) // 10)
        for count in runs.widening():
            left = nonempty(
                miss for n, own in by_output(left).items() for miss in _outside(claim, runs, n, own)
            )
            if not left or (count >= _RUNS_BEFORE_GIVING_UP and count_of(left) >= hopeless):
                break
        shifted = {n for n in by_output(left) if _has_other_rows(claim, runs, n)}
        return [miss for miss in left if miss.output_index not in shifted]

    def explains_shape(self, claim: Claim, position: int) -> bool:
        if not (runs := claim.in_float16):
            return False
        is_inside = any(_is_inside(claim, runs, position) for _ in runs.widening())
        return is_inside or _has_other_rows(claim, runs, position)

    def shows_nothing(self, claim: Claim, position: int, excused: int) -> bool:
        runs, output, got = claim.in_float16, claim.expected[position], claim.actual[position]
        assert runs is not None
        if len(runs.envelopes[position]) > 1 and not _is_inside(claim, runs, position):
            return True
        if got.shape != output.value.shape or _mostly_agrees(claim, position):
            return False
        counts = np.ones(got.size, bool) if output.counts is None else output.counts.ravel()
        if not (counts & (output.value != 0).ravel()).any():
            return not is_inexact(got) and excused == np.count_nonzero(counts)
        envelope = runs.envelopes[position][got.shape]
        return any(not (envelope.is_telling & counts).any() for _ in runs.widening())

    def topic(self, excuse: Excuse) -> Hashable:
        return "float16"

    def note(self, excuse: Excuse, record: InputRecord) -> str:
        return ""


def _outside(claim: Claim, runs: Float16Runs, position: int, misses: list[Miss]) -> list[Miss]:
    got = claim.actual[position]
    if (envelope := runs.envelopes[position].get(got.shape)) is None:
        return misses
    is_outside = ~envelope.admits(got)
    return [miss.only(is_outside[miss.where]) for miss in misses]


def _is_inside(claim: Claim, runs: Float16Runs, position: int) -> bool:
    got = claim.actual[position]
    envelope = runs.envelopes[position].get(got.shape)
    return envelope is not None and bool(envelope.admits(got).all())


def _has_other_rows(claim: Claim, runs: Float16Runs, position: int) -> bool:
    """Whether rounding decides how many rows are selected. One more shifts all the later ones."""
    graph, got = claim.model.graph, claim.actual[position].shape
    shapes = np.array([shape for shape in runs.envelopes[position] if len(shape) == len(got)])
    if len(shapes) < 2 or not selects_by_value(graph, [value.name for value in graph.output]):
        return False
    least, most = shapes.min(0), shapes.max(0)
    reach = _FURTHER_ROWS * (most - least)
    return bool(((got >= least - reach) & (got <= most + reach)).all())


def _mostly_agrees(claim: Claim, position: int) -> bool:
    """In the elements that zeros would fail. That shows enough, and spares the runs."""
    output, got = claim.expected[position], claim.actual[position]
    allowed = tolerance_for(output) if is_inexact(got) else 0
    matters = np.abs(widen(output.value)).ravel() > allowed
    matters &= True if output.counts is None else output.counts.ravel()
    agrees = (distance(got, output.value) <= allowed) | (got == output.value).ravel()
    return bool(2 * np.count_nonzero(agrees & matters) > np.count_nonzero(matters))
