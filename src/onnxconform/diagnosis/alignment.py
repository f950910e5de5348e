"""An eager run and a graph's run side by side, and what can be said of a value in either."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable

import onnx

from onnxconform.core.tolerance import in_blocks
from onnxconform.diagnosis.counterparts import Counterparts, distance
from onnxconform.verifier.trace import Trace, TracedValue

FEW = 4
ROUNDING = 1e-5
_NEIGHBOURS, _CANDIDATES = 64, 12
# Exporters hardly ever get these wrong, and readily fold or merge them.
_ELEMENTARY = frozenset(
    {"add", "sub", "mul", "neg", "tensor", "clone", "contiguous", "cat", "stack"}
    | {"view", "reshape", "flatten", "unsqueeze", "expand", "transpose", "permute", "indexing"}
    | {"to", "type_as", "float", "double", "half", "long", "int", "dropout"}
)


class Alignment:
    def __init__(self, eager: Trace, graph: Trace, output_error: float = 1) -> None:
        self.eager, self.graph = eager, graph
        self.in_graph = Counterparts(eager, graph, output_error)
        """For eager's values."""
        self.in_eager = Counterparts(graph, eager, output_error)
        """For the graph's values."""
        self.readers: defaultdict[TracedValue, list[TracedValue]] = defaultdict(list)
        for value in (*eager.values, *graph.values):
            for parent in value.parents:
                self.readers[parent].append(value)

    def is_beyond_doubt(self, value: TracedValue) -> bool:
        """A literal, or a size that the graph has too. Their readers are to blame instead."""
        operator = value.call and value.call.operator
        is_a_size = operator in ("shape", "aten.size")
        return self.is_met(value) if is_a_size else operator == "aten.tensor" and not value.parents

    def is_met(self, value: TracedValue) -> bool:
        """Whether the graph has this value of eager's."""
        return self.in_graph.has_counterpart(value)


def neighbourhood(
    start: Iterable[TracedValue], next_to: Callable[[TracedValue], Iterable[TracedValue]]
) -> list[TracedValue]:
    """These and the values around them, the nearest first."""
    found = dict.fromkeys(start)
    pending = deque(found)
    while pending and len(found) < _NEIGHBOURS:
        new = [each for each in next_to(pending.popleft()) if each not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def lookalikes(value: TracedValue, others: Iterable[TracedValue]) -> list[TracedValue]:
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


def data_in(value: TracedValue) -> list[TracedValue]:
    return [parent for parent in value.parents if parent.is_data]


def has_the_form(value: TracedValue, other: TracedValue) -> bool:
    one, two = value.array, other.array
    return one is not None and two is not None and (one.dtype, one.shape) == (two.dtype, two.shape)


def is_equal(value: TracedValue, other: TracedValue) -> bool:
    one, two = value.array, other.array
    if one is None or two is None or not has_the_form(value, other):
        return False
    return all(x.tobytes() == y.tobytes() for x, y in in_blocks(one, two))


def is_near(value: TracedValue, other: TracedValue) -> bool:
    one, two = value.array, other.array
    return one is not None and two is not None and distance(one, two) <= ROUNDING


def is_idle(value: TracedValue) -> bool:
    """Whether its operator has changed nothing, as a cast to the same dtype does."""
    return any(is_equal(value, parent) for parent in value.parents)


def is_elementary(value: TracedValue) -> bool:
    return value.call is not None and value.call.operator.removeprefix("aten.") in _ELEMENTARY


def is_named_after(node: onnx.NodeProto | None, value: TracedValue) -> bool:
    """As `ReduceSum` is after `aten.sum`."""
    if node is None or value.call is None:
        return False
    return node.op_type.lower().removeprefix("reduce") in value.call.operator.replace("_", "")
