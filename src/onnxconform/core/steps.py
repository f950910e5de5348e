"""Calls that each take their inputs from the last one, with each side carrying its own state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxconform.core.errors import UsageError, describe, unknown_name
from onnxconform.core.introspection import with_origin
from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import LaterCall, NamedValues, Observation, Sample, converted
from onnxconform.core.tolerance import Array, is_inexact

Feedback = Callable[[dict[str, Any], Any], Mapping[str, Any]]
"""From a call's arguments by name and what it returned, to the arguments that are to change."""


class Carried(NamedTuple):
    inputs: NamedValues
    """For the next step. Their integers and booleans are the reference's."""
    chose_otherwise: bool = False
    """Whether this side's own would have been others."""


Carry = Callable[[NamedValues, Sequence[Array]], Carried]
"""One step's feedback, as a function of any side's inputs and outputs for that step."""


@dataclass(eq=False)
class Rollout:
    """The steps that follow from one input, as far as the reference has taken them."""

    first: NamedValues
    carries: list[Carry] = field(default_factory=list)
    """`carries[0]` leads from step 1 to step 2."""
    changing_calls: dict[int, NamedValues] = field(default_factory=dict)
    """By step, the reference's inputs since the first call that changed the model itself."""
    variants: defaultdict[Hashable, Follower] = field(default_factory=lambda: defaultdict(Follower))
    """The reference itself, in each of the other ways in which it has been made to round."""

    def calls_before(self, number: int) -> list[NamedValues]:
        return [inputs for step, inputs in self.changing_calls.items() if step < number]


class FirstStep(dict[str, Any]):
    """A model's inputs for its first step, which other models may have had a hand in."""

    def __init__(self, right: NamedValues, steps_before: int) -> None:
        super().__init__(right)
        self.right = right
        """The reference's."""
        self.steps_before = steps_before

    def with_own(self, values: NamedValues) -> FirstStep:
        own = FirstStep(self.right, self.steps_before)
        own.update(values)
        return own


class LaterStep(LaterCall):
    """The reference's inputs for a step after the first."""

    def __init__(self, inputs: NamedValues, rollout: Rollout, number: int) -> None:
        super().__init__(inputs, rollout.calls_before(number))
        self.rollout = rollout
        self.number = number


class _Position(NamedTuple):
    carries: list[Carry]
    """It tells the rollout, without the cycle that would keep all its states in memory."""
    number: int
    inputs: NamedValues
    outputs: Sequence[Array]


class Follower:
    """One side's way through a rollout. It goes on from where it was, so each step is run once."""

    def __init__(self) -> None:
        self._last: _Position | None = None

    def carried_to(
        self, step: LaterStep, run: Callable[[NamedValues, int], Sequence[Array]]
    ) -> Carried:
        """This side's inputs for the step. `run` takes it through the steps that it has missed."""
        carries, last = step.rollout.carries, self._last
        if last is None or last.carries is not carries or last.number >= step.number:
            last = _Position(carries, 1, step.rollout.first, run(step.rollout.first, 1))
        for number in range(last.number + 1, step.number):
            inputs = carries[number - 2](last.inputs, last.outputs).inputs
            last = _Position(carries, number, inputs, run(inputs, number))
        return carries[step.number - 2](last.inputs, last.outputs)

    def record(self, step: LaterStep, inputs: NamedValues, outputs: Sequence[Array]) -> None:
        self._last = _Position(step.rollout.carries, step.number, inputs, outputs)


def step_label(number: int, start: Sample) -> str:
    before = start.inputs.steps_before if isinstance(start.inputs, FirstStep) else 0
    return f"step {before + number} from {start.label}"


def changes_from(
    feedback: Feedback | None, arguments: dict[str, Any], returned: Any, label: str
) -> dict[str, Any]:
    """`label` is that of the step which has just been run."""
    if feedback is None:
        return {}
    names = list(arguments)
    try:
        changes = feedback(arguments, returned)
    except Exception as error:
        raise UsageError(f"feedback raises after {label}: {with_origin(error)}") from error
    if not isinstance(changes, Mapping) or not changes:
        raise UsageError(
            f"feedback gave {changes!r:.60} after {label}, which names no argument; "
            f"return a dict with some of the keys {', '.join(names)}"
        )
    for name in changes:
        if name not in names:
            raise UsageError(f"feedback after {label}: {unknown_name('argument', name, names)}")
    return dict(changes)


def observed_from_the_start(
    inputs: NamedValues, variant: Hashable, observe: Callable[[NamedValues], Observation]
) -> Observation:
    """For a later step, with all the steps before it run in the same way, so that drift adds up."""
    if not isinstance(inputs, LaterStep):
        return observe(inputs)
    rollout, follower = inputs.rollout, inputs.rollout.variants[variant]

    def outputs_at(own: NamedValues, number: int) -> list[Array]:
        seen = observe(LaterCall(own, rollout.calls_before(number)))
        if seen.outputs is None:
            raise RuntimeError(seen.error)
        return [output.value for output in seen.outputs]

    try:
        own = follower.carried_to(inputs, outputs_at).inputs
    except Exception as error:  # Such a run excuses nothing, so the difference is reported.
        return Observation(error=describe(error))
    seen = observe(LaterCall(own, inputs.earlier))
    if seen.outputs is not None:
        follower.record(inputs, own, [output.value for output in seen.outputs])
    return seen


@dataclass(frozen=True)
class GraphSteps:
    """An ONNX reference's way through `steps`. Its `feedback` is called once for each side."""

    steps: int
    feedback: Feedback | None
    as_arguments: Callable[[NamedValues], NamedValues]
    """From a sample's inputs to what the caller is shown."""
    as_inputs: Callable[[NamedValues, str], NamedValues]
    """The way back, given the step's label."""
    sample_for: Callable[[str, NamedValues], Sample]

    def __call__(self, start: Sample, notes: list[str]) -> Iterator[Sample]:
        rollout, sample = Rollout(start.inputs), start
        for number in range(2, self.steps + 1):
            paths = [output.path for output in sample.expected]
            step = _FeedingBack(self, paths, start, number)
            new = step.fed_back(sample.inputs, [output.value for output in sample.expected])
            step.choices = {name: x for name, x in new.items() if not _is_state(x)}
            rollout.carries.append(step)
            sample = self.sample_for(step_label(number, start), LaterStep(new, rollout, number))
            yield sample


class _FeedingBack:
    """A `Carry`."""

    def __init__(self, steps: GraphSteps, paths: Sequence[str], start: Sample, number: int) -> None:
        self.choices: NamedValues = {}
        self._steps, self._paths, self._start, self._number = steps, paths, start, number

    def __call__(self, inputs: NamedValues, outputs: Sequence[Array]) -> Carried:
        own = self.fed_back(inputs, outputs)
        differs = not all(np.array_equal(own[name], x) for name, x in self.choices.items())
        return Carried({**own, **self.choices}, differs)

    def fed_back(self, inputs: NamedValues, outputs: Sequence[Array]) -> NamedValues:
        steps, paths = self._steps, self._paths
        arguments = steps.as_arguments(inputs)
        returned = ByOutput(dict(zip(paths, map(np.copy, outputs), strict=True)), paths)
        last, following = (step_label(self._number - n, self._start) for n in (1, 0))
        shown = dict(converted(arguments, np.copy))
        changes = changes_from(steps.feedback, shown, returned, last)
        return steps.as_inputs({**arguments, **changes}, following)


def _is_state(value: object) -> bool:
    return not isinstance(value, np.ndarray) or is_inexact(value)
