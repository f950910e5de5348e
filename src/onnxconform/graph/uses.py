"""What a graph does with an input, from which follows what values it can take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
from onnx import numpy_helper

from onnxconform.graph.reading import attributes, declared_shape, nodes, stored_tensors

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
    def __init__(self, model: onnx.ModelProto) -> None:
        self._readers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        tensors = {tensor.name: tensor for tensor in stored_tensors(model)}
        for node in nodes(model):
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                tensors[node.output[0]] = node.attribute[0].t
        self._tensors = tensors
        inferred = onnx.shape_inference.infer_shapes(model).graph
        self._shapes: dict[str, list[int | str]] = {
            value.name: declared_shape(value) or []
            for value in (*inferred.input, *inferred.value_info)
        } | {name: list(tensor.dims) for name, tensor in tensors.items()}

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
