"""Which of eager's operators a graph gets wrong, or has made a node for, told by their values.

The graph may rightly lack a value: a view, a mask, or one that it has fused away. So where the
search ends at an operator, that is run again on the graph's version of each operand. If it then
gives what the graph has, it is innocent, and the search goes on with that operand.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np
import onnx

from onnxconform.core.compare import agree
from onnxconform.core.places import Place, Site
from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import Array, default_rtol, in_blocks, is_inexact, widen
from onnxconform.diagnosis.counterparts import Counterparts, first_cause, is_telling, sketch
from onnxconform.graph.origins import label_of, module_path, stack_of, traced_call
from onnxconform.graph.reading import values_read
from onnxconform.verifier.trace import Trace, TracedValue

# So many of the graph's values are taken for an operator's result, and for each of its operands.
_CANDIDATES = 12
_FEW, _NEIGHBOURS = 4, 64
_FUSED_WITH_THE_ONE_BEFORE = ("aten.batch_norm", "aten.add")
# Exporters hardly ever get these wrong, and readily fold or merge them.
_ELEMENTARY = frozenset(
    {"add", "sub", "mul", "neg", "tensor", "clone", "contiguous", "cat", "stack"}
    | {"view", "reshape", "flatten", "unsqueeze", "expand", "transpose", "permute", "indexing"}
    | {"to", "type_as", "float", "double", "half", "long", "int", "dropout"}
)
_LEAVE_NO_NODE = ("aten.dropout", "aten.contiguous", "aten.detach", "aten.clone")
_ROUNDING = 1e-5
# An operand explains a wrong result if it leaves no more than this share of the squared error.
_LEFT_OVER = 0.01
NO_NODE = "the graph has no node for it"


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
    def __init__(self, eager: Trace, graph: Trace, output_error: float = 1) -> None:
        self._eager, self._graph = eager, graph
        self._in_graph = Counterparts(eager, graph, output_error)
        self._in_eager = Counterparts(graph, eager, output_error)
        self._readers: defaultdict[TracedValue, list[TracedValue]] = defaultdict(list)
        for value in (*eager.values, *graph.values):
            for parent in value.parents:
                self._readers[parent].append(value)
        self._wrong: list[TracedValue] = []
        """The graph's suspects."""

    def first_wrong(self, output: TracedValue, in_the_graph: TracedValue) -> Culprit:
        """Of the operators that lead to this output."""
        self._wrong = self._in_eager.suspects([in_the_graph])
        unmet = self._in_graph.suspects([output])
        value = first_cause(unmet, self._in_graph.is_near_miss, self._should_be_there) or output
        lacking = {each for each in unmet if not self._is_met(each)}
        twin = in_the_graph if value is output else None
        while earlier := self._wrong_operand(value, twin) or self._likelier_operand(
            value, twin, lacking
        ):
            value, twin = earlier
        twin = twin or self._twin_of(value)
        nodes = self._nodes_for(value, twin)
        if twin and not nodes:
            is_folded = not twin.is_data and not twin.parents
            remark = "the graph has it as a constant" if is_folded else NO_NODE
        elif norm := self._batch_norm_folded_into(value, nodes):
            remark = f"or {norm}, which is folded into it"
        else:
            remark = ""
        return Culprit(place_of(value, nodes, remark), value, twin)

    def maker_of(self, node: onnx.NodeProto) -> Culprit | None:
        """If the graph fails at the node, its trace ends before it."""
        named = self._graph.by_name
        own, operands = (
            [named[name] for name in names if name in named]
            for names in (node.output, values_read(node))
        )
        likely = list(self._met_after(own) if own else self._unmet_after(node, operands))
        if (value := _as_recorded(node, likely, self._eager.values)) is None:
            return None
        return Culprit(place_of(value, [node]), value)

    def _should_be_there(self, value: TracedValue) -> bool:
        """Exporters merge rearrangements, and fold masks and constants into other forms."""
        if self._in_graph.is_near_miss(value):
            return True
        if self._is_met(value):
            return False
        if not (value.is_data and is_telling(value)):
            return self._made_alike(value) is not None
        is_new = not any(_holds_the_same(value, parent) for parent in value.parents)
        return is_new and not self._is_moved(value)

    def _made_alike(self, value: TracedValue) -> TracedValue | None:
        """A suspect of the same form, which the graph computes straight from the same operands."""
        if not value.parents or not all(map(self._is_met, value.parents)):
            return None
        operands = [parent.array for parent in value.parents]
        for other in (each for each in self._first_wrong if _form(each) == _form(value)):
            read = [parent.array for parent in other.parents if parent.array is not None]
            if all(x is not None and any(agree([x], [y]) for y in read) for x in operands):
                return other
        return None

    def _is_moved(self, value: TracedValue) -> bool:
        """Whether the graph has it in another layout, perhaps padded with zeros."""
        own = _moments(value)
        return any(
            np.allclose(own, moments, rtol=_ROUNDING, atol=0) and _form(other) != _form(value)
            for other, moments in self._wrong_moments
        )

    @functools.cached_property
    def _wrong_moments(self) -> list[tuple[TracedValue, Array]]:
        return [(value, _moments(value)) for value in filter(is_telling, self._first_wrong)]

    @property
    def _first_wrong(self) -> list[TracedValue]:
        return self._wrong[: 4 * _NEIGHBOURS]

    def _twin_of(self, value: TracedValue) -> TracedValue | None:
        """What the graph gives to the operators that read it."""
        same = _nearest([value], lambda each: filter(_is_idle, self._readers[each]))
        readers = [x for each in same for x in self._readers[each] if x.is_data and x not in same]
        found = (self._wrong_operand(reader, None, same) for reader in readers[:_FEW])
        if twin := next((each[1] for each in found if each), None):
            return twin
        is_near = self._in_graph.is_near_miss(value)
        return self._in_graph.nearest(value).value if is_near else self._made_alike(value)

    def _wrong_operand(
        self, value: TracedValue, twin: TracedValue | None, among: Sequence[TracedValue] = ()
    ) -> tuple[TracedValue, TracedValue] | None:
        """The one whose version in the graph explains the graph's result; and that version."""
        replayed = functools.cache(lambda x, version: _replayed(value, x, version.array))
        operands = [x for x in value.parents if x.call and (x in among or not among)]
        for end, result in self._results_for(value, twin):
            if not (error := _error(end.array, result.array)):
                continue
            for operand in operands:
                likely, unlikely = self._versions(operand, value, result)
                for version in (*likely, *unlikely):
                    again = replayed(operand, version)
                    again = again if end is value else _replayed(end, value, again)
                    explains = _error(again, result.array) < _LEFT_OVER * error
                    if explains and (version in likely or self._carries_on(operand, version)):
                        return operand, version
        return None

    def _carries_on(self, operand: TracedValue, version: TracedValue) -> bool:
        """Whether eager goes on from it as the graph does. One operator may do so by chance."""
        changed = {operand: version.kept}
        later = self._eager.values[self._eager.values.index(operand) :]
        for value in (each for each in later if not changed.keys().isdisjoint(each.parents)):
            array = value.replay({x: kept.array for x in value.parents if (kept := changed.get(x))})
            if array is None or len(changed) > _NEIGHBOURS // 2:
                break
            changed[value] = Kept(array)
        last = [TracedValue(kept) for value, kept in changed.items() if value.is_data][-_FEW:]
        pairs = Counterparts(Trace(last), self._graph, 1)
        return any(map(pairs.has_counterpart, last[1:] or last))

    def _likelier_operand(
        self, value: TracedValue, twin: TracedValue | None, unmet: Container[TracedValue]
    ) -> tuple[TracedValue, None] | None:
        """Among those that the graph lacks, where no run can tell."""

        def lacking(each: TracedValue) -> list[TracedValue]:
            return [parent for parent in each.parents if parent in unmet]

        behind = _nearest([value], lambda each: lacking(each) if _is_elementary(each) else ())
        likelier = [each for each in behind[1:] if not _is_elementary(each)]
        if twin is None or twin.is_computed:
            # Masks and indices are too alike to be told apart, but only folding takes one away.
            indices = (each for each in lacking(value) if not is_telling(each))
            likelier += [each for each in indices if each.is_data or not is_telling(value)]
        return (likelier[0], None) if likelier else None

    def _versions(
        self, operand: TracedValue, value: TracedValue, result: TracedValue
    ) -> tuple[list[TracedValue], list[TracedValue]]:
        """What the graph is likely, and unlikely, to have for an operand if it has that result."""
        before = _nearest([result], _data_in if operand.is_data else lambda each: each.parents)
        before = [each for each in before if not _is_equal(each, result)]
        if _is_equal(operand, value) and not _has_its_own_node(value, result):
            before.insert(0, result)
        copies = [each for each in before if self._in_graph.are_counterparts(operand, each)]
        if not copies and not (self._is_met(operand) and is_telling(operand)):
            return _like(operand, before), []
        # The graph has it. But it may be slightly off, or be changed before anything reads it.
        readers = [
            x for each in copies[:1] for x in self._readers[each] if x.is_data == each.is_data
        ]
        is_in_the_way = len(readers) == 1 or _is_idle(operand)
        changed = [each for each in readers if is_in_the_way and len(_data_in(each)) < 2]
        alike = (x for x in (*copies[:1], *changed) if x in before and _form(x) == _form(operand))
        likely = [next(last for last in before if _is_equal(last, each)) for each in alike]
        # Or it has it by chance, as `log1p` of a tiny number is that number.
        is_innocuous = _is_elementary(value) and len({_dtype(x) for x in value.parents}) == 1
        if not (is_innocuous or self._may_be_met_by_chance(operand)):
            return likely, []
        others = (x for x in _like(operand, before) if is_innocuous or _form(x) == _form(operand))
        return likely, [each for each in others if each not in likely]

    def _may_be_met_by_chance(self, value: TracedValue) -> bool:
        makers = _nearest([value], lambda each: _data_in(each) if _is_elementary(each) else ())
        are_alike = self._in_graph.are_counterparts
        return any(
            not is_telling(each) or any(are_alike(each, parent) for parent in each.parents)
            for each in makers[:_FEW]
            if each.call and not _is_elementary(each)
        )

    def _results_for(
        self, value: TracedValue, twin: TracedValue | None
    ) -> Iterator[tuple[TracedValue, TracedValue]]:
        """With what the graph may have for it; then a reader that may be fused with it."""
        yield from ((value, each) for each in ([twin] if twin else self._possible_twins(value)))
        for reader in self._readers[value] if twin is None else ():
            if reader.call and reader.call.operator in _FUSED_WITH_THE_ONE_BEFORE:
                yield from ((reader, each) for each in self._possible_twins(reader)[:_FEW])

    def _possible_twins(self, value: TracedValue) -> list[TracedValue]:
        return _like(value, self._first_wrong)

    def _nodes_for(self, value: TracedValue, twin: TracedValue | None) -> list[onnx.NodeProto]:
        """Those between the graph's last right values and its version of this one."""
        earlier = itertools.takewhile(lambda each: each is not value, self._eager.values)
        right = {self._in_graph.nearest(each).value for each in filter(self._is_met, earlier)}
        if (end := twin or next(iter(self._possible_twins(value)), None)) is None:
            return []

        def is_own(each: TracedValue) -> bool:
            is_right = each in right or (is_met(each) and not is_met(end))
            return not is_right and (each.is_data or not end.is_data)

        is_met = self._in_eager.has_counterpart
        own = set(_nearest(filter(is_own, [end]), lambda each: filter(is_own, each.parents)))
        return [each.node for each in self._graph.values if each in own and each.node]

    def _batch_norm_folded_into(self, value: TracedValue, nodes: Sequence[onnx.NodeProto]) -> str:
        """The graph has one value for the two, so nothing can tell which is wrong."""
        calls = (reader.call for reader in self._readers[value] if reader.call)
        norm = next((call for call in calls if call.operator == "aten.batch_norm"), None)
        kinds = {each.node.op_type for each in self._wrong if each.node}
        if norm is None or "BatchNormalization" in kinds:
            return ""
        return str(norm.submodule) if norm.submodule.path else norm.operator

    def _is_met(self, value: TracedValue) -> bool:
        return self._in_graph.has_counterpart(value)

    def _met_after(self, values: Sequence[TracedValue]) -> Iterator[TracedValue]:
        """Eager's counterparts of the first values that follow from these."""
        for value in _nearest(values, self._readers.__getitem__):
            counterpart = self._in_eager.nearest(value).value
            is_new = self._in_eager.has_counterpart(value) and not _is_idle(value)
            if counterpart and counterpart.call and is_new:
                yield counterpart

    def _unmet_after(
        self, node: onnx.NodeProto, operands: Sequence[TracedValue]
    ) -> Iterator[TracedValue]:
        """Eager's values that the graph has not come to, those from the node's operands first."""
        is_known = self._in_eager.has_counterpart
        behind = _nearest(operands, lambda each: () if is_known(each) else each.parents)
        known = [each for each in behind if is_known(each) and each.is_data]
        reached = {self._in_eager.nearest(each).value for each in known}
        unmet = [v for v in self._in_graph.suspects(self._eager.outputs) if not self._is_met(v)]
        is_unmet = set(unmet).__contains__
        for value in self._eager.values:
            if reached.isdisjoint(value.parents):
                continue
            is_idle = _is_idle(value)
            may_be_by_chance = is_idle or not is_telling(value)
            if is_unmet(value) or (may_be_by_chance and _is_named_after(node, value)):
                yield value
            if is_idle or is_unmet(value):
                reached.add(value)
        yield from unmet


def _as_recorded(
    node: onnx.NodeProto, likely: Sequence[TracedValue], values: Sequence[TracedValue]
) -> TracedValue | None:
    """The likeliest, unless the exporter has recorded another line or submodule."""
    candidates = [value for value in (*likely, *values) if value.call]
    lines = {value: {*map(_line, value.call.stack)} for value in candidates if value.call}
    is_known = set().union(*lines.values()).__contains__
    if recorded := next(filter(is_known, map(_line, reversed(stack_of(node)))), None):
        candidates = [value for value in candidates if recorded in lines[value]]
    else:
        candidates = candidates[: len(likely)]
    path, operator = module_path(node), traced_call(node)

    def fit(value: TracedValue) -> tuple[bool, bool]:
        assert value.call is not None
        return bool(
            path
        ) and value.call.submodule.path == path, f"{value.call.operator}." in operator

    return max(candidates, key=fit, default=None)


def _line(site: Site) -> tuple[str, int]:
    """The file may have been exported on another machine."""
    return PureWindowsPath(site.file).name, site.line


def _has_its_own_node(idle: TracedValue, twin: TracedValue) -> bool:
    """For an operator that changes nothing in eager, such as a cast to the same dtype."""
    if twin.node and _is_named_after(twin.node, idle):
        return True
    may_have_one = idle.call is not None and idle.call.operator not in _LEAVE_NO_NODE
    return may_have_one and any(_is_idle(x) and _form(x) == _form(idle) for x in twin.parents)


def _is_named_after(node: onnx.NodeProto, value: TracedValue) -> bool:
    operator = value.call.operator.replace("_", "") if value.call else ""
    return node.op_type.lower().removeprefix("reduce") in operator


def _nearest(
    start: Iterable[TracedValue], next_to: Callable[[TracedValue], Iterable[TracedValue]]
) -> list[TracedValue]:
    """These and their neighbours, by their distance."""
    found = dict.fromkeys(start)
    pending = deque(found)
    while pending and len(found) < _NEIGHBOURS:
        new = [each for each in next_to(pending.popleft()) if each not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def _like(value: TracedValue, others: Iterable[TracedValue]) -> list[TracedValue]:
    """The first few that could be a wrong version of it, those of its shape and dtype first."""
    if (array := value.array) is None:
        return []
    ranked = [
        ((other.shape != array.shape, other.dtype != array.dtype, other.ndim != array.ndim), each)
        for each in others
        if (other := each.array) is not None and (each.is_data or not value.is_data)
    ]
    ranked.sort(key=lambda pair: pair[0])
    return [each for _, each in ranked[:_CANDIDATES]]


def _replayed(value: TracedValue, operand: TracedValue, array: Array | None) -> Array | None:
    return None if array is None else value.replay({operand: array})


def _is_elementary(value: TracedValue) -> bool:
    return value.call is not None and value.call.operator.removeprefix("aten.") in _ELEMENTARY


def _data_in(value: TracedValue) -> list[TracedValue]:
    return [parent for parent in value.parents if parent.is_data]


def _is_idle(value: TracedValue) -> bool:
    return any(_is_equal(value, parent) for parent in value.parents)


def _is_equal(first: TracedValue, second: TracedValue) -> bool:
    one, other = first.array, second.array
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return all(x.tobytes() == y.tobytes() for x, y in in_blocks(one, other))


def _holds_the_same(value: TracedValue, parent: TracedValue) -> bool:
    """As a view or a cast of it does, going by a few elements."""
    part, whole = value.array, parent.array
    if part is None or whole is None or not parent.is_data:
        return False
    few = sketch(part, _CANDIDATES)
    return all(any((widen(x) == element).any() for [x] in in_blocks(whole)) for element in few)


def _moments(value: TracedValue) -> Array:
    assert value.array is not None
    with np.errstate(all="ignore"):
        blocks = (np.abs(widen(x)) for [x] in in_blocks(value.array))
        return np.asarray(np.sum([(x.sum(), (x**2).sum()) for x in blocks], axis=0))


def _dtype(value: TracedValue) -> object:
    return getattr(value.array, "dtype", None)


def _form(value: TracedValue) -> object:
    array = value.array
    return None if array is None else (array.dtype, array.shape)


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
