"""Telling rounding and open orders from error, by running the reference in other right ways."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxconform.core.compare import Miss, by_output, compare, count_of
from onnxconform.core.observation import Observation
from onnxconform.core.sample import Sample
from onnxconform.core.spilling import Kept
from onnxconform.core.tolerance import Array, Tolerance, default_rtol, in_blocks, is_inexact, widen
from onnxconform.graph.reading import scalar_constants
from onnxconform.verifier.nudging import Nudge, at_threshold
from onnxconform.verifier.references import Reference
from onnxconform.verifier.spread import Spread, distance
from onnxconform.verifier.steps import observed_from_the_start

# ONNX may be this many times as far from the float64 result as the reference is.
_FLOAT64_FACTOR = 4
_MOST_NUDGES = 32
# Rounding is soon explained. If this many nudges leave much, the rest would be wasted.
_NUDGES_BEFORE_GIVING_UP = 6
ORDERS, _ORDERS_BEFORE_GIVING_UP = 16, 3
_MANY = 16
_SEEDS = (1, 2)
_ENOUGH_FOR_A_MEDIAN = 1 << 21


def thresholds_of(model: onnx.ModelProto) -> list[float]:
    """The graph's numbers that a nudge would otherwise move."""
    numbers = (float(c.real) for c in scalar_constants(model) if is_inexact(c) and c.imag == 0)
    return [number for number in numbers if not (number * 16).is_integer()]


def is_seen_to_order_nothing(reference: Reference, sample: Sample) -> bool:
    seen = sample.observation
    return bool(seen and seen.path and reference.shows_its_work and not seen.orders_values)


class Rounding:
    """How far the outputs of one sample may move, measured as it is needed.

    It is not given the sample to keep, so that it can be cached for as long as the sample lives.
    """

    def __init__(self, reference: Reference, model: onnx.ModelProto, tolerance: Tolerance) -> None:
        self._reference = reference
        self._tolerance = tolerance
        self._thresholds = thresholds_of(model)
        self._plain: Observation | None = None
        self._exact: list[Kept] = []
        """The outputs in float64, if the reference can run in it."""
        self._spreads: list[Spread] = []
        self._nudges = 0
        self._has_open_orders: bool | None = None

    def explains_by_order(
        self, sample: Sample, actual: Sequence[Array], misses: Sequence[Miss]
    ) -> str:
        """The operator whose choice among equal values explains the misses; empty if none does."""
        spreads = [Spread(output.value, has_open_orders=True) for output in sample.expected]
        left = count_of(misses)
        if is_seen_to_order_nothing(self._reference, sample):
            self._has_open_orders = False  # This spares a run.
        for attempt in range(0 if self._has_open_orders is False else ORDERS):
            run = self._reference.run_with_ties(sample.inputs, attempt)
            self._has_open_orders = run is not None
            if run is None or len(run.outputs) != len(spreads):
                break
            if compare(run.outputs, actual, self._tolerance) is None:
                return run.operator
            for spread, output in zip(spreads, run.outputs, strict=True):
                spread.add(output.value)
            before, left = left, count_of(_beyond(spreads, actual, misses))
            if not left:
                return run.operator if self._reference.repeats(sample, _SEEDS) else ""
            if left == before and attempt >= _ORDERS_BEFORE_GIVING_UP:
                break
        return ""

    def unexplained(
        self, sample: Sample, actual: Sequence[Array], misses: Sequence[Miss]
    ) -> list[Miss]:
        """Those of the misses that rounding does not explain."""
        plain = self._begin(sample)
        if plain is None or (plain.is_quantized and _has_a_shift(sample, misses)):
            return list(misses)
        beyond_float64 = _nonempty(_beyond_float64(sample, self._exact, misses))
        hopeless = max(_MANY, count_of(misses) // 10)
        left = beyond_float64
        is_jumpy = plain.has_data_dependent_shapes  # One more row shifts all the later ones.
        for nudges in self._nudging(sample, plain):
            left = _beyond(self._spreads, actual, beyond_float64)
            gives_up = nudges >= _NUDGES_BEFORE_GIVING_UP and count_of(left) >= hopeless
            if not left or (gives_up and not is_jumpy):
                return left
        is_chance = is_jumpy and sample.is_probe and _is_left_by_chance(left, beyond_float64)
        return [] if is_chance else left

    def explains_shapes(self, sample: Sample, actual: Sequence[Array]) -> bool:
        """Whether rounding gives these shapes too, and these values in all the outputs."""
        if (plain := self._begin(sample)) is None:
            return False
        expected = [output.value for output in sample.expected]
        reshaped = [n for n, x in enumerate(actual) if x.shape != expected[n].shape]
        rest = [expected[n] if n in reshaped else x for n, x in enumerate(actual)]
        difference = compare(sample.expected, rest, self._tolerance)
        if any(actual[n].dtype != expected[n].dtype for n in reshaped):
            return False
        for nudges in self._nudging(sample, plain):
            if all(self._spreads[n].explains_rows(actual[n]) for n in reshaped):
                return difference is None or (
                    difference.kind == "values"
                    and not self.unexplained(sample, rest, difference.misses)
                )
            if nudges >= _NUDGES_BEFORE_GIVING_UP and not plain.has_data_dependent_shapes:
                break
        return False

    def _begin(self, sample: Sample) -> Observation | None:
        """The plain run; None if the reference is random, since that would pass for rounding."""
        if self._plain is None and self._reference.repeats(sample, _SEEDS):
            seen = sample.observation or self._reference.observe(sample.inputs)
            # They are the expected ones, of which a second copy may be large.
            self._plain = replace(seen, outputs=seen.outputs and list(sample.expected))
            is_open = self._has_open_orders
            if is_open is None:
                is_open = self._reference.run_with_ties(sample.inputs, 0) is not None
            picks = self._plain.finds_positions
            self._spreads = [
                Spread(
                    out.value, has_open_orders=is_open or (picks and out.value.dtype == np.int64)
                )
                for out in sample.expected
            ]
            self._exact = list(map(Kept, self._in_float64(sample, self._plain)))
        return self._plain

    def _in_float64(self, sample: Sample, plain: Observation) -> list[Array]:
        if self._is_at_a_threshold(sample, widest=8):
            return []
        seen = observed_from_the_start(sample.inputs, "float64", self._reference.observe_in_float64)
        exact = _outputs_along(plain, seen)
        for spread, output, array in zip(self._spreads, sample.expected, exact, strict=False):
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

    def _nudging(self, sample: Sample, plain: Observation) -> Iterator[int]:
        """The number of nudged runs that the spreads hold: as it is, and after each further one."""
        yield self._nudges
        while self._nudges < _MOST_NUDGES:
            self._nudge(sample, plain)
            yield self._nudges

    def _nudge(self, sample: Sample, plain: Observation) -> None:
        widens = self._nudges % 4 > 1 and not self._is_at_a_threshold(sample, widest=2)
        nudge = Nudge(self._nudges, self._thresholds, widens)
        self._nudges += 1
        observe = functools.partial(self._reference.observe_nudged, nudge=nudge)
        seen = observed_from_the_start(sample.inputs, (nudge.attempt, widens), observe)
        for spread, array in zip(self._spreads, _outputs_along(plain, seen), strict=False):
            spread.add(array)


def _outputs_along(plain: Observation, varied: Observation) -> list[Array]:
    """None from a run that raised or took another path: it computed something else."""
    if not varied.outputs or len(varied.outputs) != len(plain.outputs or ()):
        return []
    return [output.value for output in varied.outputs] if plain.keeps_to(varied) else []


def _beyond(
    spreads: Sequence[Spread], actual: Sequence[Array], misses: Sequence[Miss]
) -> list[Miss]:
    groups = by_output(misses).items()
    return _nonempty(m for n, own in groups for m in spreads[n].unexplained(own, actual[n]))


def _is_left_by_chance(left: Sequence[Miss], misses: Sequence[Miss]) -> bool:
    """Of n right runs, each is the furthest out at about one in n of the values that jump."""
    are_finite = all(np.isfinite(distance(miss.actual, miss.expected)).all() for miss in left)
    return are_finite and count_of(left) * (_MOST_NUDGES + 1) <= count_of(misses)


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
    some = usual.flat[:: usual.size // _ENOUGH_FOR_A_MEDIAN + 1]
    ordinary = np.median(np.abs(np.nan_to_num(widen(some), nan=0, posinf=0, neginf=0)))
    return float(min(_FLOAT64_FACTOR * largest, default_rtol(usual) * ordinary))


def _has_a_shift(sample: Sample, misses: Sequence[Miss]) -> bool:
    """Most values off to one side: in a quantized model, a wrong zero point and not rounding."""
    for index, own in by_output(misses).items():
        size, count = sample.expected[index].value.size, count_of(own)
        is_every_value = count == size and len(np.unique(widen(own[0].expected))) > 2
        sides = {side for m in own for side in np.unique(widen(m.actual) > widen(m.expected))}
        if (count >= max(_MANY, size // 2) or is_every_value) and len(sides) == 1:
            return True
    return False


def _nonempty(misses: Iterable[Miss]) -> list[Miss]:
    return [miss for miss in misses if miss.count]
