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
from onnxconform.core.verdicts import Blame, Scope, Verdict, first_match
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.exporters.export import export_failure, exporting
from onnxconform.exporters.interface import ExportRequest, default_opset_of, resolve_exporter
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
        partial(_export_function, options, warm),
        judge=partial(_result_of, test),
        conditions=as_for_a_check,
        requirements=lambda: dataclasses.replace(
            exporter_requirements(options), pickler=TorchPickler, settings=TorchSettings.to_send()
        ),
        leave_bundle=Bundler(),
    )


def _export_function(options: Options, warm: bool, workspace: Workspace) -> Export:
    exporter = resolve_exporter(options.exporter)
    workspace.begin(f"the export by {exporter.name}", Blame.EXPORTER)

    def export(model: Any, args: Any, **fields: Any) -> onnx.ModelProto:
        call = Call.of(model, args, fields.pop("kwargs", None))
        defaults: dict[str, Any] = {
            "opset_version": options.opset_version or default_opset_of(exporter),
            "input_names": call.input_names((), ()),
            "keep_initializers_as_inputs": options.keep_initializers_as_inputs,
            "scratch": Path(tempfile.mkdtemp(dir=workspace.scratch)),
        }
        request = ExportRequest(model, call.args, call.kwargs, **defaults | fields)
        with exporting(exporter, warm=warm):
            return StoredModel.of(exporter(request), workspace.scratch).whole

    return export


def _result_of(
    test: Callable[[Export], object], export: Export, policy: RunPolicy, _: Workspace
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
    known = first_match(policy.known, result.verdict, result.messages, *Scope)
    return result.recognised_as(known) if known else result
