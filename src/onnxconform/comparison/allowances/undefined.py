"""Elements of a probe's outputs for which the reference itself has no definite value.

They are found by experiment. The reference is run with other values wherever its own are
arbitrary, and only the elements that move are left out.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxconform.comparison.allowances.allowance import (
    Allowance,
    Claim,
    random_outputs,
    unrepeatable,
)
from onnxconform.comparison.judgements import Excuse, InputRecord
from onnxconform.core.compare import Miss, Output, by_output, differing, nonempty
from onnxconform.core.sample import Observation, Sample, under_padding
from onnxconform.core.tolerance import Array, has_nan, is_inexact

_DRAWS = 8
# A random length repeats far more often than random values do, so it takes more draws to tell.
_DRAWS_FOR_A_SHAPE = 100


@dataclass
class Reach:
    """How far into the outputs an arbitrary value gets."""

    elements: dict[int, Array] = field(default_factory=dict)
    """By the position of the output, a mask of its shape."""
    shapes: set[int] = field(default_factory=set)
    """The outputs of which not even the shape is defined."""
    may_raise: bool = False
    """Whether some other value makes the reference raise, as an index out of range does."""

    def add(self, position: int, mask: Array) -> None:
        if mask.any():
            self.elements[position] = np.asarray(mask | self.elements.get(position, False))

    def is_whole(self, position: int) -> bool:
        return position in self.shapes or bool(np.all(self.elements.get(position, False)))

    def add_run(self, position: int, output: Output, other: Array) -> None:
        if other.shape != output.value.shape:
            self.shapes.add(position)
            self.add(position, np.ones(output.value.shape, bool))
        else:
            self.add(position, differing(output.value, other))

    def add_runs(self, probe: Sample, runs: Iterable[Observation]) -> None:
        """A run that takes another branch has computed something else, and shows nothing."""
        assert probe.observation is not None
        for run in runs:
            if run.outputs is None:
                self.may_raise = True
            elif len(run.outputs) == len(probe.expected) and _keeps_to(probe.observation, run):
                for position, output in enumerate(probe.expected):
                    self.add_run(position, output, run.outputs[position].value)


class Undefined(Allowance):
    """What a NaN, an overflow, a cast out of range, a contested write or a random draw reaches."""

    is_undefined = True

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        left: list[Miss] = []
        for position, own in by_output(misses).items():
            covered = self.covered(claim, position)
            left += own if covered is None else (m.only(~covered.flat[m.where]) for m in own)
        return nonempty(left)

    def covered(self, claim: Claim, position: int) -> Array | None:
        return self.reach(claim).elements.get(position)

    def explains_shape(self, claim: Claim, position: int) -> bool:
        return position in self.reach(claim).shapes or _has_a_random_shape(claim, position)

    def reach(self, claim: Claim) -> Reach:
        return claim.measured(_of_irregular_values)


class Padding(Undefined):
    """What a row of attention reaches in which every key is masked, and what fast paths change."""

    def reach(self, claim: Claim) -> Reach:
        return claim.measured(_of_padding)

    def explains_shape(self, claim: Claim, position: int) -> bool:
        return position in self.reach(claim).shapes

    def covered(self, claim: Claim, position: int) -> Array | None:
        """A NaN, or all that a sequence gives, is read by somebody unless it is padding."""
        reached, got = super().covered(claim, position), claim.actual[position]
        if reached is None:
            return None
        is_read = _whole_sequences(reached, claim.sample.padding)
        if is_inexact(got):
            is_read = is_read | ~np.isfinite(got)
        return np.asarray(reached & (~is_read | under_padding(claim.sample.padding, got.shape)))

    def note(self, excuse: Excuse, record: InputRecord) -> str:
        return (
            "outputs differ at positions that a generated mask hides, where attention has no key "
            f"left and so no definite value ({record.label})"
        )


def is_all_undefined(claim: Claim) -> bool:
    reach, outputs = Undefined().reach(claim), enumerate(claim.expected)
    return all(reach.is_whole(n) for n, output in outputs if output.is_compared)


def undefined_in(claim: Claim) -> Reach:
    """Under either allowance."""
    first, second = Undefined().reach(claim), Padding().reach(claim)
    both = Reach(dict(first.elements), first.shapes | second.shapes, first.may_raise)
    for position, mask in second.elements.items():
        both.add(position, mask)
    return both


def _of_irregular_values(claim: Claim) -> Reach:
    """What happens on the example too is what the model is meant to do, and excuses nothing."""
    probe, example = claim.sample, claim.example
    reach = Reach(dict(probe.undefined))
    if not probe.is_probe:
        return reach
    for position, (output, usual) in enumerate(zip(probe.expected, example.expected, strict=False)):
        if has_nan([output.value]) and not has_nan([usual.value]):
            reach.add(position, np.isnan(output.value))
    reach.add_runs(probe, claim.reruns.with_undefined_varied(probe, example))
    drawn = claim.measured(_random_on_the_probe_alone)
    for outputs in _other_draws(claim, _DRAWS) if drawn else ():
        for position in drawn:
            output, other = probe.expected[position], outputs[position].value
            reach.add_run(position, output, other)
            if other.shape == output.value.shape:  # The next draw may move it further.
                reach.add(position, np.asarray(other != output.value))
        if drawn <= reach.shapes:
            break
    return reach


def _random_on_the_probe_alone(claim: Claim) -> set[int]:
    drawn = claim.measured(random_outputs) if claim.sample.is_probe else set()
    return drawn and drawn - unrepeatable(claim.reruns, claim.example)


def _has_a_random_shape(claim: Claim, position: int) -> bool:
    shape = claim.sample.expected[position].value.shape
    return position in claim.measured(_random_on_the_probe_alone) and any(
        outputs[position].value.shape != shape
        for outputs in _other_draws(claim, _DRAWS_FOR_A_SHAPE)
    )


def _other_draws(claim: Claim, count: int) -> Iterator[list[Output]]:
    for seed in range(1, count + 1):
        with contextlib.suppress(Exception):  # Such a run excuses nothing.
            outputs = claim.reruns.with_seed(claim.sample.inputs, seed)
            if len(outputs) == len(claim.sample.expected):
                yield outputs


def _of_padding(claim: Claim) -> Reach:
    reach = Reach()
    if claim.sample.is_probe and claim.sample.may_hide_positions:
        reach.add_runs(claim.sample, claim.reruns.with_padding_varied(claim.sample.inputs))
    return reach


def _whole_sequences(reached: Array, padding: Sequence[Array]) -> Array:
    """The items of a batch that are reached throughout, though they have a real position."""
    found = np.zeros(reached.shape, bool)
    for mask in (mask for mask in padding if mask.ndim == 2 and len(mask) in reached.shape):
        batch = reached.shape.index(len(mask))
        others = tuple(axis for axis in range(reached.ndim) if axis != batch)
        found |= np.expand_dims(reached.all(others) & ~mask.all(1), others)
    return found


def _keeps_to(plain: Observation, run: Observation) -> bool:
    return not run.path or plain.keeps_to(run)
