"""Whose fault a failure is, found by changing one thing at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxconform.backends import reference as evaluator
from onnxconform.backends.interface import Backend
from onnxconform.baselines.patterns import error_in
from onnxconform.comparison.comparators import Allclose
from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.result import Result
from onnxconform.core.sample import Sample
from onnxconform.core.steps import LaterStep
from onnxconform.core.target import FLOAT16
from onnxconform.core.tolerance import has_nan, is_inexact
from onnxconform.core.verdicts import FOUND_BY_RUNNING, Blame, Verdict
from onnxconform.diagnosis.likeness import ORDER, are_alike, relative_error
from onnxconform.diagnosis.ranking import has_reduced_precision
from onnxconform.diagnosis.shapes import ValueShapes
from onnxconform.graph.editing import in_order, without_shapes
from onnxconform.graph.reading import STANDARD_DOMAINS, declared_dtype, nodes
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays
from onnxconform.verifier.check import Alteration, Check
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.source import Optimized, Pass
from onnxconform.verifier.verification import Verification
from onnxconform.verifier.workspace import Activity, Workspace

_WITHOUT_THE_EXPORTERS_OPTIMIZER = "without the exporter's optimizer"
_LONGEST_FINDING = 140
_KEEPS_STATE = "the earlier steps have changed the model itself, which no ONNX model can do"


def suspect_in(activity: Activity, verdict: Verdict) -> Blame:
    """The first blame for a process that died or hung during that activity."""
    # A backend that never returns may be faithfully running an endless loop.
    may_be_endless = verdict is Verdict.TIMEOUT and activity.suspect is Blame.RUNTIME
    return Blame.UNKNOWN if may_be_endless else activity.suspect


def diagnose_crash(crash: Result, experiment: Callable[[Alteration], Verdict]) -> Result:
    """Try without the suspect's optimizer. The caller runs that in a process that may die too."""
    if crash.blame is Blame.RUNTIME:
        label, optimizer = "without the runtime's optimizations", Blame.RUNTIME_OPTIMIZER
    else:
        label, optimizer = _WITHOUT_THE_EXPORTERS_OPTIMIZER, Blame.OPTIMIZER
    try:
        verdict = experiment(functools.partial(_without, optimizer))
    except UsageError as error:  # As when the caller's data can be read only once.
        return crash.noting(f"it could not be tried {label}: {error}")
    return _after(crash, label, verdict, optimizer if verdict is Verdict.PASS else crash.blame)


def stray_crash(crash: Result, again: Verdict) -> Result:
    """One that has not recurred."""
    doubted = _after(crash, "again, in a fresh process", again, Blame.UNKNOWN)
    return doubted.noting("an earlier check may have corrupted the process's memory")


def _without(optimizer: Blame, check: Check) -> Check:
    source = check.source.without_shortcuts()
    if optimizer is Blame.RUNTIME_OPTIMIZER:
        return check.but(source=source, backend=check.backend.unoptimized)
    return check.but(source=source.without_optimizer())


def _after(crash: Result, label: str, verdict: Verdict, blame: Blame | None) -> Result:
    finding = "right" if verdict is Verdict.PASS else verdict
    return dataclasses.replace(crash, blame=blame, evidence=(f"{label}: {finding}",))


class Experiments:
    def __init__(self, outcome: Outcome, workspace: Workspace) -> None:
        assert outcome.failure is not None
        self.evidence: list[str] = []
        self.guilty_pass = self.guilty_step = ""
        self.is_wrong_before_passes = False
        self._check = outcome.check
        self.models = outcome.models
        if outcome.failure.verdict in FOUND_BY_RUNNING:  # Only some runtimes sort the nodes.
            self.models = [in_order(model, workspace.scratch) for model in outcome.models]
        self._failure = outcome.failure
        self._sample = outcome.failure.sample or outcome.check.example
        self._workspace = workspace
        self.sound_backend: Backend | None = None
        self._usual_comparator = Allclose()
        self._counts_declarations = outcome.failure.stage is Stage.DECLARATION

    def blame(self) -> Blame:
        check, failure = self._check, self._failure
        by_value = failure.verdict is Verdict.MISMATCH and check.comparator.compares_values
        if failure.blame:
            return failure.blame
        if by_value and (doubt := check.reference.doubt(self._sample, failure.actual or ())):
            self.evidence.append(doubt.evidence)
            return doubt.blame
        if failure.stage is Stage.PASS:
            given = self._attempt("the model given to it", self.models[-1], check.backend)
            invalid = given is not None and given.verdict is Verdict.INVALID_MODEL
            return Blame.EXPORTER if invalid and len(self.models) == 1 else Blame.OPTIMIZER
        if failure.verdict not in FOUND_BY_RUNNING or self._graph_declares_the_wrong_dtype():
            return self._author_of_the_graph()
        model, backend = self.models[-1], check.backend
        plain: Failure | None = failure
        if backend.obeys_optimize:
            label = f"{backend.name} without optimizations"
            plain = self._attempt(label, model, backend.unoptimized)
        if plain is not None and failure.verdict is Verdict.NO_KERNEL:
            standard = all(node.domain in STANDARD_DOMAINS for node in nodes(model.proto))
            return Blame.RUNTIME if standard else Blame.UNKNOWN
        opinions = self._second_opinions(model)
        if None in (plain, *opinions.values()) and (author := self._author_of_a_wrong_shape()):
            return author
        if plain is None:
            self.sound_backend = backend
            doubted = any(self._are_alike(failure, opinion) for opinion in opinions.values())
            return Blame.UNKNOWN if doubted else Blame.RUNTIME_OPTIMIZER
        return self._runtime_or_graph(opinions, plain)

    def try_the_step_alone(self) -> None:
        """Tells a step that is wrong from one at which the drift has become too large."""
        check, step = self._check, self._sample.inputs
        if not isinstance(step, LaterStep) or self._failure.verdict is not Verdict.MISMATCH:
            return
        alone = dataclasses.replace(self._sample, inputs=dict(step))
        if step.earlier and not check.reference.repeats(alone, seeds=[0]):
            if check.reference.repeats(self._sample, seeds=[1]):
                self.evidence.append(_KEEPS_STATE)
            return
        outcome, _ = self._verified(check, self.models[-1], alone)
        finding = "wrong" if outcome else "right, so the error has built up over the steps"
        self.evidence.append(f"this step alone, on {check.reference.name}'s state: {finding}")

    def _graph_declares_the_wrong_dtype(self) -> bool:
        """Then any runtime has to return it, and none need be asked."""
        failure, outputs = self._failure, self.models[-1].proto.graph.output
        if failure.kind != "dtype" or not failure.actual or len(failure.actual) != len(outputs):
            return False
        output = outputs[failure.position]
        dtype = declared_dtype(output)
        if dtype is None or dtype != failure.actual[failure.position].dtype:
            return False
        self.evidence.append(f"the graph declares {output.name!r} as {dtype}")
        return True

    def _author_of_a_wrong_shape(self) -> Blame | None:
        """A runtime may be right by ignoring what the graph declares, or its opset specifies."""
        check, model = self._check, self.models[-1]
        feeds = check.contract.feeds(model.proto, self._failure.fed or self._sample.inputs)
        shapes = ValueShapes(model, feeds, self._workspace.scratch)
        if finding := shapes.specified_as_on(check.backend):
            self.evidence.append(finding)
            return self._author_of_the_graph()
        if not (check.passes and (finding := shapes.false_declaration())):
            return None
        self.evidence.append(f"after the passes, {finding}")
        bare = StoredModel.of(without_shapes(model.whole_copy()), self._workspace.scratch)
        is_the_cause = self._attempt("without the declared sizes", bare, check.backend) is None
        return Blame.OPTIMIZER if is_the_cause and self._is_by_a_pass() else None

    def _runtime_or_graph(self, opinions: dict[str, Failure | None], plain: Failure) -> Blame:
        right = [name for name, opinion in opinions.items() if opinion is None]
        alike = any(self._are_alike(plain, opinion) for opinion in opinions.values())
        by_specification = self._check.reference.is_specification and not self._check.passes
        if right and (by_specification or not alike):
            self.sound_backend = Backend.resolve(right[0])
            doubtful = right == ["reference"] and not self._evaluator_can_vouch()
            if not doubtful:
                return Blame.RUNTIME
        if right or by_specification:
            return Blame.OPTIMIZER if self._is_by_a_pass() else Blame.UNKNOWN
        if "onnxruntime" in opinions and plain.misses:
            # A young backend may well share a slip with the evaluator, as both lean on NumPy.
            # And where ONNX leaves NaN open, two runtimes may share a habit: then all must agree.
            witnesses = list(opinions) if self._nan_goes_in() else ["onnxruntime"]
            alike = all(self._are_alike(plain, opinions[name]) for name in witnesses)
        author = self._author_of_the_graph()
        return author if alike or author is Blame.OPTIMIZER else Blame.UNKNOWN

    def _evaluator_can_vouch(self) -> bool:
        """It runs graphs that a runtime is right to refuse, and may be right by NumPy's luck."""
        if self._failure.verdict is not Verdict.MISMATCH:
            return False
        expected = (miss.expected for miss in self._failure.misses)
        if self._nan_goes_in() or not all(np.isfinite(x).all() for x in expected if is_inexact(x)):
            self.evidence.append("but ONNX seldom says what becomes of NaN and infinities")
            return False
        # It is too slow for a data set.
        inputs = [
            each.without_streams() if isinstance(each, Given) else each
            for each in self._check.inputs
        ]
        check = self._check.but(backend=Backend.resolve("reference"), inputs=inputs)
        try:
            Verification(check, self.models[-1], self._workspace).of_all_inputs()
        except Failure as other:
            if other.stage is not Stage.DECLARATION:
                self._record("on reference, with the other inputs", other)
                return False
        return True

    def _nan_goes_in(self) -> bool:
        return has_nan(flat_arrays(self._sample.inputs.values()))

    def _is_by_a_pass(self) -> bool:
        check = self._check
        for number, onnx_pass in reversed(list(enumerate(check.passes[: len(self.models)]))):
            before = self.models[number]
            if self._attempt(f"before the pass {onnx_pass.name}", before, check.backend):
                continue
            if not self._has_misled(before, check.passes[number:]):
                self.evidence.append(f"so the pass {onnx_pass.name} makes it wrong")
                self.guilty_pass = onnx_pass.name
                return True
        return False

    def _author_of_the_graph(self) -> Blame:
        """The graph is wrong: find the last step before which it was right."""
        if self._is_by_a_pass():
            return Blame.OPTIMIZER
        check = self._check
        self.is_wrong_before_passes = True
        if (source := check.source.without_optimizer()) is None:
            return Blame.EXPORTER
        label = _WITHOUT_THE_EXPORTERS_OPTIMIZER
        plain = source.produce(self._workspace).outcome
        if isinstance(plain, Failure):
            self._record(label, plain)
            return Blame.EXPORTER
        outcome = self._attempt(label, plain, check.backend)
        # For an exporter that raised, to have returned at all tells where it raised.
        if outcome is not None and self.models:
            return Blame.EXPORTER
        self._find_the_optimizers_step(plain)
        return Blame.OPTIMIZER

    def _find_the_optimizers_step(self, plain: StoredModel) -> None:
        """The first of its rules and passes that the graph is right without."""
        source, scratch = self._check.source, self._workspace.scratch

        def is_right(optimized: Optimized | None) -> bool:
            model = optimized and optimized.outcome
            if not isinstance(model, StoredModel):
                return False
            return self._verified(self._check, model, self._sample)[0] is None

        if (whole := source.optimized(plain, scratch)) is None or is_right(whole):
            return
        for step in whole.steps:
            if is_right(source.optimized(plain, scratch, without=step)):
                self.evidence.append(f"with only {step} left out of it: right")
                self.guilty_step = step
                return

    def _has_misled(self, model: StoredModel, passes: Sequence[Pass]) -> bool:
        """Whether passes go wrong only because they trust a shape that the model declares."""
        verification = Verification(self._check, model, self._workspace)
        scratch = self._workspace.scratch
        try:
            verification.of_sample(self._sample)
            if verification.misdeclared is None:
                return False
            model = StoredModel.of(without_shapes(model.whole_copy()), scratch)
            for onnx_pass in passes:
                model = onnx_pass.apply(model, scratch)
            Verification(self._check, model, self._workspace).of_sample(self._sample)
        except Failure:  # The passes have a fault of their own.
            return False
        self.evidence.append(f"but there, {verification.misdeclared.message}")
        self.evidence.append("with the declared sizes taken out before the passes: right")
        self._counts_declarations = True
        return True

    def _second_opinions(self, model: StoredModel) -> dict[str, Failure | None]:
        own = self._check.backend
        witnesses = [Backend.resolve("onnxruntime")]
        # Its blind spots change values, so it can still speak to a count, a dtype or a shape.
        by_form = self._failure.verdict is Verdict.MISMATCH and self._failure.kind != "values"
        if not by_form and (gap := evaluator.blind_spot(model.proto)):
            self.evidence.append(f"reference is not asked, since {gap}")
        else:
            witnesses.append(Backend.resolve("reference"))
        return {
            witness.name: self._attempt(f"on {witness.name}", model, witness.unoptimized)
            for witness in witnesses
            if (witness.function, witness.providers) != (own.function, own.providers)
        }

    def _attempt(self, label: str, model: StoredModel, backend: Backend) -> Failure | None:
        """How the failing input fares with one thing changed; None if it is right."""
        check = self._check.but(backend=backend)
        outcome, error = self._verified(check, model, self._sample)
        is_as_far_off = 1 / ORDER < error < ORDER
        if is_as_far_off and model is self.models[-1] and self._is_coarse:
            # Runtimes round such a graph differently, and a limit may lie between two of them.
            return self._as_far_off(label, outcome)
        disagree = not math.isnan(error) and (outcome is None) != (error <= 1 / ORDER)
        if disagree and check.comparator != self._usual_comparator:
            # Between the caller's limit and the size of the error, the usual tolerance decides.
            usual = check.but(comparator=self._usual_comparator)
            if self._verified(usual, model, self._sample)[0] is None:
                outcome = None
            elif outcome is None:
                return self._as_far_off(label, outcome)
        self._record(label, outcome)
        return outcome

    def _as_far_off(self, label: str, outcome: Failure | None) -> Failure:
        if self._are_alike(self._failure, outcome):
            self._record(label, outcome)
        else:
            self.evidence.append(f"{label}: about as far off")
        return self._failure

    def _verified(
        self, check: Check, model: StoredModel, sample: Sample
    ) -> tuple[Failure | None, float]:
        """With the size of the error, as a multiple of the failure's."""
        verification, outcome = Verification(check, model, self._workspace), None
        try:
            verification.of_sample(sample)
            outcome = verification.misdeclared if self._counts_declarations else None
        except Failure as failure:
            outcome = failure.with_traceback(None)  # Its frames hold the session.
        except UsageError as error:
            outcome = Failure(Verdict.NO_KERNEL, Stage.LOAD, str(error))
        if self._failure.kind != "values" or (outcome and outcome.kind != "values"):
            return outcome, math.nan
        expected = check.expected_for(sample)
        return outcome, relative_error(self._failure, expected, verification.last_actual)

    @functools.cached_property
    def _is_coarse(self) -> bool:
        return has_reduced_precision(self.models[-1], self._failure)

    def _are_alike(self, own: Failure, other: Failure | None) -> bool:
        return are_alike(own, other, self._check.backend.precision == FLOAT16)

    def _record(self, label: str, outcome: Failure | None) -> None:
        if outcome is None:
            finding = "right"
        elif outcome.verdict is Verdict.MISMATCH and self._are_alike(self._failure, outcome):
            finding = "wrong in the same way"
        elif outcome.error and outcome.error == self._failure.error:
            finding = "the same error"
        else:
            finding = f"{outcome.verdict}: {error_in(outcome.brief)}"
        if len(finding) > _LONGEST_FINDING:
            finding = finding[:_LONGEST_FINDING] + " ..."
        self.evidence.append(f"{label}: {finding}")
