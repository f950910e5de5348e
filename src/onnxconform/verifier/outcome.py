"""A check from its source's model to its outcome: the passes, then the verification."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxconform.comparison.comparators import Allclose
from onnxconform.core.accuracy import Metrics
from onnxconform.core.errors import headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.naming import ByOutput
from onnxconform.core.result import Coverage, Result, joined
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.storage import StoredModel, TestedModel
from onnxconform.graph.text import computation
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.check import Check
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.sketches import fingerprint_of
from onnxconform.verifier.source import ExportOutcome
from onnxconform.verifier.verification import Verification
from onnxconform.verifier.workspace import Workspace

_BEFORE_THE_PASSES = "this is the model before the passes, which is probed in full"


@dataclass
class Outcome:
    """What the verifier found, before any diagnosis."""

    check: Check
    models: list[StoredModel] = field(default_factory=list)
    """The source's model, then what each pass made of it."""
    notes: list[str] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    """On a pass, the backend's for the first sample."""
    failure: Failure | None = None
    coverage: Coverage = field(default_factory=Coverage)
    metrics: ByOutput[Metrics] = field(default_factory=ByOutput)

    @property
    def model(self) -> StoredModel | None:
        return self.models[-1] if self.models else None

    @property
    def was_changed(self) -> bool:
        """Whether the passes have made another computation of the source's model."""
        first, last = self.models[0], self.models[-1]
        is_malformed = self.failure and self.failure.verdict is Verdict.INVALID_MODEL
        if is_malformed or first.data_files or last.data_files:
            return not first.is_same_as(last)
        return computation(first.proto) != computation(last.proto)

    @property
    def result(self) -> Result:
        passed = Result(
            Verdict.PASS,
            notes=joined(self.notes),
            tested=TestedModel(self.model) if self.model else None,
            coverage=self.coverage,
            metrics=self.metrics,
            shows_metrics=bool(self.check.comparator.criteria),
        )
        if (failure := self.failure) is None:
            return replace(passed, outputs=tuple(flat_arrays(self.outputs)))
        brief = failure.brief
        return replace(
            passed,
            verdict=failure.verdict,
            blame=failure.blame or Blame.UNKNOWN,
            message=brief,
            fingerprint=failure.fingerprint,
            whole_message="" if brief == failure.message else failure.message,
        )


def outcome_of(
    check: Check,
    export: ExportOutcome,
    workspace: Workspace,
    is_known: Callable[[Failure], object] = lambda _: False,
) -> Outcome:
    """`export` is what the check's source gave, which several checks may have in common."""
    outcome = Outcome(check, notes=[*check.notes, *export.notes])
    models, verification = outcome.models, None

    def fingerprinted(failure: Failure) -> Failure:
        if models and not failure.fingerprint:
            failure.fingerprint = fingerprint_of(failure, outcome.check, models[-1])
        return failure

    try:
        models.append(export.model)
        for onnx_pass in check.passes:
            if workspace.wants_reproducer:
                workspace.report(check.reproducer(models))
            workspace.begin(f"the pass {onnx_pass.name}", Blame.OPTIMIZER)
            models.append(onnx_pass.apply(models[-1], workspace.scratch))
        if check.passes:
            contract = check.contract.after_passes(models[0].proto, models[-1].proto)
            outcome.check = check.but(contract=contract)
        verification = Verification(
            outcome.check,
            models[-1],
            workspace,
            outcome.notes,
            lambda failure: is_known(fingerprinted(failure)),
            models[:-1],
        )
        outcome.check = verification.check
        verification.of_all_inputs()
    except Failure as failure:
        outcome.failure = fingerprinted(failure.with_traceback(None))  # Frames hold the session.
        if check.file_name:
            failure.message += f"\nthe file was {check.file_name}"
    if verification is None:
        return outcome
    tracker = verification.tracker
    outcome.outputs = verification.first_outputs
    outcome.coverage = tracker.conclude(passed=outcome.failure is None)
    names = [] if check.postprocess else [value.name for value in models[-1].proto.graph.output]
    outcome.metrics = verification.pool.metrics(names)
    if (found := outcome.failure) and found.sample and found.sample.generated:
        pinned = tracker.comparator.pinned_to(found.of_the_results or found)
        outcome.check = outcome.check.but(comparator=pinned)
    is_lossy = bool(check.passes and tracker.comparator.criteria)
    if is_lossy and not outcome.failure and not all(isinstance(x, Given) for x in check.inputs):
        del verification, tracker  # Or two models would be loaded at once.
        return _with_the_model_before_the_passes(outcome, check, export, workspace)
    return outcome


def _with_the_model_before_the_passes(
    outcome: Outcome, check: Check, export: ExportOutcome, workspace: Workspace
) -> Outcome:
    """A lossy model cannot be held to all probes, but the one that it was made from can."""
    inputs = [Given(x.given[:1]) if isinstance(x, Given) else x for x in check.inputs]
    strict = check.but(passes=(), inputs=inputs, comparator=Allclose(check.comparator.tolerance))
    before = outcome_of(strict, export, workspace)
    if (failure := before.failure) is None:
        return outcome
    # A pass may be there to mend the rest, and what is off on the example too is lossy itself.
    if failure.sample and failure.sample.generated and failure.stage is not Stage.DECLARATION:
        before.metrics = outcome.metrics
        before.notes.append(_BEFORE_THE_PASSES)
        return before
    problem = f"{failure.verdict}: {headline(failure.message)}"
    outcome.notes.append(f"the model before the passes could not be probed in full ({problem})")
    return outcome
