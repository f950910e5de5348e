"""The labels and anchors of `annotate` in a graph: metadata, since an attribute is invalid."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxconform.core.errors import UsageError
from onnxconform.graph.editing import set_nodes
from onnxconform.graph.reading import (
    fed_inputs,
    makes_sequence,
    nodes,
    operator_of,
    subgraphs,
    values_read,
    with_nested,
)

Label = str | bool | int | float | list[str | bool | int | float]
_PREFIX = "onnxconform.annotation."


def annotations(node: onnx.NodeProto) -> dict[str, Label]:
    """The labels that `annotate` or `scoped_anchor` put on a node, each with its own type."""
    return {
        entry.key.removeprefix(_PREFIX): json.loads(entry.value)
        for entry in node.metadata_props
        if entry.key.startswith(_PREFIX)
    }


def as_labels(given: Mapping[str, Any]) -> dict[str, Label]:
    return {
        name: [_plain(name, x) for x in value]
        if isinstance(value, list | tuple)
        else _plain(name, value)
        for name, value in given.items()
    }


def _plain(name: str, value: Any) -> str | bool | int | float:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | bool | int | float):
        raise UsageError(
            f"the label {name} must be text, a number or a list of them, "
            f"not a {type(value).__name__}"
        )
    return value


def add_labels(node: onnx.NodeProto, labels: Mapping[str, Label]) -> None:
    for name, value in labels.items():
        node.metadata_props.add(key=_PREFIX + name, value=json.dumps(value))


@dataclass(frozen=True, eq=False)
class AnnotatedBlock:
    number: int
    """Blocks are numbered as they are entered."""
    labels: Mapping[str, Label]
    anchored: bool
    """Whether its labels go on anchors, rather than on its nodes."""
    parent: "AnnotatedBlock | None"

    @property
    def lineage(self) -> "list[AnnotatedBlock]":
        """The blocks that hold this one, outermost first, and then itself."""
        return [*(self.parent.lineage if self.parent else ()), self]

    @property
    def node_labels(self) -> dict[str, Label]:
        return {k: v for b in self.lineage if not b.anchored for k, v in b.labels.items()}


@dataclass(frozen=True, eq=False)
class _Placed:
    node: onnx.NodeProto
    block: AnnotatedBlock | None

    def is_in(self, block: AnnotatedBlock) -> bool:
        return self.block is not None and block in self.block.lineage


def apply_blocks(
    model: onnx.ModelProto, block_of: Callable[[onnx.NodeProto], AnnotatedBlock | None]
) -> None:
    """`block_of` gives the innermost block that made a node."""
    placed = [_Placed(node, block_of(node)) for node in model.graph.node]
    in_functions = [_Placed(n, block_of(n)) for function in model.functions for n in function.node]
    for each in (*placed, *in_functions):
        _label(each, block_of)
    held = {block for each in placed if each.block for block in each.block.lineage}
    anchored = sorted((block for block in held if block.anchored), key=lambda b: b.number)
    if not anchored:
        return
    anchoring = _Anchoring(model, placed)
    for number, block in reversed(list(enumerate(anchored))):  # Inner blocks before outer ones.
        anchoring.surround(block, f"Anchor_{number}")
    set_nodes(model.graph, [each.node for each in anchoring.placed])


def _label(placed: _Placed, block_of: Callable[[onnx.NodeProto], AnnotatedBlock | None]) -> None:
    if placed.block:
        add_labels(placed.node, placed.block.node_labels)
    for graph in subgraphs(placed.node):
        for inner in graph.node:
            _label(_Placed(inner, block_of(inner) or placed.block), block_of)


class _Anchoring:
    """The nodes of the main graph, among which Identity nodes are put."""

    def __init__(self, model: onnx.ModelProto, placed: list[_Placed]) -> None:
        self.placed = placed
        self._model = model
        self._names = {name for node in nodes(model) for name in (*node.input, *node.output)}
        self._names |= {value.name for value in (*model.graph.input, *model.graph.initializer)}

    def surround(self, block: AnnotatedBlock, name: str) -> None:
        inside = [each for each in self.placed if each.is_in(block)]
        entering, leaving = self._crossing(inside)
        for value, anchor_name in zip(entering, _numbered(f"{name}_start"), strict=False):
            first = next(each for each in inside if value in values_read(each.node))
            inner = self._rename(value, inside, f"{anchor_name}_output")
            self.placed.insert(self.placed.index(first), _anchor(anchor_name, value, inner, block))
        for value, anchor_name in zip(leaving, _numbered(f"{name}_end"), strict=False):
            maker = next(each for each in inside if value in each.node.output)
            # It is the inner value that gets a new name, since the outer may be a graph output.
            inner = self._rename(value, inside, f"{anchor_name}_input")
            anchor = _anchor(anchor_name, inner, value, block)
            self.placed.insert(self.placed.index(maker) + 1, anchor)

    def _crossing(self, inside: list[_Placed]) -> tuple[list[str], list[str]]:
        """The tensors that enter and that leave. Weights and constants are not among them."""
        members = set(inside)
        varying = {value.name for value in fed_inputs(self._model)}
        wanted_outside = {value.name for value in self._model.graph.output}
        # Identity takes a sequence only from opset 14.
        passed_over = {""}
        for each in self.placed:
            reads = set(values_read(each.node))
            if not varying.isdisjoint(reads):
                varying.update(filter(None, each.node.output))
            if each not in members:
                wanted_outside |= reads
            if makes_sequence(each.node) or operator_of(each.node) == "Constant":
                passed_over.update(each.node.output)
        made = dict.fromkeys(name for each in inside for name in each.node.output)
        read = dict.fromkeys(name for each in inside for name in values_read(each.node))
        return (
            [name for name in read if name in varying and name not in (*made, *passed_over)],
            [name for name in made if name in wanted_outside and name not in passed_over],
        )

    def _rename(self, old: str, inside: Iterable[_Placed], wanted: str) -> str:
        new = next(name for name in _numbered(wanted) if name not in self._names)
        self._names.add(new)
        for node in with_nested(each.node for each in inside):
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]
        graph = self._model.graph
        declared = (v for v in (*graph.input, *graph.output, *graph.value_info) if v.name == old)
        if value := next(declared, None):
            graph.value_info.add(name=new, type=value.type)
        return new


def _anchor(name: str, source: str, result: str, block: AnnotatedBlock) -> _Placed:
    node = onnx.helper.make_node("Identity", [source], [result], name=name)
    add_labels(node, {**block.node_labels, **block.labels})
    return _Placed(node, block.parent)


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}_{number}" for number in itertools.count(1))
