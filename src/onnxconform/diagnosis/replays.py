"""Clearing an operator by running it again, on what the graph has in the place of an operand.

If it then gives the graph's wrong result, it has only passed an error on, or magnified it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import Array, default_rtol, in_blocks, is_inexact, widen
from onnxconform.diagnosis.alignment import (
    FEW,
    Alignment,
    data_in,
    has_the_form,
    is_elementary,
    is_equal,
    is_idle,
    is_named_after,
    is_near,
    lookalikes,
    neighbourhood,
)
from onnxconform.diagnosis.counterparts import Counterparts, is_telling
from onnxconform.verifier.trace import Trace, TracedValue

# An operand explains a wrong result if it leaves no more than this share of the squared error.
_LEFT_OVER = 0.01
_FUSED_WITH_THE_ONE_BEFORE = ("aten.batch_norm", "aten.add")
_LEAVE_NO_NODE = ("aten.dropout", "aten.contiguous", "aten.detach", "aten.clone")
Twins = tuple[TracedValue, TracedValue]
"""A value of eager's, and what the graph has in its place."""


@dataclass(frozen=True)
class Replays:
    sides: Alignment
    wrong: Sequence[TracedValue]
    """The graph's first suspects."""

    def wrong_operand(
        self, value: TracedValue, twin: TracedValue | None, among: Sequence[TracedValue] = ()
    ) -> Twins | None:
        """The one that explains the graph's result. Without a `twin`, that result is guessed."""
        replayed = functools.cache(functools.partial(_replayed, value))
        operands = [x for x in value.parents if x.call and (x in among or not among)]
        for end, result in self._results(value, twin):
            if not (error := _error(end.array, result.array)):
                continue
            for operand in itertools.filterfalse(self.sides.is_beyond_doubt, operands):
                likely, unlikely = self._versions(operand, value, result)
                for version in (*likely, *unlikely):
                    again = replayed(operand, version)
                    again = again if end is value else _replayed(end, value, again)
                    explains = _error(again.array, result.array) < _LEFT_OVER * error
                    if explains and (version in likely or self._carries_on(operand, version)):
                        return operand, version
        return None

    def twin_of(self, value: TracedValue) -> TracedValue | None:
        """What the graph gives to the operators that read it."""
        readers = self.sides.readers
        same = neighbourhood([value], lambda each: filter(is_idle, readers[each]))
        later = [x for each in same for x in readers[each] if x.is_data and x not in same]
        found = (self.wrong_operand(reader, None, same) for reader in later[:FEW])
        return next((twin for _, twin in filter(None, found)), None)

    def _results(self, value: TracedValue, twin: TracedValue | None) -> Iterator[Twins]:
        yield from ((value, each) for each in ([twin] if twin else lookalikes(value, self.wrong)))
        for reader in self.sides.readers[value] if twin is None else ():
            if reader.call and reader.call.operator in _FUSED_WITH_THE_ONE_BEFORE:
                yield from ((reader, each) for each in lookalikes(reader, self.wrong)[:FEW])

    def _versions(
        self, operand: TracedValue, value: TracedValue, result: TracedValue
    ) -> tuple[list[TracedValue], list[TracedValue]]:
        """What the graph is likely, and unlikely, to have for an operand if it has that result."""
        sides = self.sides
        before = neighbourhood([result], data_in if operand.is_data else lambda x: x.parents)[1:]
        before = [each for each in before if each.is_data or not is_equal(each, result)]
        if is_equal(operand, value) and not _has_its_own_node(value, result):
            before.insert(0, result)
        copies = [each for each in before if sides.in_graph.are_counterparts(operand, each)]
        if not copies and not (sides.is_met(operand) and is_telling(operand)):
            return lookalikes(operand, before), []
        spoilt = [
            next(last for last in before if is_equal(last, each))
            for each in (self._with_its_spoilers(copies[0], operand) if copies else ())
            if each in before and has_the_form(each, operand)
        ]
        likely, unlikely = spoilt[:1], spoilt[1:]
        # A translation may well start by casting or clamping an operand, and be wrong by that.
        dtypes = {getattr(parent.array, "dtype", None) for parent in value.parents}
        is_innocuous = is_elementary(value) and len(dtypes) == 1
        if not (is_innocuous or self._may_be_met_by_chance(operand)):
            return likely, unlikely
        others = (each for each in lookalikes(operand, before) if each not in spoilt)
        return likely, [*unlikely, *(x for x in others if is_innocuous or has_the_form(x, operand))]

    def _with_its_spoilers(self, copy: TracedValue, operand: TracedValue) -> list[TracedValue]:
        """The graph's copy may be slightly off, or be changed before anything else reads it."""
        readers = [each for each in self.sides.readers[copy] if each.is_data == copy.is_data]
        is_in_the_way = len(readers) == 1 or is_idle(operand)
        return [copy, *(each for each in readers if is_in_the_way and len(data_in(each)) < 2)]

    def _may_be_met_by_chance(self, value: TracedValue) -> bool:
        """As a mask is, or `log1p` of a tiny number, which is that number."""
        makers = neighbourhood([value], lambda each: data_in(each) if is_elementary(each) else ())
        are_alike = self.sides.in_graph.are_counterparts
        return any(
            not is_telling(each) or any(are_alike(each, parent) for parent in each.parents)
            for each in makers[:FEW]
            if each.call and not is_elementary(each)
        )

    def _carries_on(self, operand: TracedValue, version: TracedValue) -> bool:
        """Whether eager goes on from it as the graph does. One operator may do so by chance."""
        changed, values = {operand: version.kept}, self.sides.eager.values
        later = values[values.index(operand) :]
        for value in (each for each in later if not changed.keys().isdisjoint(each.parents)):
            array = value.replay({x: kept.array for x in value.parents if (kept := changed.get(x))})
            if array is None:
                break
            changed[value] = Kept(array)
        reached = [value for value in changed if value.is_data][1:] or [operand]
        outputs = [value for value in reached if value in self.sides.eager.outputs]
        last = [TracedValue(changed[value]) for value in outputs or reached[-FEW:]]
        graph = Trace(self.sides.graph.outputs) if outputs else self.sides.graph
        return any(map(Counterparts(Trace(last), graph, 1).has_counterpart, last))


def _replayed(value: TracedValue, operand: TracedValue, version: TracedValue) -> TracedValue:
    array = None if version.array is None else value.replay({operand: version.array})
    return TracedValue(None if array is None else Kept(array))


def _has_its_own_node(idle: TracedValue, twin: TracedValue) -> bool:
    """For an operator that changes nothing in eager."""
    may_have_one = idle.call is not None and idle.call.operator not in _LEAVE_NO_NODE
    has_one = any(is_idle(parent) and is_near(idle, parent) for parent in twin.parents)
    return is_named_after(twin.node, idle) or (may_have_one and has_one)


def _error(right: Array | None, other: Array | None) -> float:
    """Each element counts by its relative error, since a tiny one may be what matters later."""
    if right is None or other is None or (right.dtype, right.shape) != (other.dtype, other.shape):
        return float(max(getattr(other, "size", 1), 1))
    if not is_inexact(right):
        return float(np.count_nonzero(right != other))
    noise, total = default_rtol(right) / 10, 0.0
    for x, y in (map(widen, pair) for pair in in_blocks(right, other)):
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(x - y) / (np.abs(x) + np.abs(y)), nan=1)
        counts = (gaps > noise) & (x != y) & ~(np.isnan(x) & np.isnan(y))
        total += float(np.sum(gaps**2, where=counts))
    return total
