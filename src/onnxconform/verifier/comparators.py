"""What counts as the same outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import onnx

from onnxconform.core.compare import Difference, compare, describe_misses
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array, Tolerance
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.verifier.references import Reference
from onnxconform.verifier.rounding import Rounding

_BY_ROUNDING = "values miss the tolerance by rounding alone"


@dataclass(frozen=True)
class Run:
    """What a model gave for a sample, with all that a comparator may want to ask."""

    sample: Sample
    actual: Sequence[Array]
    model: onnx.ModelProto
    reference: Reference


@dataclass(frozen=True)
class Comparator(ABC):
    tolerance: Tolerance = field(default_factory=Tolerance)
    compares_values = True

    @abstractmethod
    def judge(self, run: Run, notes: list[str]) -> None:
        """Raise a `Failure` unless the outputs will do."""


class ShapesOnly(Comparator):
    """The count, dtypes and shapes: for a model whose values are random."""

    compares_values = False

    def judge(self, run: Run, notes: list[str]) -> None:
        difference = compare(run.sample.expected, run.actual, self.tolerance)
        if difference and difference.kind != "values":
            raise mismatch(difference)


@dataclass(frozen=True)
class Allclose(Comparator):
    """Each element within the tolerance, or within what rounding and the order of ties explain."""

    # Measuring takes many runs of the reference, and a diagnosis judges one sample many times.
    _rounding: WeakKeyDictionary[Sample, Rounding] = field(
        default_factory=WeakKeyDictionary, init=False, compare=False
    )

    def judge(self, run: Run, notes: list[str]) -> None:
        sample, tolerance = run.sample, self.tolerance
        difference = compare(sample.expected, run.actual, tolerance)
        if difference is None:
            return
        if difference.kind != "values":
            raise mismatch(difference)
        in_onnxs_order = run.reference.run_with_ties_by_index(sample.inputs)
        if in_onnxs_order and compare(in_onnxs_order, run.actual, tolerance) is None:
            notes.append("topk orders equal values differently, which PyTorch leaves open")
            return
        rounding = self._rounding.setdefault(sample, Rounding(run.reference))
        if errors := rounding.unexplained(sample, run.model, difference.misses):
            if not tolerance.binding:
                difference = describe_misses(sample.expected, errors, tolerance)
            failure = mismatch(difference)
            failure.misses = errors
            raise failure
        if not any(_BY_ROUNDING in note for note in notes):  # The probes would only repeat it.
            count = sum(miss.where.size for miss in difference.misses)
            notes.append(f"{count} {_BY_ROUNDING} ({sample.label})")
        # The caller chose the tolerance for their own inputs, not for ones 8 times as large.
        if tolerance.binding and not sample.generated:
            raise mismatch(difference, Blame.UNKNOWN)  # Nobody erred: the caller asked for more.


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
