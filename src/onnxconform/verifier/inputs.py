"""Where samples come from."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.comparison.judgements import Reason
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.steps import LaterStep, step_label
from onnxconform.core.tolerance import Array, has_nan
from onnxconform.verifier.coverage import CoverageTracker

_INPUTS_SHOWN = 4
_TINY = 6
LaterSteps = Callable[[Sample, list[str]], Iterator[Sample]]
"""The steps that follow a sample. It may add to the notes."""


class Inputs(ABC):
    @abstractmethod
    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        """Each is run and recorded before the next is drawn. What was not tried gets a note."""

    @abstractmethod
    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        """What a failure's message should say about the input."""

    def advise(self, sample: Sample, tracker: CoverageTracker) -> str:
        """What to do if the model is not meant for it."""
        return ""

    def disowns(
        self, sample: Sample, tracker: CoverageTracker, *, has_raised: bool
    ) -> Reason | None:
        """Why a sample on which the model is wrong, or has raised, turns out to be no fair test."""
        return None


@dataclass(frozen=True)
class Given(Inputs):
    """The caller's own samples, of which the first is the example. All of them are run."""

    given: Sequence[Sample]
    further: Callable[[], Iterable[Sample]] = tuple
    """Samples that are made one at a time, so that they need not fit in memory together."""
    further_count: int | None = 0
    """None if it is not known."""
    is_streamed: bool = False
    later_steps: LaterSteps | None = None

    @property
    def total(self) -> int | None:
        return None if self.further_count is None else len(self.given) + self.further_count

    def without_streams(self) -> Given:
        return Given(self.given, later_steps=self.later_steps) if self.is_streamed else self

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        return itertools.chain(self.given, self.further())

    def steps_from(self, sample: Sample, notes: list[str]) -> Iterator[Sample]:
        yield sample
        yield from self.later_steps(sample, notes) if self.later_steps else ()

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        is_example = sample is self.given[0]
        if isinstance(sample.inputs, LaterStep):
            which = f"this was {sample.label}"
        elif self.later_steps:
            which = f"this was {step_label(1, sample)}"
        else:
            which = "" if is_example else f"the input was {sample.label}"
        return which if is_example or tracker.example_failed else f"{which}; {EXAMPLE_PASSED}"


@dataclass(frozen=True)
class StoredProbes(Inputs):
    """Samples that were generated when their case was written down."""

    probes: Sequence[Sample]

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        return iter(self.probes)

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        return "\n".join([generated_heading(sample), *listed(sample.inputs)])


def generated_heading(sample: Sample) -> str:
    return f"the input was generated ({sample.label}); {EXAMPLE_PASSED}"


def listed(inputs: NamedValues) -> list[str]:
    """A line for each input. Its values are in the bundle."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    lines = [f"  {name}: {_outline(x)}" for name, x in list(arrays.items())[:_INPUTS_SHOWN]]
    rest = len(arrays) - len(lines)
    return [*lines, f"  and {rest} more"] if rest else lines


def _outline(x: Array) -> str:
    form = f"{x.dtype}{list(x.shape)}"
    if not x.size or x.dtype == object:
        return form
    if x.size <= _TINY:
        values = np.array2string(x, separator=", ", formatter={"all": str})
        return f"{form} = {' '.join(values.split())}"
    if x.dtype == bool:
        return f"{form}, {np.count_nonzero(x)} of {x.size} true"
    if x.dtype.kind == "c":
        return f"{form}, of magnitudes up to {np.abs(x).max():.3g}"
    numbers = x if x.dtype.kind in "fiu" else x.astype(np.float32)
    least, most = np.fmin.reduce(numbers, axis=None), np.fmax.reduce(numbers, axis=None)
    digits = "" if x.dtype.kind in "iu" else ".3g"
    span = f"all {least:{digits}}" if least == most else f"from {least:{digits}} to {most:{digits}}"
    return f"{form}, {span}{', with NaN' if has_nan([x]) else ''}"
