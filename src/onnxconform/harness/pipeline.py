"""The way of one check, in this process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from onnxconform.core.compare import Output, compare
from onnxconform.core.errors import headline
from onnxconform.core.result import Blame, Failure, Result, Verdict, recognised
from onnxconform.core.tolerance import Array
from onnxconform.graph.storage import StoredModel
from onnxconform.harness.blame import diagnose
from onnxconform.harness.delivering import deliver
from onnxconform.harness.exporting import Export, export, shared_export
from onnxconform.harness.job import Aim, Job, Progress
from onnxconform.harness.observing import observe
from onnxconform.harness.trial import Trial
from onnxconform.harness.verifying import SampleFailure, Verification, exhibit
from onnxconform.pytorch.state import preserved_random_state, seed_from


@dataclass
class _Outcome:
    models: list[StoredModel] = field(default_factory=list)
    """The export, then what each pass made of it."""
    notes: list[str] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def result(self) -> Result:
        notes = tuple(dict.fromkeys(self.notes))
        model = self.models[-1].proto if self.models else None
        if self.failure is None:
            return Result(Verdict.PASS, notes=notes, model=model, outputs=tuple(self.outputs))
        blame = self.failure.blame or Blame.UNKNOWN
        return Result(self.failure.verdict, blame, self.failure.message, notes=notes, model=model)


def conduct(job: Job, scratch: Path, report: Callable[[Progress], None]) -> Result:
    with preserved_random_state(), torch.inference_mode(False), torch.enable_grad():
        seed_from("onnxconform")
        if job.aim is Aim.CONDUCT:
            return observe(job, scratch, report)
        trial = Trial(job, scratch, report)
        exported = shared_export(trial)
        if job.known_before_passes and (result := _in_view_of_known_fault(trial, exported)):
            return result
        outcome = _verified(trial, exported, with_passes=True)
        if outcome.failure is None:
            return _passed(trial, outcome)
        if known := recognised(outcome.result, job.known):
            return known
        return _explained(trial, outcome, exported.was_warm)


def _verified(trial: Trial, exported: Export, *, with_passes: bool) -> _Outcome:
    outcome = _Outcome(notes=[*trial.notes, *exported.notes])
    try:
        outcome.models.append(exported.model)
        for onnx_pass in trial.passes if with_passes else ():
            trial.enter(f"the pass {onnx_pass.name}", Blame.OPTIMIZER)
            outcome.models.append(onnx_pass.apply(outcome.models[-1], trial.scratch))
        model = outcome.models[-1]
        verification = Verification(trial, model, trial.backend, optimize=trial.job.optimize)
        try:
            if trial.job.aim is Aim.STRUCTURE:
                verification.of_structure()
            else:
                outcome.outputs = verification.of_everything()
        finally:
            outcome.notes += verification.notes
    except Failure as failure:
        outcome.failure = failure
    return outcome


def _passed(trial: Trial, outcome: _Outcome) -> Result:
    if trial.job.deliver_to:
        outcome.notes += deliver(trial, outcome.models[-1], trial.job.deliver_to)
    return outcome.result


def _explained(trial: Trial, outcome: _Outcome, was_warm: bool) -> Result:
    """A new failure: confirmed without the warm path, then diagnosed."""
    if not trial.job.diagnose:
        return outcome.result
    _publish(trial, outcome)
    if was_warm:
        warm, outcome = (
            outcome.result,
            _verified(trial, export(trial, warm=False), with_passes=True),
        )
        if outcome.result.verdict is not warm.verdict:
            outcome.notes.append(f"a warm export gave {warm.verdict}: {headline(warm.message)}")
            _publish(trial, outcome)
    if outcome.failure is None:
        return _passed(trial, outcome)
    if outcome.failure.blame is not None:
        return outcome.result
    # The experiments are not what a bundle should hold.
    trial.options = dataclasses.replace(trial.options, artifacts=None)
    return diagnose(trial, outcome.models, outcome.failure, outcome.result)


def _publish(trial: Trial, outcome: _Outcome) -> None:
    """Put the failure on record, in case an experiment on it kills the process."""
    if trial.options.artifacts:
        sample = getattr(outcome.failure, "sample", trial.example)
        trial.report(exhibit(trial, outcome.models[-1] if outcome.models else None, sample))
    trial.report(outcome.result)


def _in_view_of_known_fault(trial: Trial, exported: Export) -> Result | None:
    """If the export is wrong in a known way, hold the passes only to what it computes."""
    before = _verified(trial, exported, with_passes=False)
    known = recognised(before.result, trial.job.known_before_passes)
    if known is None or known.verdict is not Verdict.MISMATCH:
        return known
    after = _verified(trial, exported, with_passes=True)
    old, new = before.failure, after.failure
    if not (isinstance(old, SampleFailure) and isinstance(new, SampleFailure)):
        return None
    if old.actual is None or new.actual is None or old.sample.label != new.sample.label:
        return None
    outputs = [Output(f"output {number}", value) for number, value in enumerate(old.actual)]
    if (difference := compare(outputs, new.actual, trial.tolerance)) is None:
        return known
    new.message = f"against the model before the passes, {difference.message}"
    new.blame = Blame.OPTIMIZER
    _publish(trial, after)
    return after.result
