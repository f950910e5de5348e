"""Where the ONNX model under test comes from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from onnxconform.core.failure import Failure
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array
from onnxconform.graph.reading import opset_of
from onnxconform.graph.single_node import declared_like, model_of
from onnxconform.graph.storage import StoredModel
from onnxconform.results.bundle import Recipe
from onnxconform.verifier.workspace import Workspace


@dataclass(frozen=True)
class Product:
    """What came of asking a source for its model."""

    outcome: StoredModel | Failure
    notes: tuple[str, ...] = ()
    shortcut: str = ""
    """How it was made, if that saved work. A new failure is then confirmed without it."""

    @property
    def model(self) -> StoredModel:
        if isinstance(self.outcome, Failure):
            raise self.outcome
        return self.outcome


class Source(ABC):
    @abstractmethod
    def produce(self, workspace: Workspace) -> Product: ...

    @property
    @abstractmethod
    def target(self) -> dict[str, Any]:
        """What a bundle records about it."""

    def recipe(self, inputs: NamedValues) -> Recipe | None:
        """How a script without onnxconform can make the model again, if it can."""
        return None

    def without_shortcuts(self) -> Source:
        return self

    def without_optimizer(self) -> Source | None:
        """None if it has no optimizer that is on."""
        return None


@dataclass(frozen=True)
class OnnxFile(Source):
    """A model that exists already."""

    model: StoredModel

    def produce(self, workspace: Workspace) -> Product:
        return Product(self.model)

    @property
    def target(self) -> dict[str, Any]:
        return {"opset": opset_of(self.model.proto)}


@dataclass(frozen=True)
class SingleNode(Source):
    """The smallest model around one node."""

    node: onnx.NodeProto
    opset: int
    inputs: Mapping[str, Array]
    constants: Mapping[str, Array]
    constants_as_inputs: bool = False

    @property
    def proto(self) -> onnx.ModelProto:
        model = model_of(self.node, {**self.inputs, **self.constants}, self.opset, self.constants)
        if self.constants_as_inputs:
            model.graph.input.extend(declared_like(name, x) for name, x in self.constants.items())
        return model

    def produce(self, workspace: Workspace) -> Product:
        return Product(StoredModel.of(self.proto, workspace.scratch))

    @property
    def target(self) -> dict[str, Any]:
        return {"exporter": "node", "opset": self.opset}
