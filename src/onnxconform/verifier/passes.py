"""Functions from one ONNX model to another, applied after the export."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.core.errors import Unsupported, UsageError, describe, kind_of
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.frames import with_origin
from onnxconform.core.loading import load_object, name_of
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.storage import StoredModel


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
            raise Failure(verdict, Stage.PASS, message, kind_of(error)) from error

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
