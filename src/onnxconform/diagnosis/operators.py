"""The first of eager's operators whose result a graph lacks or gets wrong.

A graph may rightly lack a value: a view, a mask, or one that it has fused away. So the search
starts at the first that it should have, and goes back from there while an operand is to blame.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxconform.core.places import Place
from onnxconform.core.tolerance import Array, in_blocks, widen
from onnxconform.diagnosis.alignment import (
    ROUNDING,
    Alignment,
    has_the_form,
    is_elementary,
    is_near,
    lookalikes,
    neighbourhood,
)
from onnxconform.diagnosis.counterparts import first_cause, is_telling, sketch
from onnxconform.diagnosis.replays import Replays
from onnxconform.graph.origins import label_of
from onnxconform.verifier.trace import TracedValue

_SUSPECTS = 256
_ELEMENTS = 12


@dataclass(frozen=True)
class Culprit:
    place: Place
    value: TracedValue | None = None
    """The operator's result in eager."""
    twin: TracedValue | None = None
    """What the graph has in its place, if that is known."""


def place_of(value: TracedValue, nodes: Sequence[onnx.NodeProto] = (), remark: str = "") -> Place:
    call, labels = value.call, list(dict.fromkeys(map(label_of, nodes)))
    if call is None:
        return Place("an input or a weight that is returned as it is", nodes=labels)
    if not call.operator:
        inside = f", in {call.submodule}" if call.submodule.path else ""
        return Place(f"a script, NumPy or compiled code{inside}", nodes=labels)
    return Place(call.operator, call.site, call.submodule, labels, remark)


class OperatorSearch:
    """Among those that lead to an output, of which `in_the_graph` is the wrong version."""

    def __init__(self, sides: Alignment, output: TracedValue, in_the_graph: TracedValue) -> None:
        self._sides, self._output, self._in_the_graph = sides, output, in_the_graph
        suspects = sides.in_graph.suspects([output])
        self._suspects = [each for each in suspects if not sides.is_beyond_doubt(each)]
        self._unmet = {each for each in self._suspects if not sides.is_met(each)}
        self._wrong = sides.in_eager.suspects([in_the_graph])[:_SUSPECTS]
        self._replays = Replays(sides, self._wrong)

    @functools.cached_property
    def start(self) -> TracedValue:
        """The first value that the graph lacks and should have."""
        is_near_miss = self._sides.in_graph.is_near_miss
        return first_cause(self._suspects, is_near_miss, self._should_be_there) or self._output

    def first_wrong(self) -> Culprit:
        value = self.start
        twin = self._in_the_graph if value is self._output else None
        while earlier := self._replays.wrong_operand(value, twin) or self._likelier(value, twin):
            value, twin = earlier
        twin = twin or self._replays.twin_of(value) or self._twin_by_its_looks(value)
        nodes = self._nodes_for(value, twin)
        return Culprit(place_of(value, nodes, self._remark(value, twin, nodes)), value, twin)

    def _should_be_there(self, value: TracedValue) -> bool:
        """Exporters merge rearrangements, and fold masks and constants into other forms."""
        if self._sides.in_graph.is_near_miss(value):
            return True
        if value not in self._unmet:
            return False
        if not (value.is_data and is_telling(value)):
            return self._twin_by_its_looks(value) is not None
        is_rearranged = any(_holds_the_same(value, parent) for parent in value.parents)
        return not is_rearranged and not self._is_in_another_layout(value)

    def _twin_by_its_looks(self, value: TracedValue) -> TracedValue | None:
        """A near miss, or a suspect of its form that is computed from the same operands."""
        if self._sides.in_graph.is_near_miss(value):
            return self._sides.in_graph.nearest(value).value
        if not value.parents or not all(map(self._sides.is_met, value.parents)):
            return None
        for other in (each for each in self._wrong if has_the_form(each, value)):
            if all(any(is_near(x, y) for y in other.parents) for x in value.parents):
                return other
        return None

    def _is_in_another_layout(self, value: TracedValue) -> bool:
        """Perhaps padded with zeros, as a packed sequence is."""
        own = _moments(value)
        return any(
            np.allclose(own, moments, rtol=ROUNDING, atol=0) and not has_the_form(other, value)
            for other, moments in self._wrong_moments.items()
        )

    @functools.cached_property
    def _wrong_moments(self) -> dict[TracedValue, Array]:
        return {value: _moments(value) for value in filter(is_telling, self._wrong)}

    def _likelier(
        self, value: TracedValue, twin: TracedValue | None
    ) -> tuple[TracedValue, None] | None:
        """An operand that the graph lacks and is likelier to be wrong, where no replay can tell."""

        def lacking(each: TracedValue) -> list[TracedValue]:
            return [parent for parent in each.parents if parent in self._unmet]

        behind = neighbourhood([value], lambda each: lacking(each) if is_elementary(each) else ())
        likelier = [each for each in behind[1:] if not is_elementary(each)]
        if twin is None or twin.is_computed:
            # Masks and indices are too alike to be told apart, but only folding takes one away.
            indices = (each for each in lacking(value) if not is_telling(each))
            likelier += [each for each in indices if each.is_data or not is_telling(value)]
        return (likelier[0], None) if likelier else None

    def _nodes_for(self, value: TracedValue, twin: TracedValue | None) -> list[onnx.NodeProto]:
        """Those between the graph's last right values and its version of this one."""
        sides, is_known = self._sides, self._sides.in_eager.has_counterpart
        if (end := twin or next(iter(lookalikes(value, self._wrong)), None)) is None:
            return []
        earlier = itertools.takewhile(lambda each: each is not value, sides.eager.values)
        right = {sides.in_graph.nearest(each).value for each in filter(sides.is_met, earlier)}

        def is_own(each: TracedValue) -> bool:
            is_right = each in right or (is_known(each) and not is_known(end))
            return not is_right and (each.is_data or not end.is_data)

        own = set(neighbourhood(filter(is_own, [end]), lambda each: filter(is_own, each.parents)))
        return [each.node for each in sides.graph.values if each in own and each.node]

    def _remark(
        self, value: TracedValue, twin: TracedValue | None, nodes: Sequence[onnx.NodeProto]
    ) -> str:
        if twin and not nodes:
            is_folded = not twin.is_data and not twin.parents
            return "the graph has it as a constant" if is_folded else "the graph has no node for it"
        calls = (reader.call for reader in self._sides.readers[value] if reader.call)
        norm = next((call for call in calls if call.operator == "aten.batch_norm"), None)
        if not norm or any(x.node and x.node.op_type == "BatchNormalization" for x in self._wrong):
            return ""
        # The graph has one value for the two, so nothing can tell which is wrong.
        name = norm.submodule if norm.submodule.path else norm.operator
        return f"or {name}, which is folded into it"


def _holds_the_same(value: TracedValue, parent: TracedValue) -> bool:
    """As a view or a cast of it does, going by a few elements."""
    part, whole = value.array, parent.array
    if part is None or whole is None or not parent.is_data:
        return False
    few = sketch(part, _ELEMENTS)
    return all(any((widen(x) == element).any() for [x] in in_blocks(whole)) for element in few)


def _moments(value: TracedValue) -> Array:
    assert value.array is not None
    with np.errstate(all="ignore"):
        blocks = (np.abs(widen(x)) for [x] in in_blocks(value.array))
        return np.asarray(np.sum([(x.sum(), (x**2).sum()) for x in blocks], axis=0))
