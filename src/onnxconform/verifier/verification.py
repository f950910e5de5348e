"""Holding a model to its case: the passes, the contract, the checker, then each sample."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxconform.backends.interface import Session
from onnxconform.core.compare import in_expected_form
from onnxconform.core.coverage import Coverage
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.metrics import Metrics
from onnxconform.core.naming import ByOutput
from onnxconform.core.result import Result
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.case import Case
from onnxconform.verifier.comparators import Judgement, Run, note_once
from onnxconform.verifier.failures import FailedInputs
from onnxconform.verifier.inputs import Given, Inputs
from onnxconform.verifier.masking import MaskError
from onnxconform.verifier.pooling import Pool
from onnxconform.verifier.source import Product
from onnxconform.verifier.steps import Follower, LaterStep
from onnxconform.verifier.survey import Survey
from onnxconform.verifier.workspace import Advance, Workspace


@dataclass
class Outcome:
    """What the verifier found, before any diagnosis."""

    case: Case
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
    def result(self) -> Result:
        passed = Result(
            Verdict.PASS,
            notes=tuple(dict.fromkeys(self.notes)),
            model=self.model.proto if self.model else None,
            coverage=self.coverage,
            metrics=self.metrics,
            shows_metrics=self.case.comparator.is_by_metrics,
        )
        if (failure := self.failure) is None:
            return replace(passed, outputs=tuple(flat_arrays(self.outputs)))
        blame = failure.blame or Blame.UNKNOWN
        return replace(passed, verdict=failure.verdict, blame=blame, message=failure.message)


def verify_case(
    case: Case,
    product: Product,
    workspace: Workspace,
    is_known: Callable[[Failure], object] = lambda _: False,
) -> Outcome:
    """`product` is what the case's source gave, which several cases may have in common."""
    outcome = Outcome(case, notes=[*case.notes, *product.notes])
    models, verification = outcome.models, None
    try:
        models.append(product.model)
        for onnx_pass in case.passes:
            if workspace.wants_reproducer:
                workspace.report(case.reproducer(models))
            workspace.begin(f"the pass {onnx_pass.name}", Blame.OPTIMIZER)
            models.append(onnx_pass.apply(models[-1], workspace.scratch))
        if case.passes:
            contract = case.contract.after_passes(models[0].proto, models[-1].proto)
            outcome.case = case.but(contract=contract)
        verification = Verification(
            outcome.case, models[-1], workspace, outcome.notes, is_known, models[:-1]
        )
        verification.of_all_inputs()
    except Failure as failure:
        outcome.failure = failure.with_traceback(None)  # Its frames hold the session.
    if verification:
        outcome.outputs = verification.first_outputs
        outcome.coverage = verification.survey.conclude(passed=outcome.failure is None)
        outcome.metrics = verification.pool.metrics([v.name for v in models[-1].proto.graph.output])
    return outcome


@dataclass
class Verification:
    """One model on the case's backend. Its methods raise a `Failure`, and add to `notes`."""

    case: Case
    model: StoredModel
    workspace: Workspace
    notes: list[str] = field(default_factory=list)
    is_known: Callable[[Failure], object] = lambda _: False
    """If the first input to fail does so in a known way, no worse one is looked for."""
    earlier_models: Sequence[StoredModel] = ()
    """Those that the passes were given."""
    on_sample: Callable[[Inputs, Sample], object] = lambda *_: None
    """Is told of each sample before it is run."""
    first_outputs: list[Value] = field(default_factory=list)
    last_actual: Sequence[Array] = ()
    _own_state: Follower = field(default_factory=Follower)

    @functools.cached_property
    def survey(self) -> Survey:
        case, proto, axes = self.case, self.model.proto, self.case.contract.dynamic_axes
        return Survey(case.reference, case.example, proto, axes, self.notes, case.is_straight_line)

    @functools.cached_property
    def pool(self) -> Pool:
        return Pool(self.case.comparator.limits)

    def of_all_inputs(self) -> None:
        with self._under_contract():
            for inputs in self.case.inputs:
                if isinstance(inputs, Given):
                    self._try_all(inputs)
                    continue
                for sample in inputs.samples(self.survey):
                    self._try(inputs, sample)

    def of_sample(self, sample: Sample | None) -> None:
        """By default the example, unless the case is not to be run."""
        with self._under_contract():
            if self.case.inputs:
                self._judged(sample or self.case.example)
                self.pool.require_accuracy(self.notes)

    @contextlib.contextmanager
    def _under_contract(self) -> Iterator[None]:
        self.workspace.begin("onnx.checker", Blame.UNKNOWN)
        with self.case.contract.enforced(self.model, self.notes):
            yield

    @functools.cached_property
    def _session(self) -> Session:
        self._announce(f"the loading of the model by {self.case.backend.name}", self.case.example)
        session = self.case.backend.load(self.model)
        self.notes += session.notes
        return session

    def _try_all(self, given: Given) -> None:
        """A failure ends the steps from its input, but the other inputs are still run."""
        failed, tried = FailedInputs(), 0
        for start in given.samples(self.survey):
            tried += 1
            try:
                for sample in given.steps_from(start, self.notes):
                    self._try(given, sample)
            except Failure as failure:
                if failure.sample is None or (not failed.count and self.is_known(failure)):
                    raise
                self.survey.example_failed |= failure.sample is given.given[0]
                failed.add(failure)
            if given.total != 1:
                self.workspace.report(Advance(tried, given.total, failed.count))
        failed.raise_worst(tried)
        self.pool.require_a_comparison()
        self.pool.require_accuracy(self.notes)

    def _try(self, inputs: Inputs, sample: Sample) -> None:
        survey = self.survey
        self.on_sample(inputs, sample)
        self.case.contract.require_fit(self.model.proto, sample)
        try:
            judgement = self._judged(sample)
        except MaskError as error:
            if not sample.generated:
                raise
            survey.dropped += 1
            note_once(self.notes, "a probe without a mask was dropped", str(error))
        except Failure as failure:
            if failure.sample is not sample:
                raise
            if inputs.disowns(sample, survey):
                survey.dropped += 1
            elif sample.caveat:
                survey.dropped += 1
                self.notes.append(f"{sample.caveat} ({sample.label}: {headline(failure.message)})")
            else:
                survey.record(sample, Judgement())
                failure.message += f"\n{inputs.describe(sample, survey)}".rstrip()
                raise
        else:
            survey.record(sample, judgement)

    def _judged(self, sample: Sample) -> Judgement:
        case, proto, session = self.case, self.model.proto, self._session
        expected, fed, actual = case.expected_for(sample), sample.inputs, None
        try:
            fed = self._own_inputs(sample)
            self._announce(f"the run by {case.backend.name} on {sample.label}", sample, fed)
            outputs = session.outputs(case.contract.feeds(proto, fed))
            if case.reference.is_run:
                self.workspace.report(case.reference.activity)
            self.first_outputs = self.first_outputs or outputs
            self.last_actual = actual = self._received(sample, outputs)
            if isinstance(sample.inputs, LaterStep):
                self._own_state.record(sample.inputs, fed, actual)
            if case.comparator.compares_values and (not sample.generated or sample is case.example):
                self.pool.add(sample, fed, expected, actual)
            run = Run(sample, expected, actual, proto, case.reference, self.pool)
            return case.comparator.judge(run, self.notes)
        except Failure as failure:
            failure.sample, failure.fed, failure.actual = sample, fed, actual
            raise

    def _own_inputs(self, sample: Sample) -> NamedValues:
        """In a later step, the model is fed the state that it has computed itself."""
        if not isinstance(step := sample.inputs, LaterStep):
            return sample.inputs

        def run(inputs: NamedValues, _: int) -> list[Array]:
            feeds = self.case.contract.feeds(self.model.proto, inputs)
            return self._received(sample, self._session.outputs(feeds))

        try:
            carried = self._own_state.carried_to(step, run)
        except (Failure, UsageError):
            raise
        except Exception as error:
            message = f"its outputs cannot be fed back: {describe(error)}"
            raise Failure(Verdict.RUNTIME_ERROR, Stage.RUN, message, "feedback") from error
        if carried.chose_otherwise:
            reference = self.case.reference.name
            gist = (
                f"rounding made the sides choose other tokens, and both went on with {reference}'s"
            )
            note_once(self.notes, gist, f"first for {sample.label}")
        return carried.inputs

    def _received(self, sample: Sample, outputs: Sequence[Value]) -> list[Array]:
        actual = list(flat_arrays(self.case.contract.widened(self.model.proto, outputs)))
        return in_expected_form(sample.expected, actual)

    def _announce(self, activity: str, sample: Sample, fed: NamedValues | None = None) -> None:
        self.workspace.begin(activity, Blame.RUNTIME, optimizes=self.case.backend.obeys_optimize)
        if self.workspace.wants_reproducer:
            models = [*self.earlier_models, self.model]
            self.workspace.report(self.case.reproducer(models, sample, fed))
