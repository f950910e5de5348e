"""Pairing the values of two runs by what they hold, since names do not survive an optimizer.

`shortlists` finds the few values that each one could be. Which of those it is depends on the
question: a location must notice one wrong element, and a ranking must see through noise in all.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import ml_dtypes
import numpy as np

from onnxconform.core.tolerance import (
    Array,
    default_rtol,
    in_blocks,
    is_inexact,
    largest_magnitude,
    widen,
)
from onnxconform.verifier.trace import Trace, TracedValue

# Attention fills what it masks with -10000 or less, beside which any error would look small.
MASKED = -9000
# A shortlist has this many values on either side of each of its two guesses.
_REACH = 64
_SKETCH_LENGTH = 32
# Two values at this `distance` are unrelated.
_UNRELATED = 0.5
# Right values stay within this many units in the last place of the largest element.
_NOISE_ULPS = 64
# The first wrong value may be this many times closer to right than the output that it spoils.
_AMPLIFICATION = 100


class _HasArray(Protocol):
    @property
    def array(self) -> Array | None: ...


Own = TypeVar("Own", bound=_HasArray)
Other = TypeVar("Other", bound=_HasArray)


@dataclass(frozen=True)
class Shortlist(Generic[Other]):
    own_sketch: Array
    candidates: Sequence[Other]
    sketches: Array
    """A row for each candidate."""


def shortlists(
    own: Iterable[Own],
    others: Iterable[Other],
    form_of: Callable[[Array], Hashable],
    sketch_of: Callable[[Array], Array],
) -> Iterator[tuple[Own, Shortlist[Other]]]:
    """For each value, those of its form that it could be. Both sides are in the order of their run.

    Comparing each with each takes too long in a deep model. But a value that is right sums to
    about the same as its counterpart, and a wrong one comes about as far into the run.
    """
    by_form = _by_form(others, form_of)
    for form, values in _by_form(own, form_of).items():
        if not (alike := by_form.get(form)):
            continue
        sketches = np.stack([sketch_of(_array_of(value)) for value in alike])
        if len(alike) <= 4 * _REACH:
            yield from ((v, Shortlist(sketch_of(_array_of(v)), alike, sketches)) for v in values)
            continue
        sums = _weighted_sum(sketches)
        by_sum = np.argsort(sums, kind="stable")
        sums, in_order = sums[by_sum], np.arange(len(alike))
        for number, value in enumerate(values):
            own_sketch = sketch_of(_array_of(value))
            similar = _around(by_sum, int(np.searchsorted(sums, _weighted_sum(own_sketch))))
            as_far_in = _around(in_order, number * len(alike) // len(values))
            rows = np.sort(np.concatenate([similar, as_far_in]))
            yield value, Shortlist(own_sketch, [alike[n] for n in rows.tolist()], sketches[rows])


def sketch(array: Array, length: int) -> Array:
    """At most that many of its elements, from the same places in every array of its size."""
    if array.dtype == object:
        return np.zeros(0)
    return widen(array.ravel() if array.size <= length else array.flat[_places(array.size, length)])


@functools.lru_cache(maxsize=1)
def _places(size: int, count: int) -> Array:
    """At random, since evenly spaced ones may fall in step with the channels."""
    return np.random.default_rng(0).integers(size, size=count)


def _by_form(
    values: Iterable[Own], form_of: Callable[[Array], Hashable]
) -> dict[Hashable, list[Own]]:
    groups = defaultdict(list)
    for value in values:
        if (array := value.array) is not None:
            groups[form_of(array)].append(value)
    return groups


def _array_of(value: _HasArray) -> Array:
    array = value.array
    assert array is not None
    return array


def _weighted_sum(sketches: Array) -> Array:
    bounded = sketches.real.clip(MASKED, -MASKED)
    return np.asarray((bounded * _weights(sketches.shape[-1])).sum(axis=-1))


@functools.lru_cache(maxsize=1)
def _weights(length: int) -> Array:
    return np.random.default_rng(0).uniform(-1, 1, length)


def _around(rows: Array, middle: int) -> Array:
    return rows[max(middle - _REACH, 0) : middle + _REACH]


class Nearest(NamedTuple):
    value: TracedValue | None
    """None if the other side has no value of this dtype and shape."""
    distance: float = math.inf


class Counterparts:
    """For each value of one trace, the nearest of another's; and so where the first goes wrong."""

    def __init__(self, own: Trace, other: Trace, output_error: float) -> None:
        """`output_error` is the `distance` of the wrong output from the right one."""
        self._own = own
        self._output_error = output_error
        self._pairs = {
            value: _nearest(_array_of(value), shortlist)
            for value, shortlist in shortlists(own.values, other.values, _form, _sketch)
        }

    def nearest(self, value: TracedValue) -> Nearest:
        return self._pairs.get(value, Nearest(None))

    def has_counterpart(self, value: TracedValue) -> bool:
        array = value.array
        return array is not None and self.nearest(value).distance <= self._allowance(array)

    def are_counterparts(self, value: TracedValue, other: TracedValue) -> bool:
        """It need not be the nearest."""
        own, its = value.array, other.array
        return own is not None and its is not None and distance(own, its) <= self._allowance(own)

    def is_near_miss(self, value: TracedValue) -> bool:
        """Whether the other side has what is plainly this value, but wrong."""
        nearest = self.nearest(value)
        is_near = nearest.distance < _UNRELATED and nearest.value not in self._taken
        return is_near and not self.has_counterpart(value)

    def suspects(self, wrong_outputs: Collection[TracedValue]) -> list[TracedValue]:
        """In order, the values without a counterpart that lead to these outputs.

        A value may lack one only because the other side fused it away. That shows when something
        computed from it has a counterpart again, and it is then no suspect.
        """
        leads_there = set(wrong_outputs)
        cleared: set[TracedValue] = set()
        found = []
        for value in reversed(self._own.values):
            is_output = value in wrong_outputs
            is_right = not is_output and self.has_counterpart(value)
            if value.is_data and (value in cleared or (is_right and is_telling(value))):
                cleared.update(value.parents)
            if value not in leads_there or not value.is_computed:
                continue
            if is_output or self._could_carry_the_error(value):
                leads_there.update(value.parents)
            if is_output or self.is_near_miss(value) or not (is_right or value in cleared):
                found.append(value)
        return found[::-1]

    @functools.cached_property
    def _taken(self) -> set[TracedValue | None]:
        """The other side's values that are some value's counterpart."""
        return {self.nearest(value).value for value in self._own.values if self._is_exact(value)}

    def _is_exact(self, value: TracedValue) -> bool:
        return value.array is not None and self.nearest(value).distance <= _noise(value.array)

    def _could_carry_the_error(self, value: TracedValue) -> bool:
        """An error may shrink to mere noise beside a large residual, and then grow again."""
        least = self._output_error / _AMPLIFICATION
        return not self._is_exact(value) or self.nearest(value).distance > least

    def _allowance(self, array: Array) -> float:
        if not is_inexact(array):
            return 0.0
        return min(default_rtol(array), max(_noise(array), self._output_error / _AMPLIFICATION))


def first_cause(
    suspects: Sequence[TracedValue],
    is_near_miss: Callable[[TracedValue], bool],
    counts: Callable[[TracedValue], bool],
) -> TracedValue | None:
    """One that counts, and that no such suspect leads to. A near miss is surer than one absent."""
    roots: list[TracedValue] = []
    spoilt: set[TracedValue] = set()
    for value in suspects:
        if not spoilt.isdisjoint(value.parents):
            spoilt.add(value)
        elif counts(value):
            spoilt.add(value)
            roots.append(value)
    return next(filter(is_near_miss, roots), next(iter(roots), None))


def _nearest(array: Array, shortlist: Shortlist[TracedValue]) -> Nearest:
    # The sketches give a least distance, which rules most of the candidates out at once.
    own = shortlist.own_sketch
    with np.errstate(all="ignore"):
        gaps = np.abs(shortlist.sketches - own)
        gaps = gaps / np.maximum(np.abs(own), _scale(array)) if is_inexact(array) else gaps > 0
    least = gaps.max(axis=1, initial=0)
    best = Nearest(shortlist.candidates[least.argmin()])
    for row in np.argsort(least, kind="stable"):
        if least[row] >= min(best.distance, _UNRELATED):
            break
        candidate = shortlist.candidates[row]
        if (apart := distance(array, _array_of(candidate))) < best.distance:
            best = Nearest(candidate, apart)
        if best.distance <= _noise(array):
            break
    return best


def distance(first: Array, second: Array) -> float:
    """The largest difference, as a share of the first's largest element."""
    if _form(first) != _form(second):
        return math.inf
    if not is_inexact(first):
        return 0.0 if np.array_equal(first, second) else math.inf
    scale = _scale(first)
    return max(_distance(widen(x), widen(y), scale) for x, y in in_blocks(first, second))


def _distance(first: Array, second: Array, scale: float) -> float:
    finite = np.isfinite(first) & np.isfinite(second)
    if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return math.inf
    with np.errstate(all="ignore"):
        gaps = np.abs(first - second) / np.maximum(np.abs(first), scale)
    return float(np.max(gaps, initial=0, where=finite))


def _noise(array: Array) -> float:
    if not is_inexact(array):
        return 0.0
    return min(default_rtol(array), _NOISE_ULPS * float(ml_dtypes.finfo(array.dtype).eps))


def _scale(array: Array) -> float:
    with np.errstate(all="ignore"):
        return max(largest_magnitude(x[x.real > MASKED]) for [x] in in_blocks(array)) or 1


def _form(array: Array) -> Hashable:
    return array.dtype, array.shape


def _sketch(array: Array) -> Array:
    elements = sketch(array, _SKETCH_LENGTH)
    return np.where(np.isfinite(elements), elements, 0)


def is_telling(value: TracedValue) -> bool:
    """Zeros, masks and indices come out right from many a wrong input."""
    array = value.array
    return array is not None and is_inexact(array) and len(np.unique(_sketch(array))) > 2
