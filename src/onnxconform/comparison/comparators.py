"""What counts as the same outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from onnxconform.comparison.allowances import ALLOWANCES
from onnxconform.comparison.allowances.allowance import Allowance, Claim
from onnxconform.comparison.allowances.undefined import is_all_undefined
from onnxconform.comparison.float16 import Float16Runs
from onnxconform.comparison.judgements import (
    Compared,
    Dropped,
    Excuse,
    Excused,
    Failed,
    Judgement,
    Reason,
)
from onnxconform.comparison.metrics import MetricsAccumulator
from onnxconform.comparison.run import Run
from onnxconform.core.accuracy import Criterion
from onnxconform.core.compare import (
    Difference,
    Miss,
    by_output,
    compare,
    count_of,
    describe_misses,
    misses_of,
    other_form,
)
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Tolerance, distance, largest_error
from onnxconform.core.verdicts import Blame, Verdict

_IN_FLOAT16 = "\n  these are beyond what computing in float16 explains"


@dataclass(frozen=True)
class Comparator(ABC):
    tolerance: Tolerance = field(default_factory=Tolerance)
    criteria: Mapping[int, Criterion] = field(default_factory=dict)
    """By the position of an output, what takes the place of the element-wise test."""
    compares_values = True

    @property
    def terms(self) -> dict[str, Any]:
        """What a bundle records about it, besides the tolerance."""
        return {}

    def for_probes(self, pool: MetricsAccumulator, is_lossy: bool) -> Comparator:
        """How generated inputs are judged, given how the model did on the caller's own."""
        return self

    def judges_new_values(self, example: Sample) -> bool:
        """Whether generated floating-point values can show a fault in some output."""
        return True

    def pinned_to(self, failure: Failure) -> Comparator:
        """One that finds this failure from its sample alone, as a diagnosis or a replay must."""
        return self

    @abstractmethod
    def judge(self, run: Run) -> Judgement: ...


class ShapesOnly(Comparator):
    """The count, dtypes and shapes: for a model whose values are random."""

    compares_values = False

    @property
    def terms(self) -> dict[str, Any]:
        return {"is_random": True}

    def judge(self, run: Run) -> Judgement:
        difference = compare(run.expected, run.actual, self.tolerance)
        return mismatch(difference) if difference and difference.kind != "values" else Compared()


@dataclass(frozen=True)
class Allclose(Comparator):
    """Each element is within the tolerance, or an allowance covers it."""

    given_errors: Mapping[int, float] = field(default_factory=dict, compare=False)
    rounding_shares: dict[int, float] = field(default_factory=dict, compare=False, kw_only=True)
    _measurements: WeakKeyDictionary[Sample, dict[object, Any]] = field(
        default_factory=WeakKeyDictionary, init=False, compare=False
    )

    def for_probes(self, pool: MetricsAccumulator, is_lossy: bool) -> Comparator:
        return replace(self, given_errors=pool.largest_errors)

    def judge(self, run: Run) -> Judgement:
        difference = compare(run.expected, run.actual, self.tolerance)
        if difference is None:
            return Compared(worst_error(run))
        if difference.kind == "count":
            return mismatch(difference)
        claim = self.claim(run)
        judgement = _put_to_the_allowances(claim, difference)
        if isinstance(judgement, Failed) and (runs := self._around_the_graphs_own(run)):
            judgement = _put_to_the_allowances(replace(claim, in_float16=runs), difference)
        if not isinstance(judgement, Excused):
            return judgement
        rules = [excuse.allowance for excuse in judgement.excuses]
        # The caller chose the tolerance for their own inputs, not for ones 8 times as large.
        is_binding = self.tolerance.binding and not run.sample.generated
        if is_binding and any(rule.gives_way for rule in rules):
            # Nobody erred: the caller asked for more.
            return replace(mismatch(difference, Blame.UNKNOWN), excuses=judgement.excuses)
        if any(rule.is_undefined for rule in rules) and is_all_undefined(claim):
            return Dropped(Reason.UNDEFINED)
        is_only_rounded = all(rule.is_rounding for rule in rules)
        return replace(judgement, error=worst_error(run)) if is_only_rounded else judgement

    def _around_the_graphs_own(self, run: Run) -> Float16Runs | None:
        """Float16's rounding comes on top of what the graph is allowed in float32, as for ties."""
        runs = run.in_float16
        if not (runs and runs.plain and compare(run.expected, runs.plain, self.tolerance)):
            return None
        in_float32 = Allclose.judge(self, replace(run, actual=runs.plain, in_float16=None))
        is_right = not isinstance(in_float32, Failed)
        return Float16Runs(run.expected, runs.observe, is_trusted=True) if is_right else None

    def claim(self, run: Run) -> Claim:
        return Claim(
            **vars(run),
            tolerance=self.tolerance,
            given_errors=self.given_errors,
            rounding_shares=self.rounding_shares,
            measurements=self._measurements.setdefault(run.sample, {}),
        )


def _put_to_the_allowances(claim: Claim, found: Difference) -> Excused | Failed:
    excuses = []
    for position, form in enumerate(map(other_form, claim.expected, claim.actual)):
        if form is not None:
            if (excuse := _excuse_for_form(claim, position, form)) is None:
                return mismatch(form)
            excuses.append(excuse)
    misses: Sequence[Miss] = found.misses or misses_of(
        claim.expected, claim.actual, claim.tolerance
    )
    with_rounding = misses
    for allowance in ALLOWANCES:
        left = allowance.unexplained(claim, misses) if misses else ()
        excuses += _excuses(allowance, claim, misses, left)
        misses, with_rounding = left, with_rounding if allowance.gives_way else left
    if not misses:
        return Excused(excuses)
    # The message suggests a tolerance that would do, and one of the caller's must cover rounding.
    shown = with_rounding if claim.tolerance.binding else misses
    difference = describe_misses(claim.expected, shown, claim.tolerance)
    message = difference.message + (_IN_FLOAT16 if claim.in_float16 else "")
    return mismatch(replace(difference, message=message, misses=tuple(misses)))


def _excuse_for_form(claim: Claim, position: int, form: Difference) -> Excuse | None:
    allowances = ALLOWANCES if form.kind == "shape" else ()
    covering = (each for each in allowances if each.explains_shape(claim, position))
    if (allowance := next(covering, None)) is None:
        return None
    return Excuse(allowance, form.output, 0, 0.0, "", _shows_nothing(allowance, claim, position, 0))


def _excuses(
    allowance: Allowance, claim: Claim, misses: Sequence[Miss], left: Sequence[Miss]
) -> list[Excuse]:
    found, still = [], {(miss.output_index, miss.start): miss.is_missed for miss in left}
    for position, own in by_output(misses).items() if left is not misses else ():
        covered = [
            replace(miss, is_missed=miss.is_missed & ~still.get((position, miss.start), np.False_))
            for miss in own
        ]
        if count := count_of(covered):
            size = max(np.fmax.reduce(distance(m.actual, m.expected), initial=0) for m in covered)
            zeros = _shows_nothing(allowance, claim, position, count)
            path = claim.expected[position].path
            found.append(Excuse(allowance, path, count, size, allowance.cause(claim), zeros))
    return found


def _shows_nothing(allowance: Allowance, claim: Claim, position: int, excused: int) -> bool:
    is_shown = claim.expected[position].path in claim.shown
    return not is_shown and allowance.shows_nothing(claim, position, excused)


def worst_error(run: Run) -> float:
    pairs = ((o, x) for o, x in zip(run.expected, run.actual, strict=False) if o.is_compared)
    return max((largest_error(o.counted(o.value), o.counted(x)) for o, x in pairs), default=0.0)


def mismatch(difference: Difference, blame: Blame | None = None) -> Failed:
    return Failed(
        Failure(
            Verdict.MISMATCH,
            Stage.COMPARE,
            difference.message,
            difference.kind,
            difference.output,
            misses=difference.misses,
            blame=blame,
        )
    )
