"""Calling the exporter, and sharing one export among the backends of a case."""

from __future__ import annotations

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from onnxconform.core.errors import describe
from onnxconform.core.frames import with_origin
from onnxconform.core.result import Blame, Failure, Verdict
from onnxconform.exporters.dispatcher import as_first_export
from onnxconform.exporters.dynamo import DynamoExporter
from onnxconform.exporters.interface import Exporter, is_refusal
from onnxconform.exporters.marking import Marking
from onnxconform.exporters.torchscript import TorchScriptExporter
from onnxconform.exporters.warm import WarmPath
from onnxconform.graph.storage import StoredModel
from onnxconform.harness.trial import Trial
from onnxconform.pytorch.arrays import to_numpy

_EXPORTS_KEPT = 4
_shared: OrderedDict[str, Export] = OrderedDict()


@dataclass(frozen=True)
class Export:
    """What came of calling the exporter."""

    outcome: StoredModel | Failure
    was_warm: bool = False
    notes: tuple[str, ...] = ()

    @property
    def model(self) -> StoredModel:
        if isinstance(self.outcome, Failure):
            raise self.outcome
        return self.outcome


def export(trial: Trial, *, warm: bool, without_optimizer: bool = False) -> Export:
    request = trial.export_request()
    if without_optimizer:
        request = request.replace(do_constant_folding=False)
    trial.enter(f"the export by {trial.exporter.name}", Blame.EXPORTER)
    outcome: StoredModel | Failure
    with exporting(trial.exporter, warm=warm) as path, Marking() as marking:
        try:
            outcome = StoredModel.of(trial.exporter(request), trial.scratch)
        except (Exception, SystemExit) as error:
            outcome = export_failure(error)
    notes = list(path.notes)
    if marking.blocks and isinstance(outcome, StoredModel):
        labelled = outcome.whole_copy()
        if marking.apply_to(labelled):
            outcome = StoredModel.of(labelled, trial.scratch)
        else:
            notes.append("no node of the graph can be traced to a block of annotate or an anchor")
    return Export(outcome, path.used, tuple(notes))


@contextlib.contextmanager
def exporting(exporter: Exporter, *, warm: bool) -> Iterator[WarmPath]:
    """The conditions under which an exporter is called."""
    path = WarmPath(dynamo_expected=isinstance(exporter, DynamoExporter))
    warm = warm and not isinstance(exporter, TorchScriptExporter)
    with as_first_export(), path if warm else contextlib.nullcontext():
        yield path


def shared_export(trial: Trial) -> Export:
    """The export of the previous job with this job's key, or a new one."""
    if trial.job.export_key is None:
        return export(trial, warm=trial.job.warm)
    key = f"{trial.job.export_key} {_behaviour_digest(trial)}"
    if (earlier := _shared.get(key)) and isinstance(earlier.outcome, Failure):
        return earlier
    if earlier:
        model = StoredModel.of(earlier.model.proto, trial.scratch)
        return Export(model, earlier.was_warm, earlier.notes)
    new = export(trial, warm=trial.job.warm)
    if isinstance(new.outcome, Failure) or not new.outcome.data_files:
        _shared[key] = new
        if len(_shared) > _EXPORTS_KEPT:
            _shared.popitem(last=False)
    return new


def _behaviour_digest(trial: Trial) -> str:
    """Tells apart the models of a test that builds another one for each backend."""
    digest = hashlib.blake2b()
    example = trial.example
    for array in (*map(to_numpy, example.tensors), *(output.value for output in example.expected)):
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def export_failure(error: BaseException) -> Failure:
    if is_refusal(error):
        return Failure(Verdict.UNSUPPORTED, describe(error), Blame.EXPORTER)
    return Failure(Verdict.EXPORT_ERROR, with_origin(error))
