"""Functions from one ModelProto to another, applied after the export."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxconform.core.errors import Unsupported, UsageError, describe, kind_of
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.frames import with_origin
from onnxconform.core.loading import load_object, name_of
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.storage import StoredModel


@dataclass(frozen=True)
class Pass:
    name: str
    function: Callable[[onnx.ModelProto], onnx.ModelProto]

    @classmethod
    def resolve(cls, spec: object) -> Pass:
        function = load_object(spec) if isinstance(spec, str) else spec
        if not callable(function):
            raise UsageError(f"pass {spec!r} is not a function; write it as module:function")
        return cls(name_of(spec), function)

    def apply(self, model: StoredModel, scratch: Path) -> StoredModel:
        try:
            return StoredModel.of(self.function(model.whole_copy()), scratch)
        except (Exception, SystemExit) as error:
            declined = isinstance(error, Unsupported)
            verdict = Verdict.UNSUPPORTED if declined else Verdict.EXPORT_ERROR
            cause = describe(error) if declined else with_origin(error)
            message = f"pass {self.name} failed: {cause}"
            raise Failure(verdict, Stage.PASS, message, kind_of(error)) from error
