"""What an allowance is, and the measurements of one sample that the allowances share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from onnxconform.comparison.judgements import Excuse, InputRecord
from onnxconform.comparison.noise import Choice
from onnxconform.comparison.run import Reruns, Run
from onnxconform.core.compare import Miss, compare, count_of, misses_of
from onnxconform.core.sample import Observation, Sample
from onnxconform.core.tolerance import Tolerance

T = TypeVar("T")
# The first is that of the other runs, and a sample may have been made with another.
_SEEDS = (0, 1, 2)


@dataclass(frozen=True, kw_only=True)
class Claim(Run):
    """A run that has missed the tolerance, and is put to the allowances."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    given_errors: Mapping[int, float] = field(default_factory=dict)
    """By output, the model's largest error on the caller's own inputs."""
    rounding_shares: dict[int, float] = field(default_factory=dict)
    """By output, what `Rounding` has measured on this and on earlier inputs."""
    measurements: dict[object, Any] = field(default_factory=dict)
    """They outlive the claim, since a diagnosis judges one sample many times. None holds it."""

    def measured(self, measure: Callable[[Claim], T]) -> T:
        if measure not in self.measurements:
            self.measurements[measure] = measure(self)
        found: T = self.measurements[measure]
        return found


class Allowance:
    is_rounding = False
    gives_way = False
    """On the caller's own inputs, to a tolerance that the caller chose."""
    is_undefined = False

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        return misses

    def explains_shape(self, claim: Claim, position: int) -> bool:
        """Whether that output may have the shape that it has, with the values that it has."""
        return False

    def shows_nothing(self, claim: Claim, position: int, excused: int) -> bool:
        """Whether, having covered so many of that output's elements, it would cover zeros too."""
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
    is_rounding = gives_way = True

    def shows_nothing(self, claim: Claim, position: int, excused: int) -> bool:
        actual = [each.value for each in claim.expected]
        actual[position] = np.zeros_like(actual[position])
        misses = misses_of(claim.expected, actual, claim.tolerance)
        # Where most values agree without an excuse, that shows enough, and spares the runs.
        is_mostly_excused = 0 < count_of(misses) < 2 * excused
        return is_mostly_excused and not self.unexplained(replace(claim, actual=actual), misses)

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
