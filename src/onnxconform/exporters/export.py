"""A PyTorch model, put through an exporter, as the source of a check."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from onnxconform.core.errors import Unsupported, describe, kind_of
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.introspection import with_origin
from onnxconform.core.places import Place
from onnxconform.core.sample import NamedValues
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.exporters import dynamo, torchscript
from onnxconform.exporters.annotation_hooks import AnnotationHooks
from onnxconform.exporters.cache.dispatcher import as_first_export
from onnxconform.exporters.cache.sharing import SharedWork, SharingCapture
from onnxconform.exporters.cache.warm import WarmPath
from onnxconform.exporters.dynamo import DynamoExporter
from onnxconform.exporters.interface import Exporter, ExportRequest, family_of, is_refusal
from onnxconform.exporters.obstacles import ObstacleFinder
from onnxconform.exporters.optimizer import optimized
from onnxconform.exporters.torchscript import TorchScriptExporter
from onnxconform.exporters.watch import ExporterWatch
from onnxconform.graph.storage import ModelSource, StoredModel, is_heavy, is_too_large
from onnxconform.pytorch.annotations import return_extra_outputs
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.dynamic_shapes import axes_from_shapes, shapes_from_axes
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.facade import without_facades
from onnxconform.pytorch.wrappers import flattened
from onnxconform.verifier.source import ExportOutcome, Optimized, Source
from onnxconform.verifier.workspace import Recipe, Workspace

_STATIC_SIZE = re.compile(r"(?:static shape of |to be a constant \(|is fixed at )(\d+)")


@dataclass(frozen=True)
class TorchExport(Source):
    eager: Eager
    exporter: Exporter
    settings: Mapping[str, Any]
    """The fields of the `ExportRequest`, but for the model, its arguments and the folder."""
    flatten: bool
    has_extra_outputs: bool
    warm: bool = True
    shared: SharedWork | None = None
    contexts: Sequence[Callable[[Any], contextlib.AbstractContextManager[Any]]] = field(
        default=(), kw_only=True
    )
    """Each is given the module that is exported, and is entered around the exporter."""

    @property
    def target(self) -> dict[str, Any]:
        return {"exporter": self.exporter.name, "opset": self.settings["opset_version"]}

    @property
    def family(self) -> str | None:
        return family_of(self.exporter)

    def recipe(self, inputs: NamedValues) -> Recipe | None:
        keywords = self._plain_keywords
        return None if keywords is None else Recipe(keywords, list(inputs.values()))

    def without_shortcuts(self) -> TorchExport:
        return dataclasses.replace(self, warm=False, shared=None)

    def without_optimizer(self) -> TorchExport | None:
        if not self.settings["do_constant_folding"]:
            return None
        settings = {**self.settings, "do_constant_folding": False}
        return dataclasses.replace(self, settings=settings, shared=None)

    def produce(self, workspace: Workspace) -> ExportOutcome:
        shared = self.shared
        if shared is None:
            return self._export(workspace)
        target = self.settings["opset_version"], self.settings["keep_initializers_as_inputs"]
        if shared.last_export and shared.last_export[0] == target:
            earlier = shared.last_export[1]
            outcome = earlier.outcome
            if isinstance(outcome, StoredModel):
                outcome = StoredModel.of(outcome.proto, workspace.scratch)
            shortcut = earlier.shortcut or "a shared export"
            return dataclasses.replace(earlier, outcome=outcome, shortcut=shortcut)
        new = self._export(workspace)
        if isinstance(new.outcome, Failure):
            shared.last_export = target, new
        elif not is_too_large(new.outcome.proto):  # It has to outlast this check's files.
            whole = StoredModel(new.outcome.whole, new.outcome.path)
            shared.last_export = target, dataclasses.replace(new, outcome=whole)
        return new

    def obstacles(self, failure: Failure, workspace: Workspace) -> list[Place]:
        if failure.kind == Unsupported.__name__:  # It has declined in its own words.
            return []
        with (
            self._request(workspace.scratch) as request,
            exporting(self.exporter, warm=self.warm),
            ObstacleFinder(request.model) as finder,
        ):
            self._exported(request)
        # Other sizes may have been free to become static.
        sizes = dict.fromkeys(map(int, _STATIC_SIZE.findall(failure.message)))
        fixed = [finder.fixed_sizes[size] for size in sizes if size in finder.fixed_sizes]
        return finder.refused or fixed or list(filter(None, [finder.raised]))

    def optimized(self, model: StoredModel, scratch: Path, without: str = "") -> Optimized | None:
        is_dynamo = isinstance(self.exporter, DynamoExporter)
        return optimized(model, scratch, without) if is_dynamo else None

    @functools.cached_property
    def _plain_keywords(self) -> dict[str, Any] | None:
        """None unless the export is one call of torch's, with tensors and literals."""
        settings, call = self.settings, self.eager.example
        is_flat = self.flatten and not call.kwargs and all(map(torch.is_tensor, call.args))
        unusual = (settings[name] for name in ("export_options", "dynamic_shapes", "training"))
        if not is_flat or self.has_extra_outputs or any(unusual):
            return None
        return self.keywords_for(self.bare_request)

    @property
    def bare_request(self) -> ExportRequest:
        """One to read, with the caller's own model and tensors."""
        model, call = self._as_exported(self.eager.copies.model, self.eager.example)
        return ExportRequest(model, call.args, call.kwargs, scratch=Path(), **self.settings)

    def keywords_for(self, request: ExportRequest) -> dict[str, Any] | None:
        """Those of `torch.onnx.export`, if that is all that the exporter calls."""
        if type(self.exporter) is TorchScriptExporter:
            return torchscript.keywords(
                request, Call.of(request.model, request.args, request.kwargs)
            )
        return dynamo.keywords(request) if type(self.exporter) is DynamoExporter else None

    def _exported(self, request: ExportRequest) -> ModelSource:
        """A user's exporter gets the dynamic axes in both forms, and reads the one it likes."""
        exporter: Any = self.exporter
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context(request.model))
            if type(exporter) not in (DynamoExporter, TorchScriptExporter):
                return self.exporter(in_both_forms(request))
            export = exporter.with_weights_apart if is_heavy(self.eager.copies.size) else exporter
            return cast(ModelSource, export(request))

    def _as_exported(self, model: Any, call: Call) -> tuple[Any, Call]:
        names = self.eager.input_names
        if self.flatten:
            return flattened(model, call, names), Call(tuple(call.tensors), {}, tuple(names))
        return model, call.by_position() if is_scripted(model) else call

    def _export(self, workspace: Workspace) -> ExportOutcome:
        optimizes = self.settings["do_constant_folding"]
        workspace.begin(f"the export by {self.exporter.name}", Blame.EXPORTER, optimizes=optimizes)
        outcome: StoredModel | Failure
        capture = self.shared.capture if self.shared else None
        with (
            self._request(workspace.scratch) as request,
            ExporterWatch(self.family, workspace) as watch,
            exporting(self.exporter, warm=self.warm) as path,
            SharingCapture(capture) as sharing,
            AnnotationHooks() as hooks,
        ):
            try:
                outcome = StoredModel.of(self._exported(request), workspace.scratch)
            except (Exception, SystemExit) as error:
                outcome = export_failure(error)
        notes = [*path.notes, *sharing.notes]
        if self.eager.remembered and not sharing.used:
            self.eager.remembered.forget()  # So that they are never older than the graph.
        if capture and hooks.blocks:
            capture.clear()  # The blocks are known only to the export that has run the model.
        if hooks.blocks and isinstance(outcome, StoredModel):
            labelled = copy.deepcopy(outcome.proto)
            if hooks.apply_to(labelled):
                outcome = outcome.variant(labelled, workspace.scratch)
            else:
                notes.append(
                    "no node of the graph can be traced to a block of annotate or an anchor"
                )
        shortcut = "a shared capture" if sharing.used else "a warm export" if path.used else ""
        return ExportOutcome(outcome, tuple(notes), shortcut, watch.used)

    @contextlib.contextmanager
    def _request(self, scratch: Path) -> Iterator[ExportRequest]:
        eager = self.eager
        inputs = eager.inputs_of(eager.example.tensors) if self.flatten else None
        with eager.copies.fresh(inputs) as copies:
            model, call = self._as_exported(*copies)
            if self.has_extra_outputs:
                return_extra_outputs(model)
            # An exporter may change these too, and a diagnosis exports again.
            settings = {name: copy.copy(value) for name, value in self.settings.items()}
            settings["dynamic_axes"] = copy.deepcopy(settings["dynamic_axes"])
            folder = _empty_folder(scratch)
            yield ExportRequest(model, call.args, call.kwargs, scratch=folder, **settings)


@contextlib.contextmanager
def exporting(exporter: Exporter, *, warm: bool) -> Iterator[WarmPath]:
    """The conditions under which an exporter is called."""
    path = WarmPath(dynamo_expected=isinstance(exporter, DynamoExporter))
    warm = warm and not isinstance(exporter, TorchScriptExporter)
    # An exporter may change directory, and leave us in a folder that is about to be removed.
    with contextlib.chdir("."), as_first_export(), path if warm else contextlib.nullcontext():
        yield path


def in_both_forms(request: ExportRequest) -> ExportRequest:
    model, names = request.model, request.input_names
    call = Call.of(model, request.args, request.kwargs)
    if request.dynamic_shapes is not None:
        axes = axes_from_shapes(request.dynamic_shapes, names, model, call)
        return dataclasses.replace(request, dynamic_axes=axes or None, _derived=axes)
    if shapes := shapes_from_axes(request.dynamic_axes or {}, names, model, call):
        return dataclasses.replace(request, dynamic_shapes=shapes, _derived=shapes)
    return request


def export_failure(error: BaseException) -> Failure:
    if is_refusal(error):
        message, kind = without_facades(describe(error)), kind_of(error)
        return Failure(
            Verdict.UNSUPPORTED, Stage.EXPORT, message, kind, blame=Blame.EXPORTER, error=message
        )
    message = without_facades(with_origin(error))
    return Failure.of_error(Verdict.EXPORT_ERROR, Stage.EXPORT, message, error)


def _empty_folder(scratch: Path) -> Path:
    """The scratch folder itself at first: making and removing another takes 4% of a check."""
    return Path(tempfile.mkdtemp(dir=scratch)) if any(scratch.iterdir()) else scratch
