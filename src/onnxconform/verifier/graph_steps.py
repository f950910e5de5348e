"""An ONNX reference's way through `steps`. Its `feedback` works on arrays, once for each side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.steps import (
    Carried,
    Feedback,
    LaterStep,
    Rollout,
    changes_from,
    step_label,
)
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.verifier.references import converted


@dataclass(frozen=True)
class GraphSteps:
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
