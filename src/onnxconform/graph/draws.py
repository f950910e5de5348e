"""A graph's random nodes, and a copy of it that reads the tables of `core.draws` in their place."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxconform.core.draws import OFFSETS, TABLE_LENGTH, Distribution, table_of
from onnxconform.core.tolerance import Array
from onnxconform.graph.editing import set_nodes, with_inferred_types
from onnxconform.graph.reading import attributes, nodes, operator_of, opset_of
from onnxconform.graph.storage import StoredModel

# `Multinomial` is not among them: each side has its own way from a number to a category.
_RANDOM = re.compile("Random(Normal|Uniform)|Bernoulli|Dropout")
_REPLACED = re.compile("Random(Normal|Uniform)(Like)?|Bernoulli|Dropout")
_OWN = "onnxconform."
_OPSET_WITH_RANGE = 11
_DEFAULT_RATIO = 0.5


class RandomNodes:
    def __init__(self, model: StoredModel) -> None:
        self._model, self._graph = model, model.proto.graph

    @functools.cached_property
    def are_replaceable(self) -> bool:
        """Not in a subgraph or a function, where one node may draw any number of times."""
        if not (anywhere := sum(map(self._draws, nodes(self._model.proto)))):
            return True
        own = [self._graph.node[position] for position in self._slots]
        is_recent = (opset_of(self._model.proto) or 0) >= _OPSET_WITH_RANGE
        return is_recent and len(own) == anywhere and all(map(self._type_of, own))

    @property
    def count(self) -> int:
        """Of the independent draws."""
        return len(set(self._slots.values()))

    def are_left_to_chance(self, *, shared: bool) -> bool:
        """Whether two runs may differ, even if those draws that can be are `shared`."""
        return any(
            node.op_type == "Multinomial" or (not shared and self._draws(node))
            for node in nodes(self._model.proto)
        )

    def replaced(self, scratch: Path, offsets: Array | None = None) -> StoredModel:
        """Without `offsets`, those are its input `OFFSETS`. Itself if there is nothing to do."""
        if not (self.count and self.are_replaceable):
            return self._model
        proto = self._model.whole_copy()
        edited = [_constant(_OWN + each, table_of(each)) for each in Distribution]
        if offsets is None:
            declared = helper.make_tensor_value_info(OFFSETS, TensorProto.INT64, [self.count])
            proto.graph.input.append(declared)
        else:
            edited.append(_constant(OFFSETS, offsets))
        for position, node in enumerate(proto.graph.node):
            if (slot := self._slots.get(position)) is None:
                edited.append(node)
            else:
                edited += _Replacement(node, slot, self._type_of(node)).nodes
        set_nodes(proto.graph, edited)
        return StoredModel.of(proto, scratch)

    @functools.cached_property
    def _slots(self) -> dict[int, int]:
        """By position, the place of each node's offset. Nodes with one seed draw the same."""
        sources: dict[Hashable, int] = {}
        slots = {}
        for position, node in enumerate(self._graph.node):
            if _REPLACED.fullmatch(operator_of(node)) and self._draws(node):
                seed = attributes(node).get("seed")
                source = position if seed is None else (node.op_type.removesuffix("Like"), seed)
                slots[position] = sources.setdefault(source, len(sources))
        return slots

    def _draws(self, node: onnx.NodeProto) -> bool:
        if not _RANDOM.search(node.op_type) or any(x.startswith(_OWN) for x in node.output):
            return False
        if "Dropout" not in node.op_type:
            return True
        return len(node.input) > 2 and node.input[-1] not in self._falsehoods

    @functools.cached_property
    def _falsehoods(self) -> set[str]:
        """The names of the constants that switch a `Dropout` off."""
        constants = (node for node in nodes(self._model.proto) if node.op_type == "Constant")
        tensors = {node.output[0]: x.t for node in constants for x in node.attribute}
        tensors |= {tensor.name: tensor for tensor in self._graph.initializer}
        flags = {name: x for name, x in tensors.items() if x.data_type == TensorProto.BOOL}
        at_hand = ((name, x) for name, x in flags.items() if not x.external_data)
        return {"", *(name for name, x in at_hand if not numpy_helper.to_array(x).any())}

    def _type_of(self, node: onnx.NodeProto) -> int:
        """Of the values that it computes with; 0 if the graph does not say."""
        if node.op_type.startswith("Random") and (stated := attributes(node).get("dtype")):
            return int(stated)
        return self._types.get(node.input[0], 0) if node.input else TensorProto.FLOAT

    @functools.cached_property
    def _types(self) -> dict[str, int]:
        graph = with_inferred_types(self._model.proto).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def _constant(name: str, value: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


class _Replacement:
    """The nodes that compute what a random one would, from the table at its offset."""

    def __init__(self, node: onnx.NodeProto, slot: int, element_type: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._node, self._slot, self._type = node, slot, element_type
        self._stated = attributes(node)
        is_double = element_type == TensorProto.DOUBLE
        self._wide = TensorProto.DOUBLE if is_double else TensorProto.FLOAT
        {"Bernoulli": self._bernoulli, "Dropout": self._dropout}.get(node.op_type, self._random)()
        # A location names the last, and should name what the caller's graph has.
        last = self.nodes[-1]
        last.name, last.output[0] = node.name, node.output[0]
        last.metadata_props.extend(node.metadata_props)

    def _random(self) -> None:
        stated = self._stated
        if "Normal" in self._node.op_type:
            values = self._drawn(Distribution.NORMAL)
            start, scale = stated.get("mean", 0), stated.get("scale", 1)
        else:
            values, start = self._drawn(Distribution.UNIFORM), stated.get("low", 0)
            scale = stated.get("high", 1) - start
        scaled = self._add("Mul", values, self._number(scale))
        self._add("Cast", self._add("Add", scaled, self._number(start)), to=self._type)

    def _bernoulli(self) -> None:
        """The node stays, with chances of 0 and 1, since onnxruntime has had it the wrong way."""
        chances = self._add("Cast", self._node.input[0], to=self._wide)
        is_one = self._add("Less", self._drawn(Distribution.UNIFORM), chances)
        self._add("Bernoulli", self._add("Cast", is_one, to=self._type), **self._stated)

    def _dropout(self) -> None:
        x, ratio, is_on = self._node.input
        ratio = ratio or self._number(_DEFAULT_RATIO)
        x, ratio, is_on = (self._add("Cast", each, to=self._wide) for each in (x, ratio, is_on))
        share = self._add("Sub", self._number(1), self._add("Mul", ratio, is_on))
        is_kept = self._add("Less", self._drawn(Distribution.UNIFORM), share)
        for mask in filter(None, self._node.output[1:]):
            self.nodes.append(helper.make_node("Identity", [is_kept], [mask]))
        factors = self._add("Div", self._add("Cast", is_kept, to=self._wide), share)
        self._add("Cast", self._add("Mul", x, factors), to=self._type)

    def _drawn(self, distribution: Distribution) -> str:
        """As `core.draws.drawn` has them."""
        add, integers, like = self._add, self._integers, self._node.input[:1]
        shape = add("Shape", *like) if like else integers(self._stated["shape"])
        # To `Reshape`, a 0 is no size.
        is_empty = add("Cast", add("Equal", shape, integers(0)), to=TensorProto.INT64)
        filled = add("Add", shape, is_empty)
        count = add("ReduceProd", add("Concat", filled, integers([1]), axis=0), keepdims=0)
        offset = add("Gather", OFFSETS, integers(self._slot))
        places = add("Range", offset, add("Add", offset, count), integers(1))
        values = add("Gather", _OWN + distribution, add("Mod", places, integers(TABLE_LENGTH)))
        return add("Cast", add("Expand", add("Reshape", values, filled), shape), to=self._wide)

    def _integers(self, value: int | list[int]) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def _number(self, value: float) -> str:
        return self._add("Constant", value=helper.make_tensor("", self._wide, [], [value]))

    def _add(self, operator: str, /, *inputs: str, **stated: Any) -> str:
        name = f"{_OWN}{self._node.output[0]}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **stated))
        return name
