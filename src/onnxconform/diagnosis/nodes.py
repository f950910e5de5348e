"""The node at which a graph goes wrong: by another graph, another runtime, or an error."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from onnxconform.backends.interface import Backend
from onnxconform.core.failure import Failure
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array, default_rtol, is_inexact
from onnxconform.diagnosis.alignment import is_near
from onnxconform.diagnosis.counterparts import Counterparts, distance, first_cause
from onnxconform.graph.editing import ancestors, with_outputs
from onnxconform.graph.origins import label_of
from onnxconform.graph.reading import values_read, with_nested
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.check import Check
from onnxconform.verifier.trace import Trace, TracedValue

_REACH = 8
_RANDOM = re.compile("Random.*|Multinomial|Bernoulli|Dropout")
# How onnx and onnxruntime name a node, and how anyone names a value.
_NAMED_NODE = re.compile(r"""(?:[Nn]ame:? ?['"]?|[Nn]ode ?[('"])([^\s'")]+)""")
_NAMED_VALUE = re.compile(r"'([^']+)'")


def named_in(message: str, graph: onnx.GraphProto) -> int | None:
    """The position of the first node that an error names, or whose result it names."""
    by_name = {
        inner.name: position
        for position, node in enumerate(graph.node)
        for inner in with_nested([node])
    }
    by_result = {name: position for position, node in enumerate(graph.node) for name in node.output}
    named = (by_name[name] for name in _NAMED_NODE.findall(message) if name in by_name)
    made = (by_result[name] for name in _NAMED_VALUE.findall(message) if name in by_result)
    return next(named, next(made, None))


def first_that_raises(check: Check, model: StoredModel, inputs: NamedValues) -> int | None:
    def raises(names: Sequence[str]) -> bool:
        try:
            _run(check, check.backend, model, names, inputs)
        except Failure:
            return True
        return False

    position = _bisect(model.proto.graph, raises)
    if position is None:
        return None
    # A backend that refuses every part says nothing about the first node.
    inputs_only = [value.name for value in model.proto.graph.input[:1]]
    read = list(dict.fromkeys(values_read(model.proto.graph.node[position]))) or inputs_only
    return None if raises(read) else position


def first_that_disagrees(
    check: Check, model: StoredModel, inputs: NamedValues, sound_backend: Backend, error: float
) -> int | None:
    """`error` is the `distance` of the wrong output from the right one."""

    def agree(sound: Array, other: Array) -> bool:
        # Rounding by the largest element is all that layers deep in allow.
        computed = np.empty(0, check.backend.precision) if sound.dtype == np.float32 else sound
        rounding = min(default_rtol(computed), error / 2) if is_inexact(sound) else 0
        return distance(sound, other) <= rounding

    def disagrees(names: Sequence[str]) -> bool:
        sound = _run(check, sound_backend.unoptimized, model, names, inputs)
        suspect = _run(check, check.backend, model, names, inputs)
        return len(sound) != len(suspect) or not all(map(agree, sound, suspect))

    return _bisect(model.proto.graph, disagrees)


def _bisect(graph: onnx.GraphProto, is_bad: Callable[[Sequence[str]], bool]) -> int | None:
    """One node's results at a time: asking for all would keep nodes from being fused."""
    culprit = None
    suspects = ancestors(graph, [value.name for value in graph.output])
    while suspects:
        middle = sorted(suspects)[len(suspects) // 2]
        names = list(filter(None, graph.node[middle].output))
        upstream = ancestors(graph, names)
        if is_bad(names):
            culprit, suspects = middle, (suspects & upstream) - {middle}
        else:
            suspects -= upstream | {middle}
    return culprit


def _run(
    check: Check, backend: Backend, model: StoredModel, names: Sequence[str], inputs: NamedValues
) -> list[Array]:
    part = with_outputs(model, names)
    return backend.load(part).run(check.contract.feeds(part.proto, inputs))


def first_without_counterparts(pairs: Counterparts, output: TracedValue) -> list[onnx.NodeProto]:
    """Where the reference has one node for several, up to the one that stands for it."""
    wrong = pairs.suspects([output])

    def is_telling(value: TracedValue) -> bool:
        # Two graphs may work out sizes and prepare weights in different ways, and both be right.
        return value.is_data or pairs.is_near_miss(value)

    if not (first := first_cause(wrong, pairs.is_near_miss, is_telling) or next(iter(wrong), None)):
        return []
    since = [first]
    for value in wrong:
        if len(since) < _REACH and any(parent in since for parent in value.parents):
            since.append(value)
    end = next((value for value in since if pairs.nearest(value).value), first)
    return [value.node for value in since if value.node and value in leading_to([end], since)]


def with_feeders(trace: Trace, labels: Sequence[str]) -> list[TracedValue]:
    """The results of these nodes, and of those that work out their constant operands, in order."""
    own = [value for value in trace.values if value.node and label_of(value.node) in labels]
    found = set(own)
    for value in reversed(trace.values):
        found.update(x for x in value.parents if value in found and not x.is_data)
    return [x for x in trace.values if x in found and x.node and x.node.op_type != "Constant"]


def first_unlike_its_namesake(values: Sequence[TracedValue], sound: Trace) -> onnx.NodeProto | None:
    for value in values:
        assert value.node is not None
        namesakes = (sound.by_name[name] for name in value.node.output if name in sound.by_name)
        own = [x for x in namesakes if x.node and x.node.op_type == value.node.op_type]
        if own and not any(is_near(value, other) for other in own):
            return value.node
    return None


def first_that_draws(trace: Trace, output: TracedValue) -> onnx.NodeProto | None:
    for value in leading_to([output], trace.values):
        if value.node and any(_RANDOM.fullmatch(n.op_type) for n in with_nested([value.node])):
            given = value.parents[0].array if value.node.op_type == "Dropout" else None
            if given is None or value.array is None or distance(given, value.array):
                return value.node
    return None


def leading_to(ends: Sequence[TracedValue], among: Sequence[TracedValue]) -> list[TracedValue]:
    """Those of `among`, which is in order, that lead there by way of each other."""
    wanted, found = set(ends), []
    for candidate in reversed(among):
        if candidate in wanted:
            found.append(candidate)
            wanted.update(candidate.parents)
    return found[::-1]
