"""The `accept` option, as a comparator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxconform.core.accuracy import Accuracy, Criterion
from onnxconform.core.compare import Difference, Output, other_form
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.metrics import Tally
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array
from onnxconform.verifier.comparators import (
    Allclose,
    Judgement,
    Run,
    mismatch,
    note_once,
    worst_error,
)

# A probe at another size may have this many times the error of the caller's own inputs, and a
# size that depends on the data may be off by about this factor.
_MARGIN = 10
_MOVED = "a probe was dropped, as an error that accept allows may change a data-dependent shape"


@dataclass(frozen=True)
class Accepting(Allclose):
    """Some outputs are held to a criterion, and the rest to the element-wise test.

    An `Accuracy` is not judged here, but once all the caller's inputs are in the `Pool`.
    """

    criteria: Mapping[int, Criterion] = field(default_factory=dict)
    """By the position of the output."""
    is_by_metrics = True

    @property
    def limits(self) -> Mapping[int, Accuracy]:
        return {n: each for n, each in self.criteria.items() if isinstance(each, Accuracy)}

    @property
    def terms(self) -> dict[str, Any]:
        stated = {n: accuracy.limits for n, accuracy in self.limits.items()}
        return {"accept": {str(n): stated.get(n, "function") for n in self.criteria}}

    def judges_new_values(self, outputs: int) -> bool:
        return len(self.criteria) < outputs

    def judge(self, run: Run, notes: list[str]) -> Judgement:
        sample, actual = run.sample, list(run.actual)
        if len(actual) != len(run.expected):
            return super().judge(run, notes)
        has_new_values = sample.generated and not sample.keeps_values
        is_open = False
        for position, criterion in self.criteria.items():
            if position >= len(actual):
                continue
            output, got = run.expected[position], actual[position]
            actual[position] = output.value  # So that the element-wise test passes it over.
            if difference := other_form(output, got):
                if difference.kind != "shape" or not _may_have_moved(sample, output, got):
                    raise mismatch(difference)
                note_once(notes, _MOVED, f"{sample.label}: {headline(difference.message)}")
                is_open = True
            elif not isinstance(criterion, Accuracy):
                if not sample.generated:
                    _ask(criterion, output, got, sample.label)
            elif sample.generated and not has_new_values:
                _require_no_collapse(criterion, output, got, run.pool.tallies.get(position))
        judgement = super().judge(dataclasses.replace(run, actual=actual), notes)
        if has_new_values or is_open:
            return dataclasses.replace(judgement, is_open=is_open)
        return dataclasses.replace(judgement, worst_error=worst_error(run))


def _may_have_moved(sample: Sample, output: Output, got: Array) -> bool:
    """An error that `accept` allows can take a value across a threshold, and so add a row."""
    seen = sample.observation
    if seen is None or not seen.has_data_dependent_shapes or got.ndim != output.value.ndim:
        return False
    sizes = zip(got.shape, output.value.shape, strict=True)
    return not sample.keeps_values or all(max(two) <= _MARGIN * (min(two) + 1) for two in sizes)


def _ask(accept: Callable[[Any, Any], object], output: Output, got: Array, label: str) -> None:
    about = f"{output.path} of {label}"
    try:
        answer = accept(np.copy(output.counted(output.value)), np.copy(output.counted(got)))
    except Exception as error:
        raise UsageError(f"accept raises on {about}: {describe(error)}") from error
    if (as_array := np.asarray(answer)).ndim or as_array.dtype != bool:
        raise UsageError(f"accept must return True or False, but gave {answer!r:.60} for {about}")
    if not answer:
        tally = Tally.of(output, got)
        message = f"{output.path}: values differ too much: accept returned False"
        raise mismatch(
            Difference("values", output.path, message + (f"\n  {tally.metrics}" if tally else ""))
        )


def _require_no_collapse(
    accuracy: Accuracy, output: Output, got: Array, given: Tally | None
) -> None:
    """A few values of the example may miss the limits by chance, but not by far."""
    tally = Tally.of(output, got)
    if tally is None or (given and tally.rms_error <= _MARGIN * given.rms_error):
        return
    if shortfalls := accuracy.shortfalls(tally.metrics):
        message = f"{output.path}: values differ too much: {'; '.join(shortfalls)}"
        raise mismatch(Difference("values", output.path, f"{message}\n  {tally.metrics}"))
