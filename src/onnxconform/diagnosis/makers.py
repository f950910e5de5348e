"""Which of eager's operators a node was made for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

import onnx

from onnxconform.core.places import Site
from onnxconform.diagnosis.alignment import (
    Alignment,
    is_idle,
    is_named_after,
    is_near,
    neighbourhood,
)
from onnxconform.diagnosis.counterparts import is_telling
from onnxconform.graph.origins import module_path, stack_of, traced_call
from onnxconform.graph.reading import values_read
from onnxconform.verifier.trace import TracedValue


def maker_of(node: onnx.NodeProto, sides: Alignment) -> TracedValue | None:
    """The operator's result. If the graph fails at the node, its trace ends before that."""
    named = sides.graph.by_name
    if results := [named[name] for name in node.output if name in named]:
        likely = _met_after(results, sides)
    else:
        operands = [named[name] for name in values_read(node) if name in named]
        is_data = node.op_type != "Shape" and any(each.is_data for each in operands)
        likely = (x for x in _unmet_after(node, operands, sides) if x.is_data or not is_data)
    return _as_recorded(node, list(likely), sides.eager.values)


def _met_after(values: Sequence[TracedValue], sides: Alignment) -> Iterator[TracedValue]:
    """Eager's counterparts of the first values that follow from these."""
    for own in filter(is_idle, values):  # Eager's is then no other than its operand either.
        alike = (each for each in sides.eager.values if is_named_after(own.node, each))
        yield from (each for each in alike if is_near(each, own) and is_idle(each))
    for value in neighbourhood(values, sides.readers.__getitem__):
        counterpart = sides.in_eager.nearest(value).value
        if counterpart and sides.in_eager.has_counterpart(value) and not is_idle(value):
            yield counterpart


def _unmet_after(
    node: onnx.NodeProto, operands: Sequence[TracedValue], sides: Alignment
) -> Iterator[TracedValue]:
    """Eager's values that the graph has not come to, those from the node's operands first."""
    is_known = sides.in_eager.has_counterpart
    behind = neighbourhood(operands, lambda each: () if is_known(each) else each.parents)
    reached = {sides.in_eager.nearest(x).value for x in behind if is_known(x) and x.is_data}
    suspects = sides.in_graph.suspects(sides.eager.outputs)
    unmet = dict.fromkeys(each for each in suspects if not sides.is_met(each))
    for value in (each for each in sides.eager.values if not reached.isdisjoint(each.parents)):
        may_be_met_by_chance = is_idle(value) or not is_telling(value)
        if value in unmet or (may_be_met_by_chance and is_named_after(node, value)):
            yield value
        if value in unmet or is_idle(value):
            reached.add(value)
    yield from unmet


def _as_recorded(
    node: onnx.NodeProto, likely: Sequence[TracedValue], values: Sequence[TracedValue]
) -> TracedValue | None:
    """The likeliest, unless the exporter has recorded another line or submodule."""
    calls = {value: value.call for value in (*likely, *values) if value.call}
    lines = {value: set(map(_line, call.stack)) for value, call in calls.items()}
    is_known = set().union(*lines.values()).__contains__
    if recorded := next(filter(is_known, map(_line, reversed(stack_of(node)))), None):
        candidates = [value for value in calls if recorded in lines[value]]
    else:
        candidates = [value for value in likely if value.call]
    path, traced = module_path(node), traced_call(node)

    def fit(value: TracedValue) -> tuple[bool, bool]:
        call = calls[value]
        return bool(path) and call.submodule.path == path, f"{call.operator}." in traced

    return max(candidates, key=fit, default=None)


def _line(site: Site) -> tuple[str, int]:
    """The file may have been exported on another machine."""
    return PureWindowsPath(site.file).name, site.line
