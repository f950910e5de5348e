"""Short assertions on the structure of a ModelProto. A failure prints the graph."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxconform.core.compare import agree
from onnxconform.core.errors import UsageError, printable, unknown_name
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.graph.reading import (
    attributes,
    constants,
    default_attributes,
    nodes,
    operator_of,
    operators,
    schema_of,
)
from onnxconform.graph.text import listing

_MOST_LINES_SHOWN = 200


def assert_has(model: onnx.ModelProto, *names: str) -> None:
    """Each of these operators occurs."""
    __tracebackhide__ = True
    present = set(operators(model))
    if missing := [name for name in _some(names) if name not in present]:
        raise _wrong_structure(f"the graph has no {', '.join(missing)}", model)


def assert_lacks(model: onnx.ModelProto, *names: str) -> None:
    """None of these operators occurs."""
    __tracebackhide__ = True
    present = set(operators(model))
    if found := [name for name in _some(names) if name in present]:
        raise _wrong_structure(f"the graph still has {', '.join(found)}", model)


def assert_count(model: onnx.ModelProto, name: str, count: int) -> None:
    """The operator occurs exactly this often."""
    __tracebackhide__ = True
    if (found := len(_nodes_of(model, name))) != count:
        raise _wrong_structure(f"the graph has {found} {name} nodes, expected {count}", model)


def assert_order(model: onnx.ModelProto, *names: str) -> None:
    """These operators occur in this order, perhaps with others between them."""
    __tracebackhide__ = True
    remaining = iter(operators(model))
    for position, name in enumerate(_some(names)):
        if name not in remaining:
            after = f" after {', '.join(names[:position])}" if position else ""
            raise _wrong_structure(f"the graph has no {name}{after}", model)


def assert_operators(
    model: onnx.ModelProto, names: Sequence[str], *, ignoring: Collection[str] = ()
) -> None:
    """These are all the operators, in order, apart from the ones that are ignored."""
    __tracebackhide__ = True
    expected, ignored = _spelt_right(names), _spelt_right(ignoring)
    found = [name for name in operators(model) if name not in ignored]
    if found != expected:
        raise _wrong_structure(f"the operators should be {expected}, but are {found}", model)


def assert_attributes(model: onnx.ModelProto, name: str, /, **expected: Any) -> None:
    """Some node of this operator has all these attributes, stated or as its defaults."""
    __tracebackhide__ = True
    if not expected:
        raise UsageError("name at least one attribute")
    assert_has(model, name)
    candidates = _nodes_of(model, name)
    schema = schema_of(candidates[0], model)
    for attribute in expected:
        if schema and attribute not in schema.attributes:
            raise unknown_name(f"attribute of {name}:", attribute, schema.attributes)
    defaults = default_attributes(schema) if schema else {}
    found = [{a: (defaults | attributes(node)).get(a) for a in expected} for node in candidates]
    if not any(all(_same(expected[a], values[a]) for a in expected) for values in found):
        actual = " or ".join(dict.fromkeys(map(str, found)))
        raise _wrong_structure(f"{name} should have {expected}, but has {actual}", model)


def assert_constant(model: onnx.ModelProto, value: ArrayLike, name: str | None = None) -> None:
    """An initializer or a Constant node, of this name if one is given, holds `value`.

    An array must match in dtype too. Floats are held to the default tolerance.
    """
    __tracebackhide__ = True
    held = [array for key, array in constants(model).items() if name in (None, key)]
    if any(_holds(array, value) for array in held):
        return
    wanted = np.asarray(value)
    holder = "no constant" if name is None else f"no constant named {name!r}"
    raise _wrong_structure(f"{holder} holds this {wanted.dtype} value:\n{wanted}", model)


def only_node(model: onnx.ModelProto, name: str) -> onnx.NodeProto:
    """The node of this operator; fails unless there is exactly one."""
    __tracebackhide__ = True
    assert_count(model, name, 1)
    return _nodes_of(model, name)[0]


def _nodes_of(model: onnx.ModelProto, name: str) -> list[onnx.NodeProto]:
    _spelt_right([name])
    return [node for node in nodes(model) if operator_of(node) == name]


def _holds(array: Array, value: ArrayLike) -> bool:
    wanted = np.asarray(value)
    if hasattr(value, "dtype"):
        return agree([wanted], [array])
    # Python's numbers have no width.
    if is_inexact(array) and wanted.dtype.kind in "if":
        return agree([wanted.astype(array.dtype)], [array])
    return bool(np.array_equal(wanted, array))


def _same(expected: Any, actual: Any) -> bool:
    wanted, found = np.asarray(expected), np.asarray(actual)
    if wanted.dtype.kind == found.dtype.kind == "f":
        # Outside a tensor, an attribute has only the precision of a float32.
        wanted = wanted.astype(actual.dtype if isinstance(actual, np.ndarray) else np.float32)
    return bool(np.array_equal(wanted, found))


def _some(names: Sequence[str]) -> list[str]:
    if not names:
        raise UsageError("name at least one operator")
    return _spelt_right(names)


def _spelt_right(names: Iterable[str]) -> list[str]:
    """A misspelt name would make an assertion of absence hold for every graph."""
    if isinstance(names, str):
        raise UsageError(f"give a list of operators, not the text {names!r}")
    for name in (listed := list(names)):
        if not isinstance(name, str):
            raise UsageError(f"an operator is named by text, not by {name!r}")
        domain, _, _ = name.rpartition("::")
        is_onnxs_own = domain in ("", "onnx") or domain.startswith("ai.onnx")
        if is_onnxs_own and name not in _defined_operators():
            raise unknown_name("ONNX operator", name, _defined_operators())
    return listed


@functools.cache
def _defined_operators() -> frozenset[str]:
    schemas = onnx.defs.get_all_schemas_with_history()
    return frozenset(f"{s.domain}::{s.name}" if s.domain else s.name for s in schemas)


def _wrong_structure(problem: str, model: onnx.ModelProto) -> AssertionError:
    lines = listing(model).splitlines()
    if len(lines) > _MOST_LINES_SHOWN:
        lines[_MOST_LINES_SHOWN:] = [f"... and {len(lines) - _MOST_LINES_SHOWN} more lines"]
    return AssertionError(printable("\n".join([problem, *lines])))
