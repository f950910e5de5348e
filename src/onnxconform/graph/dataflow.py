"""What a graph's values are computed from, and what it does with each input."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.graph.editing import ancestors
from onnxconform.graph.reading import (
    attributes,
    declared_shape,
    fed_inputs,
    nodes,
    stored_tensors,
    values_read,
    with_nested,
)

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

# These hand on the values of their first input, or of all their inputs, in another arrangement.
_MOVE_THE_FIRST = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Pad", "Gather", "GatherElements", "GatherND", "Compress", "Clip"}
)
_MOVE_ALL = frozenset({"Concat", "Max", "Min"})
_INDEX_BY_AXIS = frozenset(
    {"Gather", "GatherElements", "GatherBlockQuantized", "Scatter", "ScatterElements"}
)
_TEST_FOR_ZERO = frozenset({"Not", "And", "Or", "Xor", "NonZero", "CumSum"})
# onnxruntime's fused embeddings: the position of each input of ids, and that of its table.
_FUSED_TABLES = {0: 2, 1: 4, 8: 3}
_FUSED_MASKS = {"EmbedLayerNormalization": 7, "Attention": 3, "MultiHeadAttention": 4}


def selects_by_value(graph: onnx.GraphProto, outputs: Sequence[str]) -> bool:
    """Whether values, and not only sizes, may decide the shape of one of these."""
    upstream = (graph.node[n] for n in ancestors(graph, outputs))
    return any(node.op_type in _SELECT_BY_VALUE for node in with_nested(upstream))


def last_used(graph: onnx.GraphProto) -> list[list[str]]:
    """For each node of a sorted graph, the computed values that nothing needs after it."""
    last: dict[str, int] = {}
    for position, node in enumerate(graph.node):
        last |= {name: position for name in values_read(node) if name in last}
        last |= dict.fromkeys(filter(None, node.output), position)
    for output in graph.output:
        last.pop(output.name, None)
    spent: list[list[str]] = [[] for _ in graph.node]
    for name, position in last.items():
        spent[position].append(name)
    return spent


class Dataflow:
    """Which inputs each value depends on, and the constants that such values meet."""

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


@dataclass
class Uses:
    bounds: list[int] = field(default_factory=list)
    """It is an index, which must stay below each of these."""
    is_index: bool = False
    """Also where the size that it indexes is not known."""
    is_mask: bool = False
    is_divisor: bool = False
    is_divided: bool = False
    is_length: bool = False
    """It says how much of each sequence in a batch counts."""


class UseFinder:
    """Follows an input forwards, to learn what values it can take."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._readers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._tensors = {tensor.name: tensor for tensor in stored_tensors(model)}
        for node in nodes(model):
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._tensors[node.output[0]] = node.attribute[0].t
        inferred = onnx.shape_inference.infer_shapes(model).graph
        self._shapes: dict[str, list[int | str]] = {
            value.name: declared_shape(value) or []
            for value in (*inferred.input, *inferred.value_info)
        } | {name: list(tensor.dims) for name, tensor in self._tensors.items()}

    def uses_of(self, name: str) -> Uses:
        uses = Uses()
        offsets = {name: 0}
        """The values that are the input rearranged, each with what has been added to it."""
        pending = [name]
        while pending:
            value = pending.pop()
            for node, position in self._readers[value]:
                self._note(uses, node, position, offsets[value])
                for output, added in self._handed_on(node, position):
                    if output not in offsets:
                        offsets[output] = offsets[value] + added
                        pending.append(output)
        return uses

    def _note(self, uses: Uses, node: onnx.NodeProto, position: int, offset: int) -> None:
        operator = node.op_type
        if (size := self._size_indexed(node, position)) is not None:
            uses.is_index = True
            uses.bounds += [size - offset] if isinstance(size, int) else []
        elif operator in ("Div", "Mod") and position == 1:
            uses.is_divisor = True
        elif operator in ("Div", "Mod"):
            uses.is_divided = True
        elif (operator, position) in (("RNN", 4), ("GRU", 4), ("LSTM", 4), ("ReverseSequence", 1)):
            uses.is_length = True
        elif (
            operator in _TEST_FOR_ZERO
            or _FUSED_MASKS.get(operator) == position
            or (operator, position) == ("Where", 0)
            or (operator == "Cast" and attributes(node)["to"] == onnx.TensorProto.BOOL)
            or (operator in ("Sub", "Equal") and self._other_operand(node, position) in (0, 1))
        ):
            uses.is_mask = True

    def _size_indexed(self, node: onnx.NodeProto, position: int) -> int | str | None:
        """None if this input of the node is no index; text if the size is not known."""
        operator = node.op_type
        if operator in _INDEX_BY_AXIS and position == 1:
            stated = attributes(node)
            return self._size(node.input[0], stated.get("axis", stated.get("gather_axis", 0)))
        if operator in ("GatherND", "ScatterND") and position == 1:
            count = self._size(node.input[1], -1)
            sizes = self._shapes.get(node.input[0], [])[: count if isinstance(count, int) else None]
            return min((size for size in sizes if isinstance(size, int)), default="")
        if operator == "OneHot" and position == 0:
            return int(self._number(node.input[1]) or 0) or ""
        if operator.endswith("Loss") and position == 1:
            return self._size(node.input[0], 1)
        if operator == "EmbedLayerNormalization" and position in _FUSED_TABLES:
            return self._size(node.input[_FUSED_TABLES[position]], 0)
        return None

    def _handed_on(self, node: onnx.NodeProto, position: int) -> Iterator[tuple[str, int]]:
        operator = node.op_type
        if operator in ("Add", "Sub") and (position == 0 or operator == "Add"):
            if (number := self._other_operand(node, position)) is not None and abs(number) < 2**31:
                yield node.output[0], int(number if operator == "Add" else -number)
        elif (
            operator in _MOVE_ALL
            or (position == 0 and operator in (*_MOVE_THE_FIRST, "Cast", "CastLike"))
            or (position > 0 and operator == "Where")
        ):
            yield from ((output, 0) for output in node.output)

    def _size(self, name: str, axis: int) -> int | str:
        shape = self._shapes.get(name, [])
        return shape[axis] if -len(shape) <= axis < len(shape) else ""

    def _other_operand(self, node: onnx.NodeProto, position: int) -> float | None:
        return self._number(node.input[1 - position])

    def _number(self, name: str) -> float | None:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.external_data or any(size != 1 for size in tensor.dims):
            return None
        value = numpy_helper.to_array(tensor).item()
        return value if isinstance(value, int | float) else None
