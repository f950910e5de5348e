"""What a graph's values are computed from, and the numbers and tables that they meet."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.graph.reading import attributes, fed_inputs, nodes, values_read, with_nested
from onnxconform.graph.slicing import ancestors

_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"})
_KEEP_THE_SHAPE = frozenset({"Identity", "Cast", "CastLike", "DequantizeLinear"})
_KEEP_THE_VALUES = _KEEP_THE_SHAPE | {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_SELECT_BY_VALUE = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})
# By operator, the first of the inputs from which on their values decide how much is computed.
_SIZED_FROM = (
    dict.fromkeys([*_SELECT_BY_VALUE, "ConstantOfShape", "Range", "If", "Loop"], 0)
    | dict.fromkeys(["Expand", "Tile", "Reshape", "Slice", "Split", "Pad", "Resize", "TopK"], 1)
    | dict.fromkeys(["OneHot", "Upsample", "AffineGrid", "Col2Im", "DFT", "STFT"], 1)
)
_MOST_NUMBERS = 8


class Dataflow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._nodes = list(nodes(model))
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        inputs = [value.name for value in fed_inputs(model)]
        self._sources = {name: frozenset([name]) for name in inputs}
        """For each value that is no constant. What only sizes decide has none."""
        self._copies = set(inputs)
        for node in self._nodes:
            self._follow(node)

    def sources_of(self, name: str) -> frozenset[str]:
        """The inputs whose values it depends on."""
        return self._sources.get(name, frozenset())

    def thresholds(self) -> dict[str, dict[float, None]]:
        """By input, in order: the numbers that values computed from it are compared with."""
        found: dict[str, dict[float, None]] = {}
        for node in (node for node in self._nodes if node.op_type in _COMPARISONS):
            numbers = [n for name in node.input for n in self._numbers(name) if math.isfinite(n)]
            for source in sorted(self.sources_of(node.output[0])):
                known = found.setdefault(source, {})
                known |= dict.fromkeys(numbers[: _MOST_NUMBERS - len(known)])
        return found

    def table_lengths(self) -> set[int]:
        """Of the stored tensors of which a size decides how much is read. Not those of ids."""
        found: set[int] = set()
        for node in self._nodes:
            table = self._tensors.get(node.input[0]) if node.input else None
            if table is None or not table.dims or node.output[0] not in self._sources:
                continue
            rank = len(table.dims)
            if node.op_type == "Slice":
                axes = self._numbers(node.input[3]) if len(node.input) > 3 else []
                axes = axes or list(range(rank))
            elif node.op_type == "Gather" and node.input[1] not in self._copies:
                axes = [attributes(node).get("axis", 0)]
            else:
                continue
            # Of a ConstantOfShape, only the one value is stored, which lacks its axes.
            found.update(table.dims[int(axis)] for axis in axes if -rank <= axis < rank)
        return found

    def numbers_beside_sizes(self) -> set[int]:
        """Those at which a value is cut off, and those that a size is bounded by or tested on."""
        found: list[float] = []
        for node in self._nodes:
            if node.op_type == "Slice":
                found += (n for name in node.input[1:3] for n in self._numbers(name))
            elif node.op_type in (*_COMPARISONS, "Min", "Max", "Clip", "Mod"):
                is_a_size = self._sources.get(node.output[0]) == frozenset()
                found += (n for name in node.input if is_a_size for n in self._numbers(name))
        return {abs(int(n)) for n in found if math.isfinite(n)}

    def has_computed_sizes(self) -> bool:
        """Whether the inputs' values, and not only their shapes, may decide the size of a value."""
        return any(
            self.sources_of(name)
            for node in self._nodes
            if node.op_type in _SIZED_FROM
            for name in node.input[_SIZED_FROM[node.op_type] :]
        )

    def has_an_infinity(self) -> bool:
        return any(math.isinf(n) for name in self._tensors for n in self._numbers(name))

    def _follow(self, node: onnx.NodeProto) -> None:
        first, output = next(iter(node.input), ""), next(iter(node.output), "")
        if node.op_type in ("Constant", "ConstantOfShape") and node.attribute:
            if node.attribute[0].HasField("t"):
                self._tensors[output] = node.attribute[0].t
            elif node.attribute[0].name.startswith(("value_int", "value_float")):
                [value] = attributes(node).values() or [0]
                self._tensors[output] = numpy_helper.from_array(np.asarray(value))
        elif node.op_type in _KEEP_THE_SHAPE and first in self._tensors:
            self._tensors[output] = self._tensors[first]
        if node.op_type in _KEEP_THE_VALUES and first in self._copies:
            self._copies.add(output)
        if read := [self._sources[name] for name in values_read(node) if name in self._sources]:
            sources = frozenset[str]().union(*([] if node.op_type in ("Shape", "Size") else read))
            self._sources |= dict.fromkeys(node.output, sources)

    def _numbers(self, name: str) -> list[float]:
        """Of a constant that has only a few."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.external_data or math.prod(tensor.dims) > _MOST_NUMBERS:
            return []
        values = numpy_helper.to_array(tensor).reshape(-1).tolist()
        return [value for value in values if type(value) in (int, float)]


def selects_by_value(graph: onnx.GraphProto, outputs: Sequence[str]) -> bool:
    """Whether values, and not only sizes, may decide the shape of one of these."""
    upstream: Iterator[onnx.NodeProto] = (graph.node[n] for n in ancestors(graph, outputs))
    return any(node.op_type in _SELECT_BY_VALUE for node in with_nested(upstream))
