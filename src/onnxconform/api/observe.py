"""Letting a test call the exporter itself, to see what it does to its arguments and to torch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxconform.api.check import warm_up_exporter
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Blame, Scope, Verdict, first_match
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.task import Task
from onnxconform.exporters.cache.warm import modules_for
from onnxconform.exporters.export import export_failure, exporting
from onnxconform.exporters.interface import ExportRequest, default_opset_of, resolve_exporter
from onnxconform.graph.storage import StoredModel
from onnxconform.isolation.pickling import Pickler
from onnxconform.options.keywords import Options
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.pickling import TorchPickler
from onnxconform.pytorch.state.process import TorchSettings, as_for_a_check
from onnxconform.verifier.workspace import Workspace


@dataclass(frozen=True)
class ObserveTask(Task):
    """Calls `test` with a function that exports; its assertions are the check."""

    test: Callable[[Callable[..., onnx.ModelProto]], object]
    options: Options
    warm: bool = True

    def run(self, policy: RunPolicy, workspace: Workspace) -> Result:
        options, exporter = self.options, resolve_exporter(self.options.exporter)

        def export(model: Any, args: Any, **fields: Any) -> onnx.ModelProto:
            call = Call.of(model, args, fields.pop("kwargs", None))
            defaults: dict[str, Any] = {
                "opset_version": options.opset_version or default_opset_of(exporter),
                "input_names": call.input_names((), ()),
                "keep_initializers_as_inputs": options.keep_initializers_as_inputs,
                "scratch": Path(tempfile.mkdtemp(dir=workspace.scratch)),
            }
            request = ExportRequest(model, call.args, call.kwargs, **defaults | fields)
            with exporting(exporter, warm=self.warm):
                return StoredModel.of(exporter(request), workspace.scratch).whole

        workspace.begin(f"the export by {exporter.name}", Blame.EXPORTER)
        try:
            with as_for_a_check():
                self.test(export)
        except AssertionError as error:
            result = Result(Verdict.WRONG_STRUCTURE, Blame.EXPORTER, str(error))
        except Exception as error:
            failure = export_failure(error)
            result = Result(failure.verdict, Blame.EXPORTER, failure.message)
        else:
            return Result(Verdict.PASS)
        known = first_match(policy.known, result.verdict, result.message, *Scope)
        return result.recognised_as(known) if known else result

    @property
    def modules(self) -> list[str]:
        return [*super().modules, *modules_for(self.options.exporter)]

    def pickler(self) -> Pickler:
        return TorchPickler()

    @property
    def tools(self) -> list[object]:
        return [resolve_exporter(self.options.exporter)]

    def settings(self) -> TorchSettings:
        return TorchSettings.to_send()

    def warm_up(self) -> None:
        warm_up_exporter(self.options)
