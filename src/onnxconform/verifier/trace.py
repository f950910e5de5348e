"""The values of one run, and what each was computed from."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxconform.backends.interface import Backend
from onnxconform.backends.request import Feeds
from onnxconform.core.places import Site, Submodule
from onnxconform.core.spilling import LARGEST_IN_MEMORY, Kept
from onnxconform.core.tolerance import Array
from onnxconform.graph.editing import with_inferred_types, with_outputs
from onnxconform.graph.reading import declared_dtype, operator_of, values_read
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays

_READ_ONLY_THE_SHAPE = ("Shape", "Size")
_MOST_BYTES_AT_ONCE = 1 << 27


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """One call that a PyTorch model makes, with a `TracedValue` for each tensor."""

    operator: str
    stack: Sequence[Site]
    """The lines of the model's own code that led to it, the innermost first."""
    submodule: Submodule
    arguments: Callable[[], Mapping[str, Any]] = dict
    """Those that were given, by name."""

    @property
    def site(self) -> Site | None:
        return self.stack[0] if self.stack else None


Replay = Callable[[Mapping["TracedValue", Array]], Array | None]
"""Computes a value again, with these in place of its operands. None if that raises."""


@dataclass(frozen=True, eq=False)
class TracedValue:
    kept: Kept | None
    """None for a sequence, or a large weight."""
    parents: tuple[TracedValue, ...] = ()
    """The values that it is computed from."""
    node: onnx.NodeProto | None = None
    """In a graph, the node that computed it. Inputs and constants have none."""
    call: OperatorCall | None = None
    """The same, in a PyTorch model."""
    is_data: bool = True
    """False if it follows from weights and shapes alone."""
    operands: Sequence[TracedValue | None] = ()
    """In a graph, one for each input of its node."""
    replay: Replay = lambda _: None

    @property
    def array(self) -> Array | None:
        return self.kept.array if self.kept else None

    @property
    def is_computed(self) -> bool:
        return self.node is not None or self.call is not None


@dataclass
class Trace:
    values: list[TracedValue] = field(default_factory=list)
    """In the order in which they were computed."""
    outputs: list[TracedValue] = field(default_factory=list)
    by_name: Mapping[str, TracedValue] = field(default_factory=dict)
    """In a graph."""

    @property
    def calls(self) -> list[OperatorCall]:
        return list(dict.fromkeys(value.call for value in self.values if value.call))


def trace_of_graph(model: StoredModel, backend: Backend, feeds: Feeds) -> Trace:
    """Run the graph as it is, with every value as an output. It writes a file beside `model`."""
    graph = model.proto.graph
    arrays: dict[str, Kept | None] = {}
    for names in _portions(model.proto, feeds):
        load, part = backend.unoptimized.load, with_outputs(model, names)
        arrays |= zip(names, map(_tensor, load(part).outputs(feeds)), strict=True)
    values = {
        weight.name: TracedValue(_weight(model, weight), is_data=False)
        for weight in graph.initializer
    }
    values |= {name: TracedValue(_tensor(value)) for name, value in feeds.items()}
    for node in graph.node:
        read = tuple(values[name] for name in dict.fromkeys(values_read(node)) if name in values)
        is_data = _reads_data(node, read)
        maker = None if operator_of(node) == "Constant" else node
        operands = list(map(values.get, node.input))
        for name in filter(None, node.output):
            values[name] = TracedValue(
                arrays[name], read, maker, is_data=is_data, operands=operands
            )
    outputs = [values[output.name] for output in graph.output if output.name in values]
    return Trace(list(values.values()), outputs, values)


def _portions(model: onnx.ModelProto, feeds: Feeds) -> Iterator[list[str]]:
    """The names of the computed values, with no more large ones at once than memory should hold."""
    sizes = _inferred_bytes(model)
    usual = max((array.nbytes for array in flat_arrays(feeds.values())), default=0)
    portion: list[str] = []
    held = 0
    for name in (name for node in model.graph.node for name in node.output if name):
        if (size := sizes.get(name, usual)) > LARGEST_IN_MEMORY:
            if held and held + size > _MOST_BYTES_AT_ONCE:
                yield portion
                portion, held = [], 0
            held += size
        portion.append(name)
    yield from filter(None, [portion])


def _inferred_bytes(model: onnx.ModelProto) -> dict[str, int]:
    """Of the computed values whose dtype and sizes follow from the graph alone."""
    graph = with_inferred_types(model).graph
    found = {}
    for value in (*graph.value_info, *graph.output):
        axes, dtype = value.type.tensor_type.shape.dim, declared_dtype(value)
        if dtype is not None and axes and all(axis.HasField("dim_value") for axis in axes):
            found[value.name] = dtype.itemsize * math.prod(axis.dim_value for axis in axes)
    return found


def _weight(model: StoredModel, tensor: onnx.TensorProto) -> Kept:
    read = functools.partial(model.values_of, tensor)
    return Kept(read if tensor.external_data else read())


def _tensor(value: object) -> Kept | None:
    return Kept(value) if isinstance(value, np.ndarray) else None


def _reads_data(node: onnx.NodeProto, read: Sequence[TracedValue]) -> bool:
    return node.op_type not in _READ_ONLY_THE_SHAPE and any(value.is_data for value in read)
