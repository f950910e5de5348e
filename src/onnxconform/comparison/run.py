"""What a comparator is given: one run of the model, and ways to run the reference again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import onnx

from onnxconform.comparison.float16 import Float16Runs
from onnxconform.comparison.noise import Choice, Nudge
from onnxconform.core.compare import Output
from onnxconform.core.errors import describe
from onnxconform.core.sample import NamedValues, Observation, Sample, converted
from onnxconform.core.tolerance import Array, is_inexact, widen

RunFunction = Callable[[NamedValues], list[Output]]
# Without a view inside, a model is taken to touch this many elements for each that goes in or out.
_DEPTH = 100


@dataclass(frozen=True)
class Run:
    sample: Sample
    expected: Sequence[Output]
    """The sample's, with their masks."""
    actual: Sequence[Array]
    model: onnx.ModelProto
    paths: Observable
    reruns: Reruns
    example: Sample
    shown: Collection[str] = ()
    """The outputs of which an earlier input has shown the values."""
    in_float16: Float16Runs | None = None
    """If the backend computes float32 graphs in that."""


class Observable(Protocol):
    """As much of a reference's `Paths` as a comparator needs."""

    def observe(self, inputs: NamedValues) -> Observation: ...

    def frozen(self, inputs: NamedValues) -> Observation: ...


class Reruns:
    """The other right ways in which a reference can run, by which allowances are measured."""

    def __init__(self, run: RunFunction) -> None:
        self._run = run

    def with_seed(self, inputs: NamedValues, seed: int) -> list[Output]:
        """With other random numbers, if it draws any."""
        return self._run(inputs)

    def in_turn(self, series: Sequence[NamedValues]) -> list[list[Output]]:
        """One call after another, each with the state that the last one left, until one raises."""
        return list(map(self._run, series))

    def in_float64(self, inputs: NamedValues) -> Observation:
        return observed(self._run, converted(inputs, lambda x: widen(x) if is_inexact(x) else x))

    def nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        """With the inputs nudged, and the weights and intermediate results if it can."""
        return observed(self._run, converted(inputs, nudge))

    def with_ties(self, sample: Sample, attempt: int) -> Reordered | None:
        """With open orders chosen anew, at attempt 0 as ONNX has them. None if it has none."""
        return None

    def choices(self, inputs: NamedValues) -> list[Choice]:
        """Those of operators such as `topk` and `argmax`, by which an index can be judged."""
        return []

    def with_undefined_varied(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        """Runs with other values wherever the probe's are arbitrary and the example's are not.

        Seen from outside, that is each infinity of an output that has none on the example.
        """
        outputs = list(probe.expected)
        for n, (output, usual) in enumerate(zip(outputs, example.expected, strict=False)):
            if is_inexact(x := output.value) and not np.isinf(usual.value).any():
                outputs[n] = replace(output, value=np.where(np.isinf(x), np.zeros_like(x), x))
        yield Observation(outputs)

    def with_padding_varied(self, inputs: NamedValues) -> Iterator[Observation]:
        """Runs with other weights for each row of attention in which every key is masked."""
        return iter(())


def observed(run: RunFunction, inputs: NamedValues) -> Observation:
    """A run that is seen only from outside."""
    try:
        outputs = run(inputs)
    except Exception as error:
        return Observation(error=describe(error))
    arrays = [x for x in inputs.values() if isinstance(x, np.ndarray)]
    sizes = [array.size for array in (*arrays, *(output.value for output in outputs))]
    return Observation(outputs, work=_DEPTH * sum(sizes), largest=max(sizes, default=0))


class Reordered(NamedTuple):
    """A run in which an operator has made another of the choices that it is free to make."""

    operator: str
    outputs: list[Output]
