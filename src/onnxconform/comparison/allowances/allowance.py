"""What an allowance is, and the measurements of one sample that the allowances share."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from onnxconform.comparison.judgements import Excuse, InputRecord
from onnxconform.comparison.run import Choice, Reruns, Run
from onnxconform.core.compare import Miss, agree, by_output, compare, differing, nonempty
from onnxconform.core.sample import Observation, Sample
from onnxconform.core.tolerance import Array, Tolerance, distance, in_blocks, is_inexact, widen

T = TypeVar("T")
_SEEDS = (1, 2)
# ONNX may be this many times as far from the reference as the furthest of the runs is.
_FACTOR = 2
# And it may have this many times as many rows more or fewer.
_ROWS_FACTOR = 2


@dataclass(frozen=True, kw_only=True)
class Claim(Run):
    """A run that has missed the tolerance, and is put to the allowances."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    given_errors: Mapping[int, float] = field(default_factory=dict)
    """By output, the model's largest error on the caller's own inputs."""
    measurements: dict[object, Any] = field(default_factory=dict)
    """They outlive the claim, since a diagnosis judges one sample many times. None holds it."""

    def measured(self, measure: Callable[[Claim], T]) -> T:
        if measure not in self.measurements:
            self.measurements[measure] = measure(self)
        found: T = self.measurements[measure]
        return found


class Allowance:
    is_rounding = False
    """Then it gives way, on the caller's own inputs, to a tolerance that the caller chose."""
    is_undefined = False

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        return misses

    def explains_shape(self, claim: Claim, position: int) -> bool:
        """Whether that output may have the shape that it has, with the values that it has."""
        return False

    def cause(self, claim: Claim) -> str:
        return ""

    def note(self, excuse: Excuse, record: InputRecord) -> str:
        """Empty if the count in the coverage says enough."""
        return ""

    def topic(self, excuse: Excuse) -> Hashable:
        """Excuses with one topic share one note."""
        return type(self).__name__, excuse.cause


class RoundingAllowance(Allowance):
    is_rounding = True

    def topic(self, excuse: Excuse) -> Hashable:
        return "rounding"

    def note(self, excuse: Excuse, record: InputRecord) -> str:
        if record.is_probe and not record.has_own_tolerance:
            return ""
        what = f"{excuse.positions} values" if excuse.positions else "shapes"
        return f"{what} miss the tolerance by rounding alone ({record.label})"


def plain_run(claim: Claim) -> Observation:
    sample = claim.sample
    seen = sample.observation or claim.paths.observe(sample.inputs)
    # They are the expected ones, of which a second copy may be large.
    return replace(seen, outputs=seen.outputs and list(sample.expected))


def random_outputs(claim: Claim) -> set[int]:
    return unrepeatable(claim.reruns, claim.sample)


def unrepeatable(reruns: Reruns, sample: Sample) -> set[int]:
    """The positions of the outputs that come out otherwise with other random numbers."""
    found = set()
    for seed in _SEEDS:
        again = reruns.with_seed(sample.inputs, seed)
        for n, output in enumerate(sample.expected):
            if len(again) != len(sample.expected) or compare(
                [output], [again[n].value], Tolerance()
            ):
                found.add(n)
    return found


def chosen_indices(claim: Claim) -> dict[int, Choice]:
    """For each output that holds the positions which one operator chose, that choice."""
    outputs = enumerate(output.value for output in claim.sample.expected)
    integers = {n: x.reshape(-1) for n, x in outputs if x.dtype.kind in "iu" and x.size}
    return {
        n: choice
        for choice in (claim.reruns.choices(claim.sample.inputs) if integers else ())
        for n, indices in integers.items()
        if np.array_equal(choice.indices.reshape(-1), indices)
    }


class Spread:
    """How far one output moves over other right runs, and so how far ONNX may be from it."""

    def __init__(
        self,
        expected: Array,
        *,
        has_open_orders: bool,
        choice: Choice | None = None,
        is_exact: bool = False,
    ) -> None:
        """`choice` is that whose indices it holds. The runs are exact if they only break ties."""
        self._expected = expected
        self._moves: Array | None = None
        self._reshaped: list[Array] = []
        """The runs that gave another shape, as when a value crosses the threshold of a filter."""
        self._was_rearranged = False
        self._kept_its_values = True
        self._open_places = None
        if has_open_orders and expected.dtype.kind not in "Oc":
            self._open_places = _OpenPlaces(expected, choice, is_exact)

    def add(self, run: Array) -> None:
        expected = self._expected
        if run.shape != expected.shape:
            self._reshaped.append(run)
            return
        if self._moves is None:
            is_narrow = is_inexact(expected) and expected.itemsize <= 4
            self._moves = np.full(expected.size, np.nan, np.float32 if is_narrow else np.float64)
        with np.errstate(over="ignore"):
            for moves, *parts in in_blocks(self._moves, run, expected):
                np.fmax(distance(*parts), moves, out=moves)
        run = run.astype(expected.dtype, copy=False)
        if self._open_places:
            self._open_places.add(run)
        if self._kept_its_values and not agree([expected], [run]):
            self._was_rearranged = True
            self._kept_its_values = _same_values(expected, run)

    def unexplained(self, misses: Sequence[Miss], actual: Array) -> list[Miss]:
        """`misses` are of this output."""
        if self._reshaped and self.explains_rows(actual):
            return []
        only_rearranges = self._was_rearranged and self._kept_its_values
        if self._moves is None or (only_rearranges and not _same_values(self._expected, actual)):
            return list(misses)
        candidates = self._open_places.admits(actual) if self._open_places else None
        left = []
        for miss in misses:
            allowed = _FACTOR * widen(self._moves[miss.where])
            is_within = (distance(miss.actual, miss.expected) <= allowed) & (allowed > 0)
            if self._open_places and candidates is not None:
                is_open = self._open_places.is_open[miss.where]
                is_within = np.where(is_open, candidates[miss.where], is_within)
            left.append(miss.only(~is_within))
        return left

    def explains_rows(self, actual: Array) -> bool:
        """Whether it has each row that all the runs have, and only rows that some run has."""
        expected, runs = self._expected, self._reshaped
        if not runs or expected.dtype == object or any(x.ndim != actual.ndim for x in runs):
            return False
        if expected.ndim != actual.ndim:
            return False
        lengths = np.array([x.shape for x in runs])
        reach = _ROWS_FACTOR * np.abs(lengths - expected.shape).max(axis=0)
        if (np.abs(np.subtract(actual.shape, expected.shape)) > reach).any():
            return False
        if np.count_nonzero(reach) > 1:
            return False
        rows = _Rows(int(reach.argmax()), expected)
        possible = np.logical_or.reduce([rows.found(actual, x) for x in (expected, *runs)])
        certain = np.logical_and.reduce([rows.found(expected, x) for x in runs])
        return bool(possible.all() and rows.found(expected, actual)[certain].all())


def beyond(
    spreads: Sequence[Spread], actual: Sequence[Array], misses: Sequence[Miss]
) -> list[Miss]:
    groups = by_output(misses).items()
    return nonempty(m for n, own in groups for m in spreads[n].unexplained(own, actual[n]))


class _OpenPlaces:
    """The elements that another order changes, and what may stand there.

    A few runs cannot put every candidate in every such place. So an index may point at any value
    that is as good as those chosen, and anything else must lie among what the runs put there.
    """

    def __init__(self, expected: Array, choice: Choice | None, is_exact: bool) -> None:
        self.is_open = np.zeros(expected.size, bool)
        self._expected, self._choice, self._is_exact = expected, choice, is_exact
        self._least, self._most, self._are_whole = math.inf, -math.inf, True
        self._widest_gap = 0.0

    def add(self, run: Array) -> None:
        moved = differing(self._expected, run).reshape(-1)
        self.is_open |= moved
        seen = np.concatenate([widen(x.reshape(-1)[moved]) for x in (self._expected, run)])
        seen = seen[np.isfinite(seen)]
        self._least, self._most = seen.min(initial=self._least), seen.max(initial=self._most)
        self._are_whole &= bool((seen == np.round(seen)).all())
        if self._choice:
            self._widest_gap = np.fmax.reduce(
                self._gaps(self._choice, run), initial=self._widest_gap
            )

    def admits(self, actual: Array) -> Array:
        """For each element of the output."""
        if choice := self._choice:
            rtol, atol = (0, 0) if self._is_exact else Tolerance().bounds(choice.among)
            slack = atol + rtol * np.abs(choice.values_at(self._expected))
            return np.asarray(self._gaps(choice, actual) <= _FACTOR * self._widest_gap + slack)
        # Whole numbers are mostly indices, of which one past the last is wrong.
        margin = 0 if self._are_whole else (_FACTOR - 1) * (self._most - self._least)
        values = widen(actual).reshape(-1)
        return np.asarray((values >= self._least - margin) & (values <= self._most + margin))

    def _gaps(self, choice: Choice, indices: Array) -> Array:
        return distance(choice.values_at(indices), choice.values_at(self._expected))


class _Rows:
    """Looks rows up by a weighted sum, since comparing each with each takes too long."""

    def __init__(self, axis: int, like: Array) -> None:
        self._axis = axis
        self._rtol, self._atol = Tolerance().bounds(like)

    def found(self, wanted: Array, among: Array) -> Array:
        """For each row of `wanted`, whether `among` has one within the tolerance."""
        rows = self._rows(wanted)
        weights = np.random.default_rng(0).uniform(1, 2, rows.shape[1])
        keys, known = rows @ weights, np.sort(self._rows(among) @ weights)
        slack = (self._atol + (self._rtol + 1e-12) * np.abs(rows)) @ weights
        first = np.searchsorted(known, keys - slack, side="left")
        return np.asarray(np.searchsorted(known, keys + slack, side="right") > first)

    def _rows(self, array: Array) -> Array:
        moved = np.moveaxis(np.nan_to_num(widen(array).real, posinf=0, neginf=0), self._axis, 0)
        return np.asarray(moved.reshape(len(moved), math.prod(moved.shape[1:])))


def _same_values(first: Array, second: Array) -> bool:
    """In any order."""
    if is_inexact(first) and first.dtype.kind not in "fc":  # NumPy cannot sort the ml_dtypes.
        first, second = first.astype(np.float32), second.astype(np.float32)
    return agree([np.sort(first, axis=None)], [np.sort(second, axis=None)])
