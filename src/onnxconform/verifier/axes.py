"""Dynamic axes of inputs, and how an ONNX graph declares them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxconform.core.sample import NamedValues
from onnxconform.graph.reading import declared_shape, fed_inputs

NO_NAME = ("", "?", "None")
"""What files have in place of a name. Two axes with these need not have one size."""
_TERM = re.compile(r"([+-]?)(?:(?:(\d+)\*)?([A-Za-z_]\w*)|(\d+))")
_SUM = re.compile(rf"{_TERM.pattern}((?=[+-]){_TERM.pattern})*")


@dataclass(frozen=True)
class DynamicAxis:
    """An axis of an input that is to take any size. Axes of one name vary together."""

    input_name: str
    axis: int
    name: str
    required: bool = True
    """False for `Dim.AUTO`, which leaves the exporter free to make it static."""
    least: float = 0
    most: float = math.inf
    size_from: Callable[[int], int] = int
    """The size of this axis, given the value of its name: `2 * batch` is twice `batch`."""


@dataclass(frozen=True)
class SizeFormula:
    """The size of an axis in terms of names: `batch`, `2*n + 1` or `past + new`."""

    factors: Mapping[str, int]
    offset: int = 0

    @classmethod
    def declared(cls, written: str, input_name: str, axis: int) -> SizeFormula:
        """Text that is not such a sum, as `batch-size` is not, counts as one name."""
        text = re.sub(r"\s*([+*-])\s*", r"\1", written)
        if written in NO_NAME:
            return cls({unnamed_axis(input_name, axis): 1})
        factors: Counter[str] = Counter()
        offset = 0
        for sign, factor, name, number in _TERM.findall(text) if _SUM.fullmatch(text) else ():
            if name:
                factors[name] += int(sign + (factor or "1"))
            else:
                offset += int(sign + number)
        return cls(factors, offset) if factors and min(factors.values()) > 0 else cls({written: 1})

    def size(self, values: Mapping[str, int]) -> int:
        return self.offset + sum(factor * values[name] for name, factor in self.factors.items())

    def value_for(self, size: int) -> int:
        return (size - self.offset) // sum(self.factors.values())

    def size_from(self, value: int) -> int:
        return self.size(dict.fromkeys(self.factors, value))


def unnamed_axis(input_name: str, axis: int) -> str:
    return f"{input_name}_axis{axis}"


def size_formulas(model: onnx.ModelProto) -> dict[tuple[str, int], SizeFormula]:
    """For each dynamic axis, by its input and position."""
    return {
        (value.name, axis): SizeFormula.declared(size, value.name, axis)
        for value in fed_inputs(model)
        for axis, size in enumerate(declared_shape(value) or ())
        if isinstance(size, str)
    }


def fixed_sizes(model: onnx.ModelProto) -> dict[tuple[str, int], int]:
    """For each static axis, by its input and position."""
    return {
        (value.name, axis): size
        for value in fed_inputs(model)
        for axis, size in enumerate(declared_shape(value) or ())
        if isinstance(size, int)
    }


def declared_axes(
    model: onnx.ModelProto, example: NamedValues, notes: list[str]
) -> Sequence[DynamicAxis]:
    """The axes that the graph leaves open, and that a probe can vary by themselves."""
    formulas = size_formulas(model)
    summed = {name for f in formulas.values() if len(f.factors) > 1 for name in f.factors}
    if summed:
        names = ", ".join(map(repr, sorted(summed)))
        notes.append(f"no probe varies the dynamic axes {names}, since another axis is their sum")
    axes = [
        DynamicAxis(input_name, axis, min(formula.factors), size_from=formula.size_from)
        for (input_name, axis), formula in formulas.items()
        if summed.isdisjoint(formula.factors)
    ]
    # An input that the graph lacks has to grow with the others, or the reference rejects them all.
    shapes = {name: x.shape for name, x in example.items() if isinstance(x, np.ndarray)}
    taken = [value.name for value in fed_inputs(model)]
    for lacking in [name for name in shapes if name not in taken]:
        twin = next((name for name in taken if shapes.get(name) == shapes[lacking]), None)
        axes += [
            DynamicAxis(lacking, axis.axis, axis.name, size_from=axis.size_from)
            for axis in axes
            if axis.input_name == twin
        ]
    return axes
