"""Holding a model to its case: the passes, the contract, the checker, then each sample."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxconform.backends.interface import Session
from onnxconform.backends.request import Feeds
from onnxconform.comparison.comparators import Allclose
from onnxconform.comparison.doubts import inconclusive
from onnxconform.comparison.judgements import Dropped, Failed, Judgement, Reason
from onnxconform.comparison.masks import MaskError
from onnxconform.comparison.pool import Pool
from onnxconform.comparison.run import Run
from onnxconform.core.compare import Output, in_expected_form
from onnxconform.core.coverage import Coverage
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.memory import growing_at_most, is_out_of_memory
from onnxconform.core.metrics import Metrics
from onnxconform.core.naming import ByOutput
from onnxconform.core.result import Result
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.steps import Follower, LaterStep
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.precision import has_16_bit_floats, has_float16, is_quantized
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.case import Case
from onnxconform.verifier.failures import FailedInputs
from onnxconform.verifier.float16_range import Float16Range
from onnxconform.verifier.inputs import Given, Inputs
from onnxconform.verifier.source import OnnxFile, Product
from onnxconform.verifier.survey import Survey
from onnxconform.verifier.workspace import Advance, Workspace

_BEFORE_THE_PASSES = "this is the model before the passes, which is probed in full"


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
            shows_metrics=bool(self.case.comparator.criteria),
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
    if verification is None:
        return outcome
    survey = verification.survey
    outcome.outputs = verification.first_outputs
    outcome.coverage = survey.conclude(passed=outcome.failure is None)
    outcome.metrics = verification.pool.metrics([v.name for v in models[-1].proto.graph.output])
    if (found := outcome.failure) and found.sample and found.sample.generated:
        outcome.case = outcome.case.but(comparator=survey.comparator.pinned_to(found))
    is_lossy = bool(case.passes and survey.comparator.criteria)
    if is_lossy and not outcome.failure and not all(isinstance(x, Given) for x in case.inputs):
        del verification, survey  # Or two models would be loaded at once.
        return _with_the_model_before_the_passes(outcome, case, product, workspace)
    return outcome


def _with_the_model_before_the_passes(
    outcome: Outcome, case: Case, product: Product, workspace: Workspace
) -> Outcome:
    """A lossy model cannot be held to all probes, but the one that it was made from can."""
    inputs = [Given(x.given[:1]) if isinstance(x, Given) else x for x in case.inputs]
    strict = case.but(passes=(), inputs=inputs, comparator=Allclose(case.comparator.tolerance))
    before = verify_case(strict, product, workspace)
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
    misdeclared: Failure | None = None
    """The first wrong declaration of a shape. A wrong value is worse, and is reported instead."""
    _overflow: Failure | None = None
    _own_state: Follower = field(default_factory=Follower)
    _has_noted_other_tokens: bool = False

    @functools.cached_property
    def survey(self) -> Survey:
        case, proto, axes = self.case, self.model.proto, self.case.contract.dynamic_axes
        return Survey(
            case.reference,
            case.example,
            proto,
            axes,
            case.comparator,
            self.notes,
            case.is_straight_line,
        )

    @functools.cached_property
    def pool(self) -> Pool:
        return Pool(self.case.comparator.criteria)

    def of_all_inputs(self) -> None:
        survey = self.survey
        with self._under_contract():
            for inputs in self.case.inputs:
                if isinstance(inputs, Given):
                    self._try_all(inputs)
                    survey.comparator = survey.comparator.for_probes(self.pool, self._may_be_lossy)
                    continue
                for sample in inputs.samples(survey):
                    self._try(inputs, sample)
        if self.misdeclared:
            raise self.misdeclared
        if doubts := survey.doubts():
            raise inconclusive(doubts)

    def of_sample(self, sample: Sample | None) -> None:
        """By default the example, unless the case is not to be run. It leaves `misdeclared` be."""
        with self._under_contract():
            if self.case.inputs:
                sample = sample or self.case.example
                judgement = self._judged(sample, self.case.expected_for(sample), is_given=True)
                if isinstance(judgement, Failed):
                    raise judgement.failure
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

    @property
    def _may_be_lossy(self) -> bool:
        """Equal labels cannot tell whether a pass, or whoever wrote a file, has lost precision."""
        if not self.case.comparator.criteria:
            return False
        is_converted = bool(self.earlier_models) or isinstance(self.case.source, OnnxFile)
        is_coarse = is_quantized(self.model.proto) or has_16_bit_floats(self.model.proto)
        return is_coarse or not self.pool.is_lossless or (is_converted and not self.pool.has_floats)

    @functools.cached_property
    def _float16_range(self) -> Float16Range | None:
        """For a model that a pass, or whoever wrote the file, has put into float16."""
        case, earlier = self.case, self.earlier_models
        is_converted = (
            not has_float16(earlier[0].proto) if earlier else isinstance(case.source, OnnxFile)
        )
        if (
            not is_converted
            or not case.comparator.compares_values
            or not has_float16(self.model.proto)
        ):
            return None
        own = (x for name, x in case.example.inputs.items() if name not in case.contract.narrowed)
        arrays = [*flat_arrays(own), *(output.value for output in case.example.expected)]
        if any(is_inexact(x) and x.itemsize < 4 for x in arrays):  # So is the reference.
            return None
        try:
            return Float16Range(self.model, case.backend, self.workspace.scratch)
        except Exception as error:  # The model itself runs, so this is no verdict on it.
            self.notes.append(f"float16's range was not checked: {headline(describe(error))}")
            return None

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
                failed.add(failure)
            if given.total != 1:
                self.workspace.report(Advance(tried, given.total, failed.count))
        failed.raise_worst(tried)
        self.pool.require_a_comparison()
        self.pool.require_accuracy(self.notes)
        if self._overflow:
            raise self._overflow

    def _try(self, inputs: Inputs, sample: Sample) -> None:
        survey, had_misdeclared = self.survey, self.misdeclared
        self.on_sample(inputs, sample)
        self.case.contract.require_fit(self.model.proto, sample)
        try:
            expected = self.case.expected_for(sample)
        except MaskError as error:
            if not sample.generated:
                raise
            survey.record(sample, Dropped(Reason.NO_MASK, str(error)))
            return
        judgement = self._judged(sample, expected, is_given=isinstance(inputs, Given))
        failure = judgement.failure if isinstance(judgement, Failed) else None
        if self.misdeclared is not had_misdeclared:
            failure = failure or self.misdeclared
        if failure and (dropped := _unfair(inputs, sample, failure, survey)):
            judgement, failure, self.misdeclared = dropped, None, had_misdeclared
        survey.record(sample, judgement, () if isinstance(judgement, Failed) else expected)
        if failure:
            failure.message += f"\n{inputs.describe(sample, survey)}".rstrip()
        if isinstance(judgement, Failed):
            raise judgement.failure

    def _judged(self, sample: Sample, expected: Sequence[Output], *, is_given: bool) -> Judgement:
        case, proto, session, survey = self.case, self.model.proto, self._session, self.survey
        fed, actual = sample.inputs, None
        try:
            fed = self._own_inputs(sample)
            self._announce(f"the run by {case.backend.name} on {sample.label}", sample, fed)
            feeds = case.contract.feeds(proto, fed)
            with contextlib.nullcontext() if is_given else growing_at_most(survey.room_for(fed)):
                outputs = session.outputs(feeds)
            self.first_outputs = self.first_outputs or outputs
            self.last_actual = actual = self._received(sample, outputs)
            case.contract.require_kinds(outputs, expected)
            if is_given and self._float16_range and not self._overflow:
                self._look_for_overflow(self._float16_range, sample, fed, feeds, expected, actual)
            if case.reference.is_run:
                self.workspace.report(case.reference.activity)
            if isinstance(sample.inputs, LaterStep):
                self._own_state.record(sample.inputs, fed, actual)
            if is_given and case.comparator.compares_values:
                self.pool.add(sample, fed, expected, actual)
            run = Run(sample, expected, actual, proto, case.reference, case.example, survey.shown)
            judgement = survey.comparator.judge(run)
        except Failure as failure:
            judgement = Failed(failure)
        if isinstance(judgement, Failed):
            _attach(judgement.failure, sample, fed, actual)
        elif not self.misdeclared and (
            wrong := case.contract.misdeclared(proto, feeds, outputs, expected)
        ):
            self.misdeclared = _attach(wrong, sample, fed, actual)
        return judgement

    def _look_for_overflow(
        self,
        real: Float16Range,
        sample: Sample,
        fed: NamedValues,
        feeds: Feeds,
        expected: Sequence[Output],
        actual: Sequence[Array],
    ) -> None:
        if found := real.overflow(feeds, expected, actual):
            output, how = found
            blame = Blame.OPTIMIZER if self.earlier_models else Blame.EXPORTER
            message = f"{output.path}: {how}\nthe input was {sample.label}"
            failure = Failure(
                Verdict.MISMATCH, Stage.COMPARE, message, "range", output.path, blame=blame
            )
            self._overflow = _attach(failure, sample, fed, actual)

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
        if carried.chose_otherwise and not self._has_noted_other_tokens:
            self._has_noted_other_tokens = True
            self.notes.append(
                "rounding made the sides choose other tokens, and both went on with "
                f"{self.case.reference.name}'s (first for {sample.label})"
            )
        return carried.inputs

    def _received(self, sample: Sample, outputs: Sequence[Value]) -> list[Array]:
        contract, proto = self.case.contract, self.model.proto
        outputs = contract.completed(proto, contract.widened(proto, outputs), sample.expected)
        return in_expected_form(sample.expected, list(flat_arrays(outputs)))

    def _announce(self, activity: str, sample: Sample, fed: NamedValues | None = None) -> None:
        self.workspace.begin(activity, Blame.RUNTIME, optimizes=self.case.backend.obeys_optimize)
        if self.workspace.wants_reproducer:
            models = [*self.earlier_models, self.model]
            self.workspace.report(self.case.reproducer(models, sample, fed))


def _attach(
    failure: Failure, sample: Sample, fed: NamedValues, actual: Sequence[Array] | None
) -> Failure:
    failure.sample, failure.fed, failure.actual = sample, fed, actual
    return failure


def _unfair(inputs: Inputs, sample: Sample, failure: Failure, survey: Survey) -> Dropped | None:
    """Why a sample that has failed is no fair test, if it is not."""
    if sample.is_probe and failure.stage is Stage.RUN and is_out_of_memory(failure.message):
        return Dropped(Reason.MEMORY, "the backend ran out")
    if reason := inputs.disowns(sample, survey, has_raised=failure.stage is Stage.RUN):
        return Dropped(reason)
    if sample.caveat:
        return Dropped(Reason.CAVEAT, headline(failure.message), sample.caveat)
    return None
