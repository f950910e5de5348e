"""Telling rounding from error, by running the reference in other right ways."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxconform.comparison.allowances.allowance import (
    Claim,
    RoundingAllowance,
    chosen_indices,
    plain_run,
    random_outputs,
)
from onnxconform.comparison.allowances.quantization import is_no_rounding
from onnxconform.comparison.allowances.ties import open_operator
from onnxconform.comparison.noise import Nudge, Spread, at_threshold, beyond, thresholds_of
from onnxconform.core.compare import Miss, by_output, compare, count_of, nonempty
from onnxconform.core.sample import Observation, Sample
from onnxconform.core.spilling import Kept
from onnxconform.core.steps import observed_from_the_start
from onnxconform.core.tolerance import (
    Array,
    default_rtol,
    distance,
    in_blocks,
    is_inexact,
    ordinary,
    widen,
)

# ONNX may be this many times as far from the float64 result as the reference is.
_FLOAT64_FACTOR = 4
# The reference's error at other elements counts up to this many ordinary tolerances.
_MOST_ELSEWHERE = 1
_MOST_NUDGES = 32
# Of n right runs, each is the furthest out at about one in n of the values that jump.
_LEFT_BY_CHANCE = 1 / (_MOST_NUDGES + 1)
# Rounding is soon explained. If this many nudges leave much, the rest would be wasted.
_NUDGES_BEFORE_GIVING_UP = 6
_MANY = 16


class RecordedRounding(RoundingAllowance):
    """An output may be as a right runtime gave it when its case was stored."""

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        right = {n for n in by_output(misses) if self.explains_shape(claim, n)}
        return [miss for miss in misses if miss.output_index not in right]

    def explains_shape(self, claim: Claim, position: int) -> bool:
        if not claim.sample.also_right:
            return False
        recorded = replace(claim.expected[position], value=claim.sample.also_right[position])
        return compare([recorded], [claim.actual[position]], claim.tolerance) is None


class EarlierRounding(RoundingAllowance):
    """An element may be as far off as `Rounding` has allowed every element of an earlier input.

    That was measured in float64, as a share of an ordinary element. It spares the runs for each
    step of a decoding, or each batch of a data set.
    """

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        left = []
        for n, own in by_output(misses).items():
            share = claim.rounding_shares.get(n)
            allowed = share * ordinary(claim.expected[n].value) if share else -1
            left += [miss.only(~(distance(miss.expected, miss.actual) <= allowed)) for miss in own]
        return nonempty(left)


class Rounding(RoundingAllowance):
    """An element may be about as far off as rounding otherwise moves the reference's own."""

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        drawn = claim.measured(random_outputs)  # That would pass for rounding.
        wrong = {n for n in by_output(misses) if n in drawn or is_no_rounding(claim, n)}
        left = [miss for miss in misses if miss.output_index in wrong]
        if others := [miss for miss in misses if miss.output_index not in wrong]:
            left += _beyond_rounding(claim, others)
        return sorted(left, key=lambda miss: miss.output_index)

    def explains_shape(self, claim: Claim, position: int) -> bool:
        if position in claim.measured(random_outputs):
            return False
        runs, plain = claim.measured(_OtherRuns), claim.measured(plain_run)
        for nudges in runs.nudging(claim):
            if runs.spreads[position].explains_rows(claim.actual[position]):
                return True
            if nudges >= _NUDGES_BEFORE_GIVING_UP and not plain.has_data_dependent_shapes:
                break
        return False


class _OtherRuns:
    """How far the outputs of one sample move in them, measured as far as it is needed."""

    def __init__(self, claim: Claim) -> None:
        self._thresholds = thresholds_of(claim.model)
        self._nudges = 0
        sample, plain = claim.sample, claim.measured(plain_run)
        is_open = bool(open_operator(claim))
        choices = claim.measured(chosen_indices) if is_open or plain.finds_positions else {}
        self.spreads = [
            Spread(
                output.value,
                has_open_orders=is_open
                or (plain.finds_positions and output.value.dtype == np.int64),
                choice=choices.get(n),
            )
            for n, output in enumerate(sample.expected)
        ]
        exact = self._in_float64(claim)
        self.exact = list(map(Kept, exact))
        """The outputs in float64, if the reference can run in it."""
        if sample.is_typical and not (plain.is_quantized or claim.measured(random_outputs)):
            _remember_shares(claim, exact)

    def nudging(self, claim: Claim) -> Iterator[int]:
        """The number of nudged runs that the spreads hold: as it is, and after each further one."""
        yield self._nudges
        while self._nudges < _MOST_NUDGES:
            self._nudge(claim)
            yield self._nudges

    def _in_float64(self, claim: Claim) -> list[Array]:
        sample = claim.sample
        if self._is_at_a_threshold(sample, widest=8):
            return []
        seen = observed_from_the_start(sample.inputs, "float64", claim.reruns.in_float64)
        exact = _outputs_along(claim.measured(plain_run), seen)
        for spread, output, array in zip(self.spreads, sample.expected, exact, strict=False):
            if array.shape != output.value.shape:
                spread.add(array)
        return exact

    def _is_at_a_threshold(self, sample: Sample, widest: int) -> bool:
        """Whether an input of up to `widest` bytes a value is, and so must not be widened.

        A value equal to the graph's 0.3 is no longer equal to Python's once it is widened, and
        the jump that follows would be taken for the reference's rounding.
        """
        arrays = (x for x in sample.inputs.values() if isinstance(x, np.ndarray))
        floats = (x for x in arrays if is_inexact(x) and x.dtype.kind != "c")
        return any(at_threshold(x, self._thresholds).any() for x in floats if x.itemsize <= widest)

    def _nudge(self, claim: Claim) -> None:
        widens = self._nudges % 4 > 1 and not self._is_at_a_threshold(claim.sample, widest=2)
        nudge = Nudge(self._nudges, self._thresholds, widens)
        self._nudges += 1
        observe = functools.partial(claim.reruns.nudged, nudge=nudge)
        seen = observed_from_the_start(claim.sample.inputs, (nudge.attempt, widens), observe)
        outputs = _outputs_along(claim.measured(plain_run), seen)
        for spread, array in zip(self.spreads, outputs, strict=False):
            spread.add(array)


def _beyond_rounding(claim: Claim, misses: Sequence[Miss]) -> list[Miss]:
    runs = claim.measured(_OtherRuns)
    left = beyond_float64 = nonempty(_beyond_float64(claim.sample, runs.exact, misses))
    hopeless = max(_MANY, count_of(misses) // 10)
    # One more row shifts all the later ones.
    is_jumpy = claim.measured(plain_run).has_data_dependent_shapes
    for nudges in runs.nudging(claim):
        left = beyond(runs.spreads, claim.actual, beyond_float64)
        gives_up = nudges >= _NUDGES_BEFORE_GIVING_UP and count_of(left) >= hopeless
        if not left or (gives_up and not is_jumpy):
            return left
    is_few = count_of(left) <= _LEFT_BY_CHANCE * count_of(beyond_float64)
    if is_jumpy and claim.sample.is_probe and is_few:
        return nonempty(miss.only(~_is_plausible(claim, miss)) for miss in left)
    return left


def _is_plausible(claim: Claim, miss: Miss) -> Array:
    """Whether each could be a value of another row: finite, and within the output's range."""
    expected = widen(claim.expected[miss.output_index].value).real
    finite, got = expected[np.isfinite(expected)], widen(miss.actual).real
    is_inside = (got >= finite.min(initial=np.inf)) & (got <= finite.max(initial=-np.inf))
    return np.asarray(is_inside & np.isfinite(distance(miss.actual, miss.expected)))


def _outputs_along(plain: Observation, varied: Observation) -> list[Array]:
    """None from a run that raised or took another path: it computed something else."""
    if not varied.outputs or len(varied.outputs) != len(plain.outputs or ()):
        return []
    return [output.value for output in varied.outputs] if plain.keeps_to(varied) else []


def _beyond_float64(
    sample: Sample, in_float64: Sequence[Kept], misses: Sequence[Miss]
) -> Iterator[Miss]:
    for index, own in by_output(misses).items():
        usual = sample.expected[index].value
        if not in_float64 or (exact := in_float64[index].array).shape != usual.shape:
            yield from own
            continue
        elsewhere = _error_elsewhere(exact, usual) if is_inexact(usual) else None
        for miss in own:
            right = exact.flat[miss.where]
            if elsewhere is None:
                yield miss.only(right != miss.actual)
                continue
            own_error = np.nan_to_num(distance(right, miss.expected), nan=0)
            allowed = np.maximum(_FLOAT64_FACTOR * own_error, elsewhere)
            yield miss.only(~(distance(right, miss.actual) <= allowed))


def _error_elsewhere(exact: Array, usual: Array) -> float:
    """The reference may be exact at one element by luck, so its error at the others counts too.

    But never for more than an ordinary element's tolerance, or a huge or unstable one would excuse
    the rest.
    """
    largest = max(np.fmax.reduce(distance(*parts), initial=0) for parts in in_blocks(exact, usual))
    most = _MOST_ELSEWHERE * default_rtol(usual) * ordinary(usual)
    return float(min(_FLOAT64_FACTOR * largest, most))


def _remember_shares(claim: Claim, in_float64: Sequence[Array]) -> None:
    for n, (exact, output) in enumerate(zip(in_float64, claim.expected, strict=False)):
        if exact.shape != output.value.shape or not is_inexact(output.value):
            continue
        usual = output.counted(output.value)
        if usual.size and (size := ordinary(usual)):
            share = _error_elsewhere(output.counted(exact), usual) / size
            claim.rounding_shares[n] = max(share, claim.rounding_shares.get(n, 0))
