"""`conform.observe`: a test calls the exporter itself, to see what it does to torch and a model."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from onnxconform.api.check import exporter_requirements
from onnxconform.bundles.writing import Bundler
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Blame, Scope, Verdict, first_match, reachable
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.exporters.export import export_failure, exporting
from onnxconform.exporters.interface import (
    ExportRequest,
    default_opset_of,
    family_of,
    resolve_exporter,
)
from onnxconform.exporters.watch import ExporterWatch
from onnxconform.graph.storage import StoredModel
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.pickling import TorchPickler
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.pytorch.state.settings import TorchSettings
from onnxconform.verifier.workspace import Workspace

Export = Callable[..., onnx.ModelProto]


def observe_task(test: Callable[[Export], object], options: Options, *, warm: bool) -> Task:
    """Calls `test` with a function that exports. Its assertions are the check."""
    return Task(
        partial(_Exports, options, warm),
        judge=partial(_result_of, test),
        conditions=as_for_a_check,
        requirements=lambda: dataclasses.replace(
            exporter_requirements(options), pickler=TorchPickler, settings=TorchSettings.to_send()
        ),
        leave_bundle=Bundler(),
    )


class _Exports:
    def __init__(self, options: Options, warm: bool, workspace: Workspace) -> None:
        self._options, self._warm, self._scratch = options, warm, workspace.scratch
        self._exporter = resolve_exporter(options.exporter)
        self.watch = ExporterWatch(family_of(self._exporter), workspace)
        workspace.begin(f"the export by {self._exporter.name}", Blame.EXPORTER)

    def __call__(self, model: Any, args: Any, **fields: Any) -> onnx.ModelProto:
        call, options = Call.of(model, args, fields.pop("kwargs", None)), self._options
        defaults: dict[str, Any] = {
            "opset_version": options.opset_version or default_opset_of(self._exporter),
            "input_names": call.input_names((), ()),
            "keep_initializers_as_inputs": options.keep_initializers_as_inputs,
            "scratch": Path(tempfile.mkdtemp(dir=self._scratch)),
        }
        request = ExportRequest(model, call.args, call.kwargs, **defaults | fields)
        with self.watch, exporting(self._exporter, warm=self._warm):
            return StoredModel.of(self._exporter(request), self._scratch).whole


def _result_of(
    test: Callable[[Export], object], export: _Exports, policy: RunPolicy, _: Workspace
) -> Result:
    try:
        test(export)
    except AssertionError as error:
        result = Result(Verdict.WRONG_STRUCTURE, Blame.EXPORTER, str(error))
    except Exception as error:
        failure = export_failure(error)
        result = Result(
            failure.verdict, Blame.EXPORTER, failure.brief, whole_message=failure.message
        )
    else:
        return Result(Verdict.PASS)
    known = first_match(reachable(policy.known, export.watch.used.wrapped), result, *Scope)
    return result.recognised_as(known) if known else result
