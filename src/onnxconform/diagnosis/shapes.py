"""The shapes that a graph's values really have, against those that are specified or declared."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxconform.backends.interface import Backend
from onnxconform.backends.request import Feeds
from onnxconform.comparison.noise import Origin
from onnxconform.core.failure import Failure
from onnxconform.core.tolerance import Array
from onnxconform.graph.editing import declared_like, with_inferred_types, with_outputs
from onnxconform.graph.origins import label_of
from onnxconform.graph.reading import declared_shape, fits_shape, opset_of
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.witness import Witness


@dataclass
class ValueShapes:
    """On one input. Each finding is a line of evidence, and is empty if there is none."""

    model: StoredModel
    feeds: Feeds
    scratch: Path

    def false_declaration(self) -> str:
        for name, declared in self._other_than(self.model.proto.graph.value_info):
            return f"{name!r} is declared with shape {declared}, but has {self._real[name]}"
        return ""

    def specified_as_on(self, backend: Backend) -> str:
        """Whether the backend keeps to the opset where onnxruntime first departs from it."""
        bare = self._undeclared()
        inferred = with_inferred_types(bare.proto).graph
        departures = dict(self._other_than([*inferred.value_info, *inferred.output]))
        for node in inferred.node:
            for name in filter(departures.__contains__, node.output):
                try:
                    [value] = backend.load(with_outputs(bare, [name])).run(self.feeds)
                except Failure:  # Then it does not.
                    return ""
                if (shape := list(value.shape)) != departures[name]:
                    return ""
                rule = f"opset {opset_of(bare.proto)} specifies the shape {shape}"
                return f"but {rule} for node {label_of(node)}, as {backend.name} gives it"
        return ""

    def _undeclared(self) -> StoredModel:
        """With the shapes of this input, and no others."""
        graph = (proto := copy.deepcopy(self.model.proto)).graph
        del graph.value_info[:]
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for value in graph.input:
            if value.name in self.feeds and value.type.HasField("tensor_type"):
                value.CopyFrom(declared_like(value.name, self.feeds[value.name]))
        return self.model.variant(proto, self.scratch)

    def _other_than(
        self, values: Iterable[onnx.ValueInfoProto]
    ) -> Iterator[tuple[str, list[int | str]]]:
        for value in values:
            declared, real = declared_shape(value), self._real.get(value.name)
            if declared is not None and real is not None and not fits_shape(real, declared):
                yield value.name, declared

    @functools.cached_property
    def _real(self) -> dict[str, list[int]]:
        shapes = {}

        def note(name: str, value: Array, origin: Origin) -> Array:
            shapes[name] = list(value.shape)
            return value

        with contextlib.suppress(Exception):  # The values before a failing node still count.
            Witness(self.model, self.scratch).outputs(self.feeds, note)
        return shapes
