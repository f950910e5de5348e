"""The `accept` option, as comparators: one for the caller's inputs, and one for probes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxconform.comparison.allowances.undefined import Padding, Undefined
from onnxconform.comparison.comparators import Allclose, Comparator, mismatch, worst_error
from onnxconform.comparison.judgements import (
    Compared,
    Dropped,
    Excuse,
    Excused,
    Failed,
    Judgement,
    Reason,
)
from onnxconform.comparison.metrics import RUINED, MetricsAccumulator, is_ruined
from onnxconform.comparison.run import Run
from onnxconform.core.accuracy import ANY_NUMBERS, Accuracy, MetricSums
from onnxconform.core.compare import Difference, Output, other_form
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.failure import Failure
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array, is_inexact

# A probe that misses a limit may have this many times the error of the caller's own inputs.
_MARGIN = 10
# A size that depends on the data may be off by about this factor.
_SIZE_MARGIN = 10
# An error is more than noise at this many times that of the caller's inputs.
_ABOVE_NOISE = 2
# A graph ignores a change if the reference moves this many times as far.
_IGNORED = 10
# Of fewer values than this, the caller's may be more exact by luck than this share of their size.
_FEW_VALUES, _LUCK = 32, 0.05
# Fewer wrong labels than this may be chance, even if they are most of a probe's.
_FEW_LABELS = 8
_PINNED_DB = 3


@dataclass(frozen=True)
class AccuracyGate(Allclose):
    """Some outputs are held to a criterion, and the rest to the element-wise test.

    An `Accuracy` is not judged here, but once the metrics of all the caller's inputs are pooled.
    """

    @property
    def terms(self) -> dict[str, Any]:
        stated = {
            str(position): each.limits if isinstance(each, Accuracy) else "function"
            for position, each in self.criteria.items()
        }
        return {"accept": stated}

    def for_probes(self, pool: MetricsAccumulator, is_lossy: bool) -> Comparator:
        """A model that has needed no leniency gets none."""
        if not is_lossy:
            return Allclose(self.tolerance, given_errors=pool.largest_errors)
        return _LossyProbes(
            self.tolerance,
            self.criteria,
            pool.largest_errors,
            dict(pool.tallies),
            pool.first_actual,
        )

    def judge(self, run: Run) -> Judgement:
        if len(run.actual) != len(run.expected):
            return super().judge(run)
        positions = [position for position in self.criteria if position < len(run.actual)]
        own = [self._judge_output(run, position) for position in positions]
        if failed := next((each for each in own if isinstance(each, Failed)), None):
            return failed
        others = [
            replace(o, is_compared=False) if n in positions else o
            for n, o in enumerate(run.expected)
        ]
        judgements = [super().judge(replace(run, expected=others)), *own]
        for kind in (Failed, Dropped):
            if first := next((each for each in judgements if isinstance(each, kind)), None):
                return first
        excuses = [x for each in judgements if isinstance(each, Excused) for x in each.excuses]
        error = worst_error(run if run.sample.is_typical else replace(run, expected=others))
        return Excused(excuses, error) if excuses else Compared(error)

    def _judge_output(self, run: Run, position: int) -> Judgement:
        output, got, criterion = (
            run.expected[position],
            run.actual[position],
            self.criteria[position],
        )
        if difference := other_form(output, got):
            return mismatch(difference)
        if isinstance(criterion, Accuracy) or _is_accepted(
            criterion, output, got, run.sample.label
        ):
            return Compared()
        return _too_far_off(output, "accept returned False", MetricSums.of(output, got))


@dataclass(frozen=True)
class _LossyProbes(AccuracyGate):
    """Probes of a graph that has lost precision, judged against its error on the caller's inputs.

    A few values may miss a limit by chance, and values that the caller never gave may leave a
    calibrated range. So a probe fails in two ways only: by a far larger error on the caller's own
    floating-point values, or by being what a graph that ignores its change would give.
    """

    given: Mapping[int, MetricSums] = field(default_factory=dict, compare=False)
    on_the_example: Sequence[Array] = field(default=(), compare=False)
    """What the graph gave."""

    def for_probes(self, pool: MetricsAccumulator, is_lossy: bool) -> Comparator:
        return self

    def judges_new_values(self, example: Sample) -> bool:
        outputs = enumerate(example.expected)
        return any(output.is_compared and n not in self.criteria for n, output in outputs)

    def pinned_to(self, failure: Failure) -> Comparator:
        criteria = dict.fromkeys(self.criteria, ANY_NUMBERS)
        if failure.kind == "values" and failure.position in criteria:
            assert failure.sample is not None
            assert failure.actual is not None
            position = failure.position
            tally = MetricSums.of(failure.sample.expected[position], failure.actual[position])
            if tally and math.isfinite(sqnr_db := tally.metrics.sqnr_db):
                criteria[position] = Accuracy(sqnr_db=round(sqnr_db + _PINNED_DB, 1))
        return AccuracyGate(self.tolerance, criteria, self.given_errors)

    def _judge_output(self, run: Run, position: int) -> Judgement:
        output, got = run.expected[position], run.actual[position]
        if difference := other_form(output, got):
            if difference.kind == "shape" and _may_have_moved(run.sample, output, got):
                return Dropped(Reason.MOVED_SHAPE, headline(difference.message))
            return mismatch(difference)
        judgement = self._judge_values(run, position, output)
        if not isinstance(judgement, Failed):
            return judgement
        claim, excuses = self.claim(run), []
        for allowance in (Undefined(), Padding()):
            if (covered := allowance.covered(claim, position)) is not None:
                counts = ~covered if output.counts is None else ~covered & output.counts
                output = replace(output, mask=counts)
                excuses.append(Excuse(allowance, output.path, int(covered.sum()), math.nan))
        judgement = self._judge_values(run, position, output) if excuses else judgement
        return Excused(excuses) if isinstance(judgement, Compared) else judgement

    def _judge_values(self, run: Run, position: int, output: Output) -> Judgement:
        got, given = run.actual[position], self.given.get(position, MetricSums())
        tally, criterion = MetricSums.of(output, got), self.criteria[position]
        if tally is None:
            return Compared()
        is_above_noise = _is_above_noise(output, tally, given, _ABOVE_NOISE)
        if criterion != ANY_NUMBERS:
            if run.sample.is_typical and self._ignores_the_change(run, position, output):
                return _too_far_off(output, "they have not followed the changed input", tally)
            if is_above_noise and _decides_as_on_the_example(run, position, output, tally):
                return _too_far_off(output, "the graph decides as on the example", tally)
        if not run.sample.is_typical:
            shows_nothing = is_above_noise and not self.judges_new_values(run.example)
            return Dropped(Reason.UNCALIBRATED) if shows_nothing else Compared()
        growth = max(tally.rms / given.rms, 1) if given.rms else 1
        is_far_off = tally.rms_error > _MARGIN * growth * given.rms_error
        if not (is_far_off if is_inexact(output.value) else is_above_noise):
            return Compared()
        shortfalls = criterion.shortfalls(tally.metrics) if isinstance(criterion, Accuracy) else []
        if not shortfalls and criterion != ANY_NUMBERS and is_ruined(output, tally):
            shortfalls = [RUINED]
        return _too_far_off(output, "; ".join(shortfalls), tally) if shortfalls else Compared()

    def _ignores_the_change(self, run: Run, position: int, output: Output) -> bool:
        """Whether the reference has left its values for the example, and the graph has not."""
        if position >= len(self.on_the_example) or position not in self.given:
            return False
        wanted = MetricSums.of(output, run.example.expected[position].value)
        own = MetricSums.of(
            replace(output, value=run.actual[position]), self.on_the_example[position]
        )
        if not wanted or not own or not _is_above_noise(output, wanted, self.given[position], 1):
            return False
        return _IGNORED * own.rms_error < wanted.rms_error


def _is_above_noise(output: Output, tally: MetricSums, given: MetricSums, factor: float) -> bool:
    if not is_inexact(output.value):
        return tally.rows - tally.agreeing_rows >= max(_FEW_LABELS, tally.rows / 2)
    share = given.rms_error / given.rms if given.rms else 0.0
    if min(tally.count, given.count) < _FEW_VALUES:
        share = max(share, _LUCK)
    return tally.rms_error > factor * max(share * tally.rms, given.rms_error)


def _decides_as_on_the_example(run: Run, position: int, output: Output, tally: MetricSums) -> bool:
    """Whether its values are far nearer to those of the reference with its decisions frozen."""
    seen, got = run.sample.observation, run.actual[position]
    frozen = seen and seen.decisions and run.paths.frozen(run.sample.inputs).outputs
    if not frozen or len(frozen) != len(run.expected) or frozen[position].value.shape != got.shape:
        return False
    near = MetricSums.of(replace(output, value=frozen[position].value), got)
    return near is not None and _ABOVE_NOISE * near.rms_error < tally.rms_error


def _may_have_moved(sample: Sample, output: Output, got: Array) -> bool:
    """An error that `accept` allows can take a value across a threshold, and so add a row."""
    seen = sample.observation
    if seen is None or not seen.has_data_dependent_shapes or got.ndim != output.value.ndim:
        return False
    sizes = zip(got.shape, output.value.shape, strict=True)
    return not sample.is_typical or all(max(two) <= _SIZE_MARGIN * (min(two) + 1) for two in sizes)


def _is_accepted(
    accept: Callable[[Any, Any], object], output: Output, got: Array, label: str
) -> bool:
    about = f"{output.path} of {label}"
    try:
        answer = accept(np.copy(output.counted(output.value)), np.copy(output.counted(got)))
    except Exception as error:
        raise UsageError(f"accept raises on {about}: {describe(error)}") from error
    if (as_array := np.asarray(answer)).ndim or as_array.dtype != bool:
        raise UsageError(f"accept must return True or False, but gave {answer!r:.60} for {about}")
    return bool(answer)


def _too_far_off(output: Output, why: str, tally: MetricSums | None) -> Failed:
    message = f"{output.path}: values differ too much: {why}"
    return mismatch(
        Difference("values", output.path, message + (f"\n  {tally.metrics}" if tally else ""))
    )
