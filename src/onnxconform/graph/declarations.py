"""The shapes that a graph declares for its outputs, which optimizers and runtimes trust."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxconform.graph.reading import NO_NAME, declared_shape, fits_shape
from onnxconform.graph.values import Value


class Misdeclaration(NamedTuple):
    position: int
    name: str
    axis: int | None
    """That whose name is wrong. None if it is the rank or a fixed size."""
    message: str


def misdeclarations(
    model: onnx.ModelProto, feeds: Mapping[str, Any], outputs: Sequence[Value]
) -> Iterator[Misdeclaration]:
    """In ONNX, a name stands for one size wherever it occurs. The inputs say which."""
    sizes: defaultdict[int | str, set[int]] = defaultdict(set)
    for value in model.graph.input:
        if isinstance(x := feeds.get(value.name), np.ndarray):
            for name, size in zip(declared_shape(value) or (), x.shape, strict=False):
                sizes[name].add(size)
    for position, (value, y) in enumerate(zip(model.graph.output, outputs, strict=False)):
        if (declared := declared_shape(value)) is None or not isinstance(y, np.ndarray):
            continue
        message = (
            f"output {value.name!r} is declared with shape {declared}, but has {list(y.shape)}"
        )
        if not fits_shape(y.shape, declared):
            yield Misdeclaration(position, value.name, None, message)
            continue
        for axis, (name, size) in enumerate(zip(declared, y.shape, strict=True)):
            if name not in NO_NAME and size not in sizes.get(name, {size}):
                where = f"{message}, where {name!r} is {min(sizes[name])}"
                yield Misdeclaration(position, value.name, axis, where)


def without_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """It keeps only the ranks of the outputs, which the checker insists on."""
    del model.graph.value_info[:]
    for value in model.graph.output:
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()
    return model
