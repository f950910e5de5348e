"""Where a tracer has frozen a branch, a number or a size.

That a value leaves a tensor proves nothing: it may only be checked or logged. So eager is run with
the example's value in its place, and must then go wrong as the graph does.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxconform.core.failure import Failure
from onnxconform.core.places import Frozen, Place
from onnxconform.core.sample import Occurrence, Sample
from onnxconform.diagnosis.counterparts import distance
from onnxconform.verifier.references import Escape, Internals, TracedRun, gives_the_same

_MOST_RUNS = 16
# A run is like the graph's if it is this many times nearer to it than the right outputs are.
_NEARER = 10
_WORDS = {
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


def frozen_as_in(
    example: Sample, internals: Internals, failure: Failure, kinds: Container[Frozen | None]
) -> Place | None:
    """For a graph that is right on the example, and whose exporter can freeze these `kinds`."""
    assert failure.sample is not None
    inputs, usual = failure.sample.inputs, internals.traced(example.inputs, {}).escapes
    kept = {at: escape.value for at, escape in usual.items() if escape.place.frozen in kinds}
    if not kept:
        return None
    all_frozen = internals.traced(inputs, kept)
    changed: dict[tuple[str, int], Occurrence] = {}
    for at, escape in all_frozen.escapes.items():
        if at in kept and not np.array_equal(escape.value, kept[at]):
            changed.setdefault(at[0][:2], at)
    for line, first in itertools.islice(changed.items(), _MOST_RUNS):
        own = {at: value for at, value in kept.items() if at[0][:2] == line}
        alone = internals.traced(inputs, own) if len(changed) > 1 else all_frozen
        if _is_wrong(alone, failure) and any(_is_like(run, failure) for run in (alone, all_frozen)):
            return _described(all_frozen.escapes[first], kept[first])
    return None


def frozen_at_one_of(
    numbers: Iterable[Any], internals: Internals, failure: Failure
) -> Place | None:
    """For a file that was exported on other inputs. Its wrong nodes read these `numbers`."""
    assert failure.sample is not None
    inputs = failure.sample.inputs
    escapes = internals.traced(inputs, {}).escapes
    for at, guess in itertools.islice(_guesses(escapes, list(numbers)), _MOST_RUNS):
        run = internals.traced(inputs, {each: guess for each in escapes if each[0] == at[0]})
        if run.outputs and failure.actual and _is_wrong(run, failure) and _is_like(run, failure):
            return _described(escapes[at], guess)
    return None


def _guesses(
    escapes: Mapping[Occurrence, Escape], numbers: list[Any]
) -> Iterator[tuple[Occurrence, Any]]:
    firsts = {at: escape.value for at, escape in escapes.items() if not at[1]}
    yield from ((at, not value) for at, value in firsts.items() if isinstance(value, bool))
    for number, (at, value) in itertools.product(numbers, firsts.items()):
        if type(value) in (int, float) and np.isfinite(number) and type(value)(number) == number:
            yield at, type(value)(number)


def _is_wrong(run: TracedRun, failure: Failure) -> bool:
    assert failure.sample is not None
    return not gives_the_same(failure.sample, run.outputs)


def _is_like(run: TracedRun, failure: Failure) -> bool:
    """Where either side has raised, the other may have broadcast or clamped instead."""
    if run.outputs is None or failure.actual is None:
        return True
    if len(run.outputs) != len(failure.actual) or not failure.output:
        return len(run.outputs) == len(failure.actual)
    assert failure.sample is not None
    position = failure.position
    right, actual = failure.sample.expected[position].value, failure.actual[position]
    return distance(actual, run.outputs[position].value) < distance(actual, right) / _NEARER


def _described(escape: Escape, kept: Any) -> Place:
    if not isinstance(kept, int | float):
        return in_words(escape.place, "the graph has fixed what was here in its export")
    frozen, right = (f"{x:.6g}" if isinstance(x, float) else x for x in (kept, escape.value))
    return in_words(escape.place, f"the graph has it fixed as {frozen}, and here it is {right}")
