"""Dynamic axes of inputs, and how an ONNX graph declares them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxconform.core.sample import NamedValues
from onnxconform.graph.reading import NO_NAME, declared_shape, fed_inputs
from onnxconform.verifier.formulas import SizeFormula, formulas_of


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
