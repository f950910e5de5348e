"""Letting a test call the exporter itself, to see what it does to its arguments and to torch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from onnxconform.core.result import Blame, Result, Verdict, recognised
from onnxconform.exporters.interface import ExportRequest, default_opset_of, resolve_exporter
from onnxconform.graph.storage import StoredModel
from onnxconform.harness.exporting import export_failure, exporting
from onnxconform.harness.job import Job, Progress, Stage
from onnxconform.pytorch.call import Call


def observe(job: Job, scratch: Path, report: Callable[[Progress], None]) -> Result:
    """Call `job.model` with a function that exports; its assertions are the check."""
    exporter = resolve_exporter(job.options.exporter)

    def export(model: Any, args: Any, **fields: Any) -> onnx.ModelProto:
        call = Call.of(model, args, fields.pop("kwargs", None))
        defaults: dict[str, Any] = {
            "opset_version": job.options.opset_version or default_opset_of(exporter),
            "input_names": call.input_names((), ()),
            "keep_initializers_as_inputs": job.options.keep_initializers_as_inputs,
            "scratch": Path(tempfile.mkdtemp(dir=scratch)),
        }
        request = ExportRequest(model, call.args, call.kwargs, **defaults | fields)
        with exporting(exporter, warm=job.warm):
            return StoredModel.of(exporter(request), scratch).proto

    report(Stage(f"the export by {exporter.name}", Blame.EXPORTER))
    try:
        job.model(export)
    except AssertionError as error:
        result = Result(Verdict.WRONG_STRUCTURE, Blame.EXPORTER, str(error))
    except Exception as error:
        failure = export_failure(error)
        result = Result(failure.verdict, Blame.EXPORTER, failure.message)
    else:
        return Result(Verdict.PASS)
    return recognised(result, (*job.known, *job.known_before_passes)) or result
