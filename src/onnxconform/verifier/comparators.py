"""What counts as the same outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import onnx

from onnxconform.core.accuracy import Accuracy
from onnxconform.core.compare import Difference, Output, compare, count_of, describe_misses
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array, Tolerance, largest_error
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.verifier.padding import differs_in_padding, outside_padding
from onnxconform.verifier.pooling import Pool
from onnxconform.verifier.references import Reference
from onnxconform.verifier.rounding import Rounding

_BY_ROUNDING = "miss the tolerance by rounding alone"
_OPEN_ORDER = "orders equal values differently, which PyTorch leaves open"
_IN_PADDING = "outputs differ at positions that a generated mask hides, which do not count"


@dataclass(frozen=True)
class Judgement:
    """About outputs that will do."""

    worst_error: float = 0.0
    by_rounding: bool = False
    is_open: bool = False
    """Whether an output could not be compared, so that the sample shows nothing."""


@dataclass(frozen=True)
class Run:
    """What a model gave for a sample, with all that a comparator may want to ask."""

    sample: Sample
    expected: Sequence[Output]
    """The sample's, with their masks."""
    actual: Sequence[Array]
    model: onnx.ModelProto
    reference: Reference
    pool: Pool


@dataclass(frozen=True)
class Comparator(ABC):
    tolerance: Tolerance = field(default_factory=Tolerance)
    compares_values = True
    is_by_metrics = False

    @property
    def limits(self) -> Mapping[int, Accuracy]:
        """By the position of an output, what it must reach over all the caller's inputs."""
        return {}

    @property
    def terms(self) -> dict[str, Any]:
        """What a bundle records about it, besides the tolerance."""
        return {}

    def judges_new_values(self, outputs: int) -> bool:
        """Whether generated values can show a fault in one of that many outputs."""
        return True

    @abstractmethod
    def judge(self, run: Run, notes: list[str]) -> Judgement:
        """Raise a `Failure` unless the outputs will do."""


class ShapesOnly(Comparator):
    """The count, dtypes and shapes: for a model whose values are random."""

    compares_values = False

    @property
    def terms(self) -> dict[str, Any]:
        return {"is_random": True}

    def judge(self, run: Run, notes: list[str]) -> Judgement:
        difference = compare(run.expected, run.actual, self.tolerance)
        if difference and difference.kind != "values":
            raise mismatch(difference)
        return Judgement()


@dataclass(frozen=True)
class Allclose(Comparator):
    """Each element within the tolerance, or within what rounding and the order of ties explain."""

    # Measuring takes many runs of the reference, and a diagnosis judges one sample many times.
    _rounding: WeakKeyDictionary[Sample, Rounding] = field(
        default_factory=WeakKeyDictionary, init=False, compare=False
    )

    def judge(self, run: Run, notes: list[str]) -> Judgement:
        sample = run.sample
        tolerance = self.tolerance.magnified(sample.magnification)
        difference = compare(run.expected, run.actual, tolerance)
        if difference is None:
            return Judgement(worst_error(run))
        if difference.kind in ("count", "dtype"):
            raise mismatch(difference)
        if sample.also_right and _matches_what_was_excused(run, tolerance):
            return Judgement(worst_error(run), by_rounding=True)
        if sample not in self._rounding:
            self._rounding[sample] = Rounding(run.reference, run.model, tolerance)
        rounding = self._rounding[sample]
        if difference.kind == "shape":
            if not rounding.explains_shapes(sample, run.actual):
                raise mismatch(difference)
            return self._by_rounding(run, difference, "shapes", notes)
        misses = outside_padding(sample, difference.misses)
        if not _has(notes, _IN_PADDING) and differs_in_padding(sample, difference.misses):
            notes.append(f"{_IN_PADDING} ({sample.label})")
        if not misses:
            return Judgement()
        if operator := rounding.explains_by_order(sample, run.actual, misses):
            if not sample.is_probe and not _has(notes, note := f"{operator} {_OPEN_ORDER}"):
                notes.append(note)
            return Judgement()
        if errors := rounding.unexplained(sample, run.actual, misses):
            failure = mismatch(
                describe_misses(run.expected, misses if tolerance.binding else errors, tolerance)
            )
            failure.misses = errors
            raise failure
        return self._by_rounding(run, difference, f"{count_of(misses)} values", notes)

    def _by_rounding(
        self, run: Run, difference: Difference, what: str, notes: list[str]
    ) -> Judgement:
        sample = run.sample
        is_worth_a_note = self.tolerance.binding or not sample.is_probe  # Coverage counts all.
        if is_worth_a_note and not _has(notes, _BY_ROUNDING):
            notes.append(f"{what} {_BY_ROUNDING} ({sample.label})")
        # The caller chose the tolerance for their own inputs, not for ones 8 times as large.
        if self.tolerance.binding and not sample.generated:
            raise mismatch(difference, Blame.UNKNOWN)  # Nobody erred: the caller asked for more.
        return Judgement(worst_error(run), by_rounding=True)


def _matches_what_was_excused(run: Run, tolerance: Tolerance) -> bool:
    pairs = zip(run.expected, run.sample.also_right, strict=True)
    return compare([replace(out, value=x) for out, x in pairs], run.actual, tolerance) is None


def worst_error(run: Run) -> float:
    pairs = zip(run.expected, run.actual, strict=False)
    return max((largest_error(o.counted(o.value), o.counted(x)) for o, x in pairs), default=0.0)


def note_once(notes: list[str], gist: str, first_case: str) -> None:
    if not _has(notes, gist):
        notes.append(f"{gist} ({first_case})")


def _has(notes: Sequence[str], gist: str) -> bool:
    """Later probes would only repeat such a note."""
    return any(gist in note for note in notes)


def mismatch(difference: Difference, blame: Blame | None = None) -> Failure:
    return Failure(
        Verdict.MISMATCH,
        Stage.COMPARE,
        difference.message,
        difference.kind,
        difference.output,
        misses=difference.misses,
        blame=blame,
    )
