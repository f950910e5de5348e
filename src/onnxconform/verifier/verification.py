"""Holding one model to its check: the contract, the checker, then each sample."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxconform.comparison.judgements import (
    Dropped,
    Failed,
    Judgement,
    Reason,
    Showing,
    doubts_in,
    inconclusive,
)
from onnxconform.comparison.masks import MaskError
from onnxconform.comparison.metrics import MetricsAccumulator
from onnxconform.comparison.postprocess import PostprocessError, trace_to_an_output
from onnxconform.comparison.run import Run
from onnxconform.core.accuracy import MetricSums
from onnxconform.core.compare import Output
from onnxconform.core.errors import describe, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.limits import is_out_of_memory
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.target import FLOAT16
from onnxconform.core.tolerance import Array, distance
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.reading import has_16_bit_floats, is_quantized
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value
from onnxconform.verifier.check import Check
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.float16_range import Float16Range, hides_float16_range
from onnxconform.verifier.in_float16 import InFloat16
from onnxconform.verifier.inputs import Given, Inputs
from onnxconform.verifier.loaded_model import LoadedModel
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Advance, Workspace


@dataclass
class Verification:
    """One model on the check's backend. Its methods raise a `Failure`, and add to `notes`."""

    check: Check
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
    has_hidden_range: bool = False
    """Whether float16 may overflow where the backend does not show it."""
    _overflow: Failure | None = None

    def __post_init__(self) -> None:
        self.check = self.check.for_model(self.model)

    @functools.cached_property
    def tracker(self) -> CoverageTracker:
        check, proto, axes = self.check, self.model.proto, self.check.contract.dynamic_axes
        return CoverageTracker(
            check.reference,
            check.example,
            proto,
            axes,
            check.comparator,
            self.notes,
            check.is_straight_line,
        )

    @functools.cached_property
    def pool(self) -> MetricsAccumulator:
        return MetricsAccumulator(self.check.comparator.criteria)

    def of_all_inputs(self) -> None:
        tracker = self.tracker
        with self._under_contract():
            for inputs in self.check.inputs:
                if isinstance(inputs, Given):
                    self._try_all(inputs)
                    tracker.comparator = tracker.comparator.for_probes(
                        self.pool, self._may_be_lossy
                    )
                    continue
                for sample in inputs.samples(tracker):
                    self._try(inputs, sample)
        if self.misdeclared:
            raise self.misdeclared
        if doubts := self._doubts():
            raise inconclusive(doubts, is_in_float16=self.check.backend.precision == FLOAT16)

    def of_sample(self, sample: Sample | None) -> None:
        """By default the example, unless the check has no inputs. It leaves `misdeclared` be."""
        with self._under_contract():
            if self.check.inputs:
                sample = sample or self.check.example
                judgement = self._judged(sample, self.check.compared_in(sample), is_given=True)
                if isinstance(judgement, Failed):
                    raise judgement.failure
                self._require_accuracy()

    @contextlib.contextmanager
    def _under_contract(self) -> Iterator[None]:
        self.workspace.begin("onnx.checker", Blame.UNKNOWN)
        with self.check.contract.enforced(self.model, self.notes):
            yield

    @functools.cached_property
    def _loaded(self) -> LoadedModel:
        models = [*self.earlier_models, self.model]
        return LoadedModel(self.check, models, self.tracker, self.workspace)

    @functools.cached_property
    def _in_float16(self) -> InFloat16:
        return InFloat16(self._loaded)

    @property
    def _may_be_lossy(self) -> bool:
        """Equal labels cannot tell whether a pass, or whoever wrote a file, has lost precision."""
        if not self.check.comparator.criteria:
            return False
        is_converted = bool(self.earlier_models) or isinstance(self.check.source, OnnxFile)
        is_coarse = is_quantized(self.model.proto) or has_16_bit_floats(self.model.proto)
        return is_coarse or not self.pool.is_lossless or (is_converted and not self.pool.has_floats)

    @functools.cached_property
    def _float16_range(self) -> Float16Range | None:
        if not hides_float16_range(self.check, [*self.earlier_models, self.model]):
            return None
        try:
            return Float16Range(
                self._loaded.as_it_is_run, self.check.backend, self.workspace.scratch
            )
        except Exception as error:  # The model itself runs, so this is no verdict on it.
            self.has_hidden_range = True
            self.notes.append(f"float16's range was not checked: {headline(describe(error))}")
            return None

    def _try_all(self, given: Given) -> None:
        """A failure ends the steps from its input, but the other inputs are still run."""
        failed, tried = _FailedInputs(), 0
        for start in given.samples(self.tracker):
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
        self._require_accuracy()
        if self._overflow:  # A limit that is missed says more, since it comes with a ranking.
            self._overflow.blame = Blame.OPTIMIZER if self.earlier_models else Blame.EXPORTER
            raise self._overflow

    def _require_accuracy(self) -> None:
        try:
            self.pool.require_accuracy(self.notes)
        except Failure as failure:
            if self.check.postprocess:
                trace_to_an_output(failure)
            raise

    def _doubts(self) -> dict[str, Showing]:
        tracker, doubts = self.tracker, self.tracker.doubts()
        if not self.check.postprocess:
            return doubts
        # Its lists have items for only some inputs, and no graph tells what it selects by value.
        doubts = {path: doubt for path, doubt in doubts.items() if doubt is not Showing.EMPTY}
        has_probed = any(record.is_generated for record in tracker.records)
        return doubts_in(tracker.records) if has_probed and not tracker.shown else doubts

    def _try(self, inputs: Inputs, sample: Sample) -> None:
        tracker, had_misdeclared = self.tracker, self.misdeclared
        self.on_sample(inputs, sample)
        self.check.contract.require_fit(self.model.proto, sample)
        try:
            expected = self.check.compared_in(sample)
        except (MaskError, PostprocessError) as error:
            if not sample.generated:
                raise
            reason = Reason.NO_MASK if isinstance(error, MaskError) else Reason.NO_RESULT
            tracker.record(sample, Dropped(reason, str(error)))
            return
        judgement = self._judged(sample, expected, is_given=isinstance(inputs, Given))
        failure = judgement.failure if isinstance(judgement, Failed) else None
        if self.misdeclared is not had_misdeclared:
            failure = failure or self.misdeclared
        if failure and (dropped := self._unfair(inputs, sample, failure)):
            judgement, failure, self.misdeclared = dropped, None, had_misdeclared
        tracker.record(sample, judgement, () if isinstance(judgement, Failed) else expected)
        if failure:
            if failure.verdict is Verdict.MISMATCH:
                failure.message += self._loaded.remark_on_draws(sample)
            failure.message += f"\n{inputs.describe(sample, tracker)}".rstrip()
            failure.advice = inputs.advise(sample, tracker)
        if isinstance(judgement, Failed):
            raise judgement.failure

    def _unfair(self, inputs: Inputs, sample: Sample, failure: Failure) -> Dropped | None:
        """Why a sample that has failed is no fair test, if it is not."""
        tracker, has_raised = self.tracker, failure.stage is Stage.RUN
        if sample.is_probe and has_raised and is_out_of_memory(failure.message):
            if tracker.may_outgrow_its_room(sample.inputs):
                return Dropped(Reason.MEMORY, "the backend ran out")
            failure.blame = Blame.UNKNOWN  # A diagnosis would run it again, without the bound.
        if reason := inputs.disowns(sample, tracker, has_raised=has_raised):
            return Dropped(reason)
        if sample.caveat:
            return Dropped(Reason.CAVEAT, headline(failure.message), sample.caveat)
        return None

    def _judged(self, sample: Sample, expected: Sequence[Output], *, is_given: bool) -> Judgement:
        check, proto, tracker = self.check, self.model.proto, self.tracker
        fed, actual, loaded = sample.inputs, None, self._loaded
        try:
            fed = loaded.inputs_for(sample)
            fed, outputs = loaded.run(sample, fed, is_bounded=not is_given)
            feeds = loaded.feeds(fed)
            self.first_outputs = self.first_outputs or outputs
            self.last_actual = actual = loaded.received(sample, outputs)
            check.contract.require_kinds(outputs, sample.expected)
            if is_given and self._float16_range and not self._overflow:
                found = self._float16_range.overflow(
                    sample.label, feeds, check.expected_for(sample), actual
                )
                self._overflow = found and found.on(sample, fed, actual)
            if check.reference.is_run:
                self.workspace.report(check.reference.activity)
            loaded.remember(sample, fed, actual)
            run = tracker.run_of(sample, expected, actual)
            if check.backend.precision == FLOAT16:
                run = replace(run, in_float16=self._in_float16.runs_on(sample, fed, expected))
            judgement = self._compared(run, fed, is_given)
        except Failure as failure:
            judgement = Failed(failure)
        if isinstance(judgement, Failed):
            judgement.failure.on(sample, fed, actual)
            if check.postprocess:
                trace_to_an_output(judgement.failure)
        elif not self.misdeclared and (
            wrong := check.contract.misdeclared(proto, feeds, outputs, sample.expected)
        ):
            self.misdeclared = wrong.on(sample, fed, actual)
        return judgement

    def _compared(self, raw: Run, fed: NamedValues, is_given: bool) -> Judgement:
        postprocess = self.check.postprocess
        run = postprocess.applied_to(raw, fed) if postprocess else raw
        if is_given and self.check.comparator.compares_values:
            self.pool.add(run, raw.sample, fed, raw.actual)
        judgement = self.tracker.comparator.judge(run)
        if postprocess and isinstance(judgement, Failed):
            seen = replace(judgement.failure, sample=run.sample, actual=run.actual)
            judgement.failure.of_the_results = seen
        return judgement


@dataclass
class _FailedInputs:
    """It keeps only the worst failure: the one with the largest error, or else the first."""

    count: int = 0
    _first: str = ""
    _worst: tuple[float, Failure] | None = None

    def add(self, failure: Failure) -> None:
        assert failure.sample is not None
        self.count += 1
        self._first = self._first or failure.sample.label
        error = _largest_error(failure)
        if self._worst is None or error > self._worst[0]:
            self._worst = error, failure

    def raise_worst(self, tried: int) -> None:
        if self._worst is None:
            return
        _, failure = self._worst
        if tried > 1:
            failure.message += f"\n{self.count} of {tried} inputs failed"
        if self.count > 1:
            failure.message += f"; this is the worst, and the first was {self._first}"
        raise failure


def _largest_error(failure: Failure) -> float:
    """Infinite where there is no number to compare."""
    if failure.kind != "values" or failure.sample is None or failure.actual is None:
        return math.inf
    if not failure.misses:
        position = failure.position
        tally = MetricSums.of(failure.sample.expected[position], failure.actual[position])
        return tally.max_abs if tally else math.inf
    errors = (distance(miss.expected, miss.actual) for miss in failure.misses)
    return max(float(np.nan_to_num(each, nan=math.inf, posinf=math.inf).max()) for each in errors)
