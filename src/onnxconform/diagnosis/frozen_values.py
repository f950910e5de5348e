"""Where a tracer has frozen a branch, a number or a size.

That a value leaves a tensor proves nothing: it may only be checked or logged. So eager is run with
the example's value in its place, and must then go wrong as the graph does.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxconform.core.failure import Failure
from onnxconform.core.places import Frozen, Place
from onnxconform.core.sample import Occurrence, Sample
from onnxconform.diagnosis.alignment import Alignment, is_equal, is_idle
from onnxconform.diagnosis.counterparts import distance, is_telling
from onnxconform.verifier.references import Escape, Internals, TracedRun, gives_the_same
from onnxconform.verifier.trace import TracedValue

_MOST_RUNS = 16
# A run is like the graph's if it is this many times nearer to it than the right outputs are.
_NEARER = 10
_FIXED = "the graph has it as it was in the export"
OF_VALUES = frozenset({Frozen.BRANCH, Frozen.NUMBER, Frozen.ARRAY})
_WORDS = {
    Frozen.RANK: "a number of axes that Python code reads",
    Frozen.BRANCH: "a branch on a tensor's values",
    Frozen.BRANCH_ON_A_SIZE: "a branch on a size",
    Frozen.NUMBER: "a value that becomes a Python number",
    Frozen.SIZE: "a size that becomes a Python number",
    Frozen.LOOP: "a Python loop over an axis, or a split along it",
    Frozen.ARRAY: "values that leave PyTorch",
    Frozen.STATE: "state that a call changes",
}


def in_words(place: Place, remark: str = "") -> Place:
    what = place.what or (_WORDS[place.frozen] if place.frozen else "")
    return dataclasses.replace(place, what=what, remark=remark or place.remark)


@dataclass(frozen=True)
class Freezing:
    internals: Internals
    failure: Failure
    kinds: Container[Frozen | None]
    """Those that the graph's exporter can freeze."""

    def frozen_as_in(self, example: Sample) -> Place | None:
        """For a graph that is right on the example."""
        kept = {at: escape.value for at, escape in self._escapes(example).items()}
        if not kept:
            return None
        all_frozen = self._run(kept)
        changed: dict[tuple[str, int], Occurrence] = {}
        for at, escape in all_frozen.escapes.items():
            if at in kept and not np.array_equal(escape.value, kept[at]):
                changed.setdefault(at[0][:2], at)
        for line, first in itertools.islice(changed.items(), _MOST_RUNS):
            own = {at: value for at, value in kept.items() if at[0][:2] == line}
            alone = self._run(own) if len(changed) > 1 else all_frozen
            if self._is_wrong(alone) and (self._is_like(alone) or self._is_like(all_frozen)):
                return _described(all_frozen.escapes[first], kept[first])
        return None

    def frozen_at_one_of(self, numbers: Sequence[float], suspect: TracedValue) -> Place | None:
        """For a graph whose nodes for the `suspect` are wrong, and read these numbers."""
        escapes, site = self._own_escapes, suspect.call and suspect.call.site
        for at, guess in itertools.islice(_guesses(escapes, numbers), _MOST_RUNS):
            run = self._run({each: guess for each in escapes if each[0] == at[0]})
            if self.failure.actual is None and site and run.raised_at == site:
                return in_words(escapes[at].place, _FIXED)
            if self.failure.actual and run.outputs and self._is_wrong(run) and self._is_like(run):
                return _described(escapes[at], guess)
        return None

    def frozen_before(
        self, suspect: TracedValue, numbers: Sequence[float], sides: Alignment
    ) -> Place | None:
        """One that reaches the suspect, and of whose consequences the graph has none right."""
        escapes = self._own_escapes
        firsts = (
            at for at, escape in escapes.items() if not at[1] and _may_differ(escape, numbers)
        )
        for at in itertools.islice(firsts, _MOST_RUNS):
            kept = {each: _another(escapes[each].value) for each in escapes if each[0] == at[0]}
            other = self.internals.trace_as_exported(self._sample.inputs, kept)
            pairs = itertools.zip_longest(
                sides.eager.values, other.values[: len(sides.eager.values)]
            )
            reached = [own for own, changed in pairs if not (changed and is_equal(own, changed))]
            is_right = (
                sides.is_met(x) for x in reached if x.call and is_telling(x) and not is_idle(x)
            )
            if suspect in reached and not any(is_right):
                return in_words(escapes[at].place, _FIXED)
        return None

    @functools.cached_property
    def _own_escapes(self) -> dict[Occurrence, Escape]:
        return self._escapes(self._sample)

    @property
    def _sample(self) -> Sample:
        assert self.failure.sample is not None
        return self.failure.sample

    def _escapes(self, sample: Sample) -> dict[Occurrence, Escape]:
        escapes = self.internals.traced(sample.inputs, {}).escapes
        return {at: escape for at, escape in escapes.items() if escape.place.frozen in self.kinds}

    def _run(self, kept: Mapping[Occurrence, Any]) -> TracedRun:
        return self.internals.traced(self._sample.inputs, kept)

    def _is_wrong(self, run: TracedRun) -> bool:
        return not gives_the_same(self._sample, run.outputs)

    def _is_like(self, run: TracedRun) -> bool:
        """Where either side has raised, the other may have broadcast or clamped instead."""
        failure = self.failure
        if run.outputs is None or failure.actual is None:
            return True
        if len(run.outputs) != len(failure.actual) or not failure.output:
            return len(run.outputs) == len(failure.actual)
        actual, position = failure.actual[failure.position], failure.position
        right, frozen = self._sample.expected[position].value, run.outputs[position].value
        return distance(actual, frozen) < distance(actual, right) / _NEARER


def _guesses(
    escapes: Mapping[Occurrence, Escape], numbers: Sequence[float]
) -> Iterator[tuple[Occurrence, Any]]:
    firsts = {
        at: escape.value
        for at, escape in escapes.items()
        if not at[1] and escape.place.frozen is not Frozen.RANK
    }
    yield from ((at, not value) for at, value in firsts.items() if isinstance(value, bool))
    for number, (at, value) in itertools.product(filter(math.isfinite, numbers), firsts.items()):
        if type(value) in (int, float) and value not in numbers and type(value)(number) == number:
            yield at, type(value)(number)


def _may_differ(escape: Escape, numbers: Sequence[float]) -> bool:
    """Not if the graph plainly has the number that Python gets here."""
    is_a_value = escape.place.frozen in (Frozen.NUMBER, Frozen.SIZE, Frozen.ARRAY)
    return is_a_value and not (np.ndim(escape.value) == 0 and escape.value in numbers)


def _another(value: Any) -> Any:
    """Of the same type and shape. Several integers may be sizes, and so keep their sum."""
    array = np.asarray(value)
    shift = array.dtype.kind == "f" or not array.ndim
    other = np.array(np.flip(array) + shift, array.dtype)
    return other if isinstance(value, np.ndarray) else other.tolist()


def _described(escape: Escape, kept: Any) -> Place:
    if type(kept) not in (int, float):  # A truth value may be the condition's opposite.
        return in_words(escape.place, _FIXED)
    frozen, right = (f"{x:.6g}" if isinstance(x, float) else x for x in (kept, escape.value))
    return in_words(escape.place, f"the graph has it fixed as {frozen}, and here it is {right}")
