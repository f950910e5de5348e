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
from onnxconform.comparison.judgements import Compared, Excuse, Excused, Failed, Judgement
from onnxconform.comparison.pool import Pool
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

    def for_probes(self, pool: Pool, is_lossy: bool) -> Comparator:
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
    _measurements: WeakKeyDictionary[Sample, dict[object, Any]] = field(
        default_factory=WeakKeyDictionary, init=False, compare=False
    )

    def for_probes(self, pool: Pool, is_lossy: bool) -> Comparator:
        return replace(self, given_errors=pool.largest_errors)

    def judge(self, run: Run) -> Judgement:
        difference = compare(run.expected, run.actual, self.tolerance)
        if difference is None:
            return Compared(worst_error(run))
        if difference.kind == "count":
            return mismatch(difference)
        claim, excuses = self.claim(run), []
        for position, form in enumerate(map(other_form, run.expected, run.actual)):
            if form and not (excuse := _excuse_for_form(claim, position, form)):
                return mismatch(form)
            excuses += [excuse] if form and excuse else []
        misses: Sequence[Miss] = difference.misses or misses_of(
            run.expected, run.actual, self.tolerance
        )
        definite = misses  # Those that only rounding could explain.
        for allowance in ALLOWANCES:
            left = allowance.unexplained(claim, misses) if misses else ()
            excuses += _excuses(allowance, claim, misses, left)
            misses, definite = left, definite if allowance.is_rounding else left
        is_binding = self.tolerance.binding
        if misses:
            shown = describe_misses(
                run.expected, definite if is_binding else misses, self.tolerance
            )
            return mismatch(replace(shown, misses=tuple(misses)))
        # The caller chose the tolerance for their own inputs, not for ones 8 times as large.
        if (
            is_binding
            and not run.sample.generated
            and any(e.allowance.is_rounding for e in excuses)
        ):
            # Nobody erred: the caller asked for more.
            return replace(mismatch(difference, Blame.UNKNOWN), excuses=excuses)
        are_numbers_apart = all(excuse.allowance.is_rounding for excuse in excuses)
        return Excused(excuses, worst_error(run) if are_numbers_apart else 0.0)

    def claim(self, run: Run) -> Claim:
        return Claim(
            **vars(run),
            tolerance=self.tolerance,
            given_errors=self.given_errors,
            measurements=self._measurements.setdefault(run.sample, {}),
        )


def _excuse_for_form(claim: Claim, position: int, form: Difference) -> Excuse | None:
    allowances = ALLOWANCES if form.kind == "shape" else ()
    covering = (each for each in allowances if each.explains_shape(claim, position))
    return next((Excuse(each, form.output, 0, 0.0) for each in covering), None)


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
            zeros = allowance.is_rounding and _covers_zeros(allowance, claim, position, count)
            path = claim.expected[position].path
            found.append(Excuse(allowance, path, count, size, allowance.cause(claim), zeros))
    return found


def _covers_zeros(allowance: Allowance, claim: Claim, position: int, excused: int) -> bool:
    output = claim.expected[position]
    if output.path in claim.shown:
        return False
    actual = [each.value for each in claim.expected]
    actual[position] = np.zeros_like(output.value)
    misses = misses_of(claim.expected, actual, claim.tolerance)
    # Where most values agree without an excuse, that shows enough, and spares the runs.
    is_mostly_excused = 0 < count_of(misses) < 2 * excused
    return is_mostly_excused and not allowance.unexplained(replace(claim, actual=actual), misses)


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
