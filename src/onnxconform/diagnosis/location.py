"""Where a wrong output first goes wrong: in which submodule, or at which node."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from onnxconform.backends.interface import Backend
from onnxconform.core.failure import Failure
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array, default_rtol, is_inexact
from onnxconform.diagnosis.counterparts import Counterparts, distance
from onnxconform.graph.editing import ancestors, with_outputs
from onnxconform.graph.origins import label_of, module_path, source_line
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.check import Check
from onnxconform.verifier.trace import Submodule, Trace, TracedValue, trace_of_graph

_NODES_SHOWN = 8


def first_wrong_place(check: Check, model: StoredModel, failure: Failure) -> str:
    """Compare every value of the graph with those that the reference has on the same input."""
    sample = failure.sample
    if sample is None or not failure.output:
        return ""
    if not (right := check.reference.internals.trace(sample.inputs)):
        return ""
    graph = trace_of_graph(model, check.backend, check.contract.feeds(model.proto, sample.inputs))
    assert failure.actual is not None
    expected, actual = sample.expected[failure.position].value, failure.actual[failure.position]
    error = distance(expected, actual)
    in_graph = Counterparts(graph, right, error)
    wrong = in_graph.suspects(_outputs_like(actual, graph, failure.position))
    if not any(value.submodule for value in right.values):
        return _first_wrong_node(in_graph, wrong)
    in_eager = Counterparts(right, graph, error)
    unmet = in_eager.suspects(_outputs_like(expected, right, failure.position))
    return _SubmoduleSearch(right, graph, in_eager, wrong).place(unmet)


def first_disagreeing_node(
    check: Check, model: StoredModel, inputs: NamedValues, sound_backend: Backend
) -> str:
    """Bisect the graph, one output at a time: asking for all would keep nodes from being fused."""
    graph = model.proto.graph

    def disagrees(position: int) -> bool:
        part = with_outputs(model, list(filter(None, graph.node[position].output)))
        feeds = check.contract.feeds(part.proto, inputs)
        sound = sound_backend.unoptimized.load(part).run(feeds)
        suspect = check.backend.load(part).run(feeds)
        return len(sound) != len(suspect) or not all(map(_within_rounding, sound, suspect))

    culprit = None
    suspects = ancestors(graph, [value.name for value in graph.output])
    while suspects:
        middle = sorted(suspects)[len(suspects) // 2]
        upstream = ancestors(graph, graph.node[middle].output)
        if disagrees(middle):
            culprit, suspects = middle, (suspects & upstream) - {middle}
        else:
            suspects -= upstream | {middle}
    if culprit is None:
        return ""
    return _describe("the first node that disagrees", [TracedValue(None, node=graph.node[culprit])])


def _first_wrong_node(counterparts: Counterparts, wrong: Sequence[TracedValue]) -> str:
    # Two graphs may work out sizes and prepare weights in different ways, and both be right.
    telling = [value for value in wrong if value.is_data or counterparts.is_near_miss(value)]
    if not (first := _first_cause(telling or wrong, counterparts.is_near_miss)):
        return ""
    place = "the first node whose values have no counterpart in the reference"
    # Where the reference has one node for several of these, its counterpart comes at their end.
    since = _following(first, wrong)[:_NODES_SHOWN]
    end = next((value for value in since if counterparts.nearest(value).value), first)
    return _describe(place, _behind(end, since))


class _SubmoduleSearch:
    """The first submodule that returns, or is given, a value which the graph does not have."""

    def __init__(
        self, eager: Trace, graph: Trace, in_eager: Counterparts, wrong: list[TracedValue]
    ) -> None:
        self._eager = eager
        self._graph = graph
        self._in_eager = in_eager
        self._wrong = wrong
        """The graph's suspects."""
        self._is_wrong = set(wrong).__contains__

    def place(self, unmet: list[TracedValue]) -> str:
        """`unmet` are eager's suspects. The last is the output, even if the graph has its value."""
        unmet = [value for value in unmet if not self._in_eager.has_counterpart(value)]
        near_misses = filter(self._in_eager.is_near_miss, unmet)
        feeding = {parent for value in near_misses for parent in value.parents}
        unmet = [v for v in unmet if v not in feeding or not self._is_only_rearranged(v)]
        culprit = _first_cause(unmet, self._in_eager.is_near_miss)
        if place := self._idle_only_in_eager(culprit.parents if culprit else self._eager.outputs):
            return place
        if culprit is None or culprit.submodule is None:
            return _describe("the model's own forward, after its submodules", self._wrong)
        owner = culprit.submodule
        if culprit.passed_to:
            forward = f"{owner}, in its own forward" if owner.path else "the model's own forward"
            place = f"{forward}, before submodule {culprit.passed_to.path}"
        elif not owner.path:
            place = "the model's own forward"
            if any(parent.submodule for parent in culprit.parents):
                place += ", after its submodules"
        elif self._left_no_node(culprit, owner):
            place = f"{owner}, which left no node"
        elif "Conv" in owner.kind and (norm := self._batch_norm_folded_into(culprit, unmet)):
            place = f"{owner}, or {norm}, which is folded into it"
        else:
            place = str(owner)
        return _describe(place, self._nodes_of(culprit, owner))

    def _idle_only_in_eager(self, values: Sequence[TracedValue]) -> str:
        """A submodule that returns its input as it is, where the graph goes wrong in its name."""
        for submodule in (submodule for value in values for submodule in value.returned_by):
            if wrong := list(filter(self._is_wrong, self._named_after(submodule))):
                return _describe(str(submodule), wrong)
        return ""

    def _is_only_rearranged(self, value: TracedValue) -> bool:
        """An argument that the graph holds in another layout, or a mask that it words otherwise."""
        array = value.array
        if not value.passed_to or array is None or self._in_eager.is_near_miss(value):
            return False
        ordered = np.sort(array, axis=None)
        alike = (v.array for v in self._graph.values if v.array is not None)
        return len(np.unique(ordered)) <= 2 or any(
            _within_rounding(ordered, np.sort(other, axis=None))
            for other in alike
            if (other.dtype, other.size) == (array.dtype, array.size)
        )

    def _nodes_of(self, culprit: TracedValue, owner: Submodule) -> list[TracedValue]:
        """The graph's suspects from the last right values up to its own version of the culprit."""
        twin = self._in_eager.nearest(culprit).value
        if twin in self._wrong and self._in_eager.is_near_miss(culprit):
            return _behind(twin, self._wrong)
        if named := list(filter(self._is_wrong, self._named_after(owner))):
            return named
        taken = {self._in_eager.nearest(parent).value for parent in culprit.parents}
        start = next((value for value in self._wrong if taken.intersection(value.parents)), None)
        since = _following(start, self._wrong) if start else self._wrong
        end = next((value for value in since if _same_shape(value, culprit)), None)
        return _behind(end, self._wrong) if end else since

    def _batch_norm_folded_into(
        self, culprit: TracedValue, unmet: Sequence[TracedValue]
    ) -> Submodule | None:
        """The graph has one value for the two, so nothing can tell which is wrong."""
        if any(value.node and value.node.op_type == "BatchNormalization" for value in self._wrong):
            return None
        after = (value.submodule for value in unmet if value.parents == (culprit,))
        return next((each for each in after if each and "BatchNorm" in each.kind), None)

    def _left_no_node(self, culprit: TracedValue, owner: Submodule) -> bool:
        """As when tracing takes a branch that returns the input. Only names can tell."""
        has_names = any(value.node and module_path(value.node) for value in self._graph.values)
        if not has_names or self._named_after(owner):
            return False
        twin = self._in_eager.nearest(culprit).value
        is_fused = twin in self._wrong and self._in_eager.is_near_miss(culprit)
        return not is_fused and any(_same_shape(parent, culprit) for parent in culprit.parents)

    def _named_after(self, owner: Submodule) -> list[TracedValue]:
        """The values of the nodes that their exporter says are in this submodule."""
        paths = {value: module_path(value.node) for value in self._graph.values if value.node}
        own = {value.submodule.path for value in self._eager.values if value.submodule}
        # Each of our wrappers holds the model as `model`, and TorchScript numbers repeated calls.
        prefixes = ("", "model.", "model.model.")
        prefix = max(prefixes, key=lambda p: len({p + path for path in own} & {*paths.values()}))
        inside = re.compile(rf"{re.escape(prefix + owner.path)}(_\d+)?(\.|$)")
        return [value for value, path in paths.items() if owner.path and inside.match(path)]


def _first_cause(
    suspects: Sequence[TracedValue], is_near_miss: Callable[[TracedValue], bool]
) -> TracedValue | None:
    """One that no other suspect leads to. A near miss is surer than a value that is absent."""
    among = set(suspects)
    roots = [value for value in suspects if among.isdisjoint(value.parents)]
    return next(filter(is_near_miss, roots), next(iter(roots), None))


def _following(first: TracedValue, among: Sequence[TracedValue]) -> list[TracedValue]:
    found = {first: None}
    for value in among:
        if not found.keys().isdisjoint(value.parents):
            found[value] = None
    return list(found)


def _behind(value: TracedValue, among: Sequence[TracedValue]) -> list[TracedValue]:
    """Those of `among`, which is in order, that lead to `value` by way of each other."""
    wanted, found = {value}, []
    for candidate in reversed(among):
        if candidate in wanted:
            found.append(candidate)
            wanted.update(candidate.parents)
    return found[::-1]


def _outputs_like(array: Array, trace: Trace, position: int) -> list[TracedValue]:
    """The output with these values. Sequences, and outputs left out, shift the positions."""

    def apart(value: TracedValue) -> float:
        return math.inf if value.array is None else distance(array, value.array)

    by_position = [*trace.outputs[position:], *trace.outputs[:position]]
    return sorted(by_position, key=apart)[:1]


def _same_shape(first: TracedValue, second: TracedValue) -> bool:
    if first.array is None or second.array is None:
        return False
    return (first.array.dtype, first.array.shape) == (second.array.dtype, second.array.shape)


def _within_rounding(sound: Array, other: Array) -> bool:
    """Of the largest element, which is all that layers deep in allow."""
    return distance(sound, other) <= (default_rtol(sound) if is_inexact(sound) else 0)


def _describe(place: str, values: Sequence[TracedValue]) -> str:
    made = {id(value.node): value for value in values if value.node}.values()
    # If there are too many to list, those that read a weight are the likeliest to be at fault.
    shown = set(sorted(made, key=lambda value: not _reads_a_weight(value))[:_NODES_SHOWN])
    nodes = [value.node for value in made if value in shown and value.node]
    listed = list(map(label_of, nodes))
    if len(made) > len(shown):
        listed.append(f"and {len(made) - len(shown)} more")
    lines = [place, f"nodes: {', '.join(listed)}"] if listed else [place]
    if source := next(filter(None, map(source_line, reversed(nodes))), None):
        lines.append(f"source: {source}")
    return "\n".join(lines)


def _reads_a_weight(value: TracedValue) -> bool:
    arrays = (parent.array for parent in value.parents if not parent.is_data)
    return any(array is not None and array.size > 1 and is_inexact(array) for array in arrays)
