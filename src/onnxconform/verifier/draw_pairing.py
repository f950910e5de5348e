"""Which of a graph's draws stands for which of the reference's.

Any pairing under which the outputs agree shows that they have one distribution, as long as no two
draws get the same partner. So the search can only prevent a false alarm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from onnxconform.comparison.run import observed
from onnxconform.core.accuracy import MetricSums
from onnxconform.core.compare import Output, other_form
from onnxconform.core.draws import offsets_in, with_offsets
from onnxconform.core.failure import Failure
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.verifier.references import Reference

GraphRun = Callable[[NamedValues], Sequence[Array]]
_ROUNDING = 1e-5
# One error is clearly below another at this share of it.
_CLEARLY = 0.5
# A lossy graph differs on every input, and each search costs it a run of both sides.
_MOST_SEARCHES = 4


class Pairing:
    """At first the draws go in order. An exporter may reorder them, and drops unused ones."""

    def __init__(self, reference: Reference, count: int) -> None:
        """`count` is that of the graph's draws."""
        self._reference, self._count = reference, count
        self._partners = list(range(count))
        self._searches = 0

    def fed(self, inputs: NamedValues, sample: Sample) -> NamedValues:
        """The graph's inputs, with the offsets that the reference had for the sample."""
        return with_offsets(inputs, self._offsets(sample)[self._partners])

    def improve(
        self, sample: Sample, fed: NamedValues, actual: Sequence[Array], run: GraphRun
    ) -> bool:
        """Whether it has found other partners, under which the graph is clearly nearer."""
        reference, error = self._reference, _error(sample.expected, actual)
        has_a_choice = reference.is_run and max(reference.draws, self._count) > 1
        if not has_a_choice or error <= _ROUNDING or self._searches >= _MOST_SEARCHES:
            return False
        self._searches += 1
        search = _Search(reference, self._count, sample, self._offsets(sample), fed, run)
        if not (floor := search.error(search.expected(0), {})) < _CLEARLY * error:
            return False  # They differ even where the pairing cannot matter.
        found = search.partners(max(floor / _CLEARLY, _ROUNDING))
        spare = iter(range(reference.draws, reference.draws + self._count))
        found |= {slot: next(spare) for slot in range(self._count) if slot not in found}
        if not search.error(sample.expected, found) < _CLEARLY * error:
            return False
        self._partners = [found[slot] for slot in range(self._count)]
        return True

    def _offsets(self, sample: Sample) -> Array:
        """The reference's, then a spare one for each of the graph's draws."""
        return offsets_in(sample.inputs, self._reference.draws + self._count)


class _Search:
    """All draws start with one offset. Then one after another gets its own, on both sides."""

    def __init__(
        self,
        reference: Reference,
        count: int,
        sample: Sample,
        offsets: Array,
        fed: NamedValues,
        run: GraphRun,
    ) -> None:
        self._reference, self._count, self._sample = reference, count, sample
        self._offsets, self._fed, self._run = offsets, fed, run

    def partners(self, good_enough: float) -> dict[int, int]:
        """For those of the graph's draws that have one."""
        found: dict[int, int] = {}
        for number in range(self._reference.draws):
            expected, least = self.expected(number + 1), math.inf
            free = [found | {slot: number} for slot in range(self._count) if slot not in found]
            # Most often it is the next in order, or else one that the graph has no use for.
            for candidate in (*free[:1], found, *free[1:]):
                if (error := self.error(expected, candidate)) < least:
                    found, least = candidate, error
                if least <= good_enough:
                    break
        return found

    def expected(self, own: int) -> Sequence[Output]:
        """With only the first draws at their own offsets."""
        offsets = self._offsets.copy()
        offsets[own:] = offsets[-1]
        inputs = with_offsets(self._sample.inputs, offsets)
        return observed(self._reference.run, inputs).outputs or ()

    def error(self, expected: Sequence[Output], partners: Mapping[int, int]) -> float:
        offsets = self._offsets[[partners.get(slot, -1) for slot in range(self._count)]]
        try:
            return _error(expected, self._run(with_offsets(self._fed, offsets)))
        except Failure:  # Such a pairing is not chosen, and the first run's verdict stands.
            return math.inf


def _error(expected: Sequence[Output], actual: Sequence[Array]) -> float:
    """The sum of the outputs' relative errors."""
    if len(expected) != len(actual) or any(map(other_form, expected, actual)):
        return math.inf
    tallies = filter(None, map(MetricSums.of, expected, actual))
    return sum(tally.rms_error / (tally.rms or 1) for tally in tallies)
