"""Short assertions on the structure of a ModelProto. A failure prints the graph."""

from __future__ import annotations

import functools

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxconform.core.compare import agree
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.graph.reading import constants, nodes, operator_of, operators


def assert_has(model: onnx.ModelProto, *names: str) -> None:
    """Each of these operators occurs."""
    __tracebackhide__ = True
    present = set(operators(model))
    if missing := [name for name in _spelt_right(names) if name not in present]:
        raise _wrong_structure(f"the graph has no {', '.join(missing)}", model)


def assert_lacks(model: onnx.ModelProto, *names: str) -> None:
    """None of these operators occurs."""
    __tracebackhide__ = True
    present = set(operators(model))
    if found := [name for name in _spelt_right(names) if name in present]:
        raise _wrong_structure(f"the graph still has {', '.join(found)}", model)


def assert_constant(model: onnx.ModelProto, value: ArrayLike) -> None:
    """An initializer or a Constant node holds `value`, with its dtype and shape."""
    __tracebackhide__ = True
    wanted = np.asarray(value)
    if not any(agree([wanted], [held]) for held in constants(model).values()):
        raise _wrong_structure(f"no constant holds this {wanted.dtype} value:\n{wanted}", model)


def only_node(model: onnx.ModelProto, name: str) -> onnx.NodeProto:
    """The node of this operator; fails unless there is exactly one."""
    __tracebackhide__ = True
    found = [node for node in nodes(model) if operator_of(node) in _spelt_right((name,))]
    if len(found) != 1:
        raise _wrong_structure(f"the graph has {len(found)} {name} nodes, expected 1", model)
    return found[0]


def _spelt_right(names: tuple[str, ...]) -> tuple[str, ...]:
    """A misspelt or missing name would make an assertion of absence hold for every graph."""
    if not names:
        raise UsageError("name at least one operator")
    for name in names:
        if "::" not in name and name not in _standard_operators():
            raise unknown_name("ONNX operator", name, _standard_operators())
    return names


@functools.cache
def _standard_operators() -> frozenset[str]:
    return frozenset(s.name for s in onnx.defs.get_all_schemas_with_history() if not s.domain)


def _wrong_structure(problem: str, model: onnx.ModelProto) -> AssertionError:
    lines = [
        f"  {', '.join(node.output)} = {operator_of(node)}({', '.join(node.input)})"
        for node in nodes(model)
    ]
    return AssertionError("\n".join([problem, *lines]))
