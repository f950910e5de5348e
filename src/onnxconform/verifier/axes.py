"""Dynamic axes: their sizes as formulas such as `past + new`, and how a graph declares them."""

from __future__ import annotations

import ast
import bisect
import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import onnx

from onnxconform.core.sample import NamedValues
from onnxconform.graph.reading import NO_NAME, declared_shape, fed_inputs

K = TypeVar("K")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda dividend, divisor: dividend // divisor if divisor else -1,
}
_LONGEST_FORMULA = 200
_LARGEST_VALUE = 1 << 31


@dataclass(frozen=True)
class SizeFormula:
    text: str
    names: tuple[str, ...]
    expression: ast.expr = field(compare=False, repr=False)

    @classmethod
    def named(cls, name: str) -> SizeFormula:
        """One name, whatever characters it has."""
        return cls(name, (name,), ast.Name(name))

    @classmethod
    def linear(cls, name: str, factor: int, offset: int) -> SizeFormula:
        if (factor, offset) == (1, 0):
            return cls.named(name)
        product = ast.BinOp(ast.Constant(factor), ast.Mult(), ast.Name(name))
        expression = ast.BinOp(product, ast.Add(), ast.Constant(offset))
        text = (name if factor == 1 else f"{factor}*{name}") + (f"{offset:+}" if offset else "")
        return cls(text, (name,), expression)

    @classmethod
    def parsed(cls, text: str) -> SizeFormula:
        """Text that is no such formula, as `batch size` is not, counts as one name."""
        try:
            expression = ast.parse(text.strip()[:_LONGEST_FORMULA], mode="eval").body
        except (SyntaxError, ValueError):
            return cls.named(text)
        names = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
        if not isinstance(expression, ast.BinOp) or not names or not _is_arithmetic(expression):
            return cls.named(text)
        return cls(text, tuple(dict.fromkeys(names)), expression)

    @property
    def is_plain(self) -> bool:
        return isinstance(self.expression, ast.Name)

    def size(self, values: Mapping[str, int]) -> int:
        return _evaluated(self.expression, values)

    def value_for(self, size: int, known: Mapping[str, int]) -> int:
        """The least value of the names that are not `known` which gives at least this size."""

        def size_at(value: int) -> int:
            return self.size({name: known.get(name, value) for name in self.names})

        if self.is_plain:
            return size
        return bisect.bisect_left(range(_LARGEST_VALUE), size, key=size_at)


def formulas_of(written: Mapping[K, str]) -> dict[K, SizeFormula]:
    """A difference of names is a formula only if they all name axes: `batch-size` is one name."""
    formulas = {key: SizeFormula.parsed(text) for key, text in written.items()}
    plain = {formula.text for formula in formulas.values() if formula.is_plain}
    return {
        key: SizeFormula.named(formula.text)
        if _subtracts_a_name(formula.expression) and not plain.issuperset(formula.names)
        else formula
        for key, formula in formulas.items()
    }


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return type(node.op) in _OPERATORS and all(map(_is_arithmetic, (node.left, node.right)))
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Constant) and type(node.value) is int
    )


def _subtracts_a_name(expression: ast.expr) -> bool:
    return any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Sub)
        and not isinstance(node.right, ast.Constant)
        for node in ast.walk(expression)
    )


def _evaluated(node: ast.expr, values: Mapping[str, int]) -> int:
    match node:
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_evaluated(left, values), _evaluated(right, values))
        case ast.Name(name):
            return values[name]
        case _:
            return int(ast.literal_eval(node))


@dataclass(frozen=True)
class DynamicAxis:
    """An axis of an input that is to take any size. Axes of one name vary together."""

    input_name: str
    axis: int
    formula: SizeFormula
    required: bool = True
    """False for `Dim.AUTO`, which leaves the exporter free to make it static."""
    least: float = 0
    most: float = math.inf
    """With `least`, the range of the formula's name."""

    def size_in(self, inputs: NamedValues) -> int:
        return int(np.shape(inputs[self.input_name])[self.axis])


def unnamed_axis(input_name: str, axis: int) -> str:
    return f"{input_name}_axis{axis}"


def size_formulas(model: onnx.ModelProto) -> dict[tuple[str, int], SizeFormula]:
    """For each dynamic axis, by its input and position."""
    written = {
        (value.name, axis): unnamed_axis(value.name, axis) if size in NO_NAME else size
        for value in fed_inputs(model)
        for axis, size in enumerate(declared_shape(value) or ())
        if isinstance(size, str)
    }
    return formulas_of(written)


def fixed_sizes(model: onnx.ModelProto) -> dict[tuple[str, int], int]:
    """For each static axis, by its input and position."""
    return {
        (value.name, axis): size
        for value in fed_inputs(model)
        for axis, size in enumerate(declared_shape(value) or ())
        if isinstance(size, int)
    }


def declared_axes(model: onnx.ModelProto, example: NamedValues) -> Sequence[DynamicAxis]:
    """The axes that the graph leaves open."""
    axes = [DynamicAxis(*place, formula) for place, formula in size_formulas(model).items()]
    # An input that the graph lacks has to grow with the others, or the reference rejects them all.
    shapes = {name: x.shape for name, x in example.items() if isinstance(x, np.ndarray)}
    taken = [value.name for value in fed_inputs(model)]
    for lacking in [name for name in shapes if name not in taken]:
        twin = next((name for name in taken if shapes.get(name) == shapes[lacking]), None)
        axes += [dataclasses.replace(a, input_name=lacking) for a in axes if a.input_name == twin]
    return axes
