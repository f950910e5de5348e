"""Where the ONNX model under test comes from: a source, and then any passes."""

from __future__ import annotations

import inspect
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxconform.core.errors import Unsupported, UsageError, describe
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.introspection import with_origin
from onnxconform.core.loading import load_object, name_of
from onnxconform.core.places import Place
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.editing import declared_like, model_of
from onnxconform.graph.reading import opset_of
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.workspace import Recipe, Used, Workspace


@dataclass(frozen=True)
class ExportOutcome:
    """What came of asking a source for its model."""

    outcome: StoredModel | Failure
    notes: tuple[str, ...] = ()
    shortcut: str = ""
    """How it was made, if that saved work. A new failure is then confirmed without it."""
    used: Used = field(default_factory=Used)
    """What the model itself does not show, such as the operators that were optimized away."""

    @property
    def model(self) -> StoredModel:
        if isinstance(self.outcome, Failure):
            raise self.outcome
        return self.outcome


class Optimized(NamedTuple):
    outcome: StoredModel | Failure
    steps: Sequence[str]
    """The rules that were applied, and then the passes that were run."""


class Source(ABC):
    @abstractmethod
    def produce(self, workspace: Workspace) -> ExportOutcome: ...

    @property
    @abstractmethod
    def target(self) -> dict[str, Any]:
        """What a bundle records about it."""

    @property
    def family(self) -> str | None:
        """The built-in exporter that makes the model, or that this one extends."""
        return None

    def recipe(self, inputs: NamedValues) -> Recipe | None:
        """How a script without onnxconform can make the model again, if it can."""
        return None

    def without_shortcuts(self) -> Source:
        return self

    def without_optimizer(self) -> Source | None:
        """None if it has no optimizer that is on."""
        return None

    def obstacles(self, failure: Failure, workspace: Workspace) -> list[Place]:
        """What in the model's code keeps it from giving the model that was asked for."""
        return []

    def optimized(self, model: StoredModel, scratch: Path, without: str = "") -> Optimized | None:
        """What its optimizer makes of the plain model, if that can be run with a step left out."""
        return None


@dataclass(frozen=True)
class OnnxFile(Source):
    """A model that exists already."""

    model: StoredModel

    def produce(self, workspace: Workspace) -> ExportOutcome:
        return ExportOutcome(self.model)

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

    def produce(self, workspace: Workspace) -> ExportOutcome:
        return ExportOutcome(StoredModel.of(self.proto, workspace.scratch))

    @property
    def target(self) -> dict[str, Any]:
        return {"exporter": "node", "opset": self.opset}


@dataclass(frozen=True)
class Pass:
    name: str
    function: Callable[..., Any]

    @classmethod
    def resolve(cls, spec: object) -> Pass:
        function = load_object(spec) if isinstance(spec, str) else spec
        if not callable(function):
            raise UsageError(f"pass {spec!r} is not a function; write it as module:function")
        return cls(name_of(spec), function)

    @property
    def goes_from_file_to_file(self) -> bool:
        """As `quantize_dynamic(model_input, model_output)` does."""
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except ValueError:  # A compiled function may have no signature.
            return False
        positional = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return sum(p.default is p.empty for p in positional) >= 2

    def apply(self, model: StoredModel, scratch: Path) -> StoredModel:
        try:
            return StoredModel.of(self._call(model, scratch), scratch)
        except (Exception, SystemExit) as error:
            declined = isinstance(error, Unsupported)
            verdict = Verdict.UNSUPPORTED if declined else Verdict.EXPORT_ERROR
            cause = describe(error) if declined else with_origin(error)
            message = f"pass {self.name} failed: {cause}"
            raise Failure.of_error(verdict, Stage.PASS, message, error) from error

    def _call(self, model: StoredModel, scratch: Path) -> Any:
        if not self.goes_from_file_to_file:
            return _without_its_check(self.function(model.whole_copy()))
        # A folder of its own, since onnxruntime's quantizers write beside what they read.
        folder = Path(tempfile.mkdtemp(dir=scratch))
        source, destination = folder / "before.onnx", folder / "after.onnx"
        model.copy_to(source)
        self.function(str(source), str(destination))
        if not destination.exists():
            raise TypeError("it takes two arguments, but wrote no file at the path in the second")
        return destination


def _without_its_check(returned: Any) -> Any:
    """onnxsim's `simplify` returns the model, and whether it found that to be right."""
    match returned:
        case (model, bool() | np.bool_() as is_right):
            if not is_right:
                raise ValueError("it says that its own check failed")
            return model
    return returned
