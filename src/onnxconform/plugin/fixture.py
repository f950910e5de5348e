"""What a test gets when it asks for `conform`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import onnx

from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result
from onnxconform.core.tolerance import Array
from onnxconform.harness.api import require_pass
from onnxconform.harness.job import Aim, Job
from onnxconform.harness.options import Options
from onnxconform.harness.running import run_job
from onnxconform.plugin.matrix import Cell


class Conform:
    """`run_model_test` for one target. Options given in a call come before the target's."""

    def __init__(self, cell: Cell, defaults: Mapping[str, Any], template: Job) -> None:
        self.target = cell.target
        self._defaults = {**cell.options, **defaults}
        self._template = template
        self._results: list[Result] = []

    def __call__(
        self, model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Result:
        __tracebackhide__ = True
        return self._run(model, args, kwargs, options, aim=Aim.VALUES)

    def export(
        self, model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> onnx.ModelProto:
        """The model, valid and as it was asked for, but not run."""
        __tracebackhide__ = True
        exported = self._run(model, args, kwargs, options, aim=Aim.STRUCTURE).model
        assert exported is not None
        return exported

    def draw(
        self, model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> tuple[Array, ...]:
        """The backend's outputs for a random model. Only dtypes and shapes are held to eager's."""
        __tracebackhide__ = True
        return self._run(model, args, kwargs, {"probe": False} | options, aim=Aim.SHAPES).outputs

    def observe(self, test: Callable[[Callable[..., onnx.ModelProto]], object]) -> None:
        """Call `test(export)`, in isolation, for assertions on what the exporter itself does.

        `export(model, args, **fields)` hands those very objects to the exporter, with these fields
        in its `ExportRequest`, and returns the model or raises what the exporter raises.
        """
        __tracebackhide__ = True
        self._run(test, (), None, {}, aim=Aim.CONDUCT)

    @property
    def notes(self) -> list[str]:
        """The notes of the checks that have passed so far."""
        return [note for result in self._results if result.ok for note in result.notes]

    def _run(
        self, model: Any, args: Any, kwargs: Any, options: dict[str, Any], *, aim: Aim
    ) -> Result:
        __tracebackhide__ = True
        if options.get("isolate") is False:
            options.setdefault("timeout", None)
        key = self._template.export_key
        try:
            job = dataclasses.replace(
                self._template,
                model=model,
                args=args,
                kwargs=kwargs,
                options=Options.parse(self._defaults | options),
                aim=aim,
                export_key=key and f"{key} {len(self._results)}",
            )
            self._results.append(run_job(job))
        except UsageError as error:
            raise error.with_traceback(None) from error.__cause__  # Our frames would bury it.
        return require_pass(self._results[-1])
