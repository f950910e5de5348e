"""What says which outputs are right."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxconform.core.compare import Output, agree
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.core.verdicts import Blame
from onnxconform.verifier.trace import Trace
from onnxconform.verifier.workspace import Activity

Nudge = Callable[[Array], Array]


class Doubt(NamedTuple):
    """Why a mismatch is not the fault of the model under test."""

    blame: Blame
    evidence: str
    advice: str = ""


class Reference(ABC):
    """Only `run` is required. The rest lets a check excuse rounding and explain a failure."""

    name = "the reference"
    activity = Activity("the run of the reference", Blame.UNKNOWN)
    is_specification = False
    """Whether its outputs follow from ONNX's specification, so that no graph can be at fault."""

    @abstractmethod
    def run(self, inputs: NamedValues) -> list[Output]:
        """Raises if it does not take these inputs."""

    def run_again(self, inputs: NamedValues, seed: int) -> list[Output]:
        """With other random numbers, if it draws any."""
        return self.run(inputs)

    def run_in_float64(self, inputs: NamedValues) -> list[Output]:
        return self.run(converted(inputs, lambda x: widen(x) if is_inexact(x) else x))

    def run_nudged(self, inputs: NamedValues, nudge: Nudge) -> list[Output]:
        """With `nudge` applied to the inputs, and to the weights if it has any."""
        return self.run(converted(inputs, nudge))

    def run_with_ties_by_index(self, inputs: NamedValues) -> list[Output] | None:
        """With equal values ordered as ONNX orders them; None if that changes nothing."""
        return None

    def irregularities(self, inputs: NamedValues) -> set[str]:
        """What goes out of range on the way to the outputs, even if they hide it."""
        return set()

    def size_limits(self, inputs: NamedValues, notes: list[str]) -> set[tuple[int, int]]:
        """Each size that its code tests, with the number that the size is compared with."""
        return set()

    def trace(self, inputs: NamedValues) -> Trace | None:
        """The values on the way to the outputs, if it can show them."""
        return None

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        """Whether the reference itself is the cause of a mismatch."""
        return None

    def repeats(self, sample: Sample, seeds: Iterable[int]) -> bool:
        expected = [output.value for output in sample.expected]
        runs = (self.run_again(sample.inputs, seed) for seed in seeds)
        return all(agree(expected, [output.value for output in run]) for run in runs)


@dataclass(frozen=True)
class Stored(Reference):
    """Outputs that were written down, for those inputs and no others."""

    samples: Sequence[Sample]

    def run(self, inputs: NamedValues) -> list[Output]:
        for sample in self.samples:
            if sample.inputs is inputs:
                return list(sample.expected)
        raise LookupError("no outputs are stored for these inputs")


@dataclass(frozen=True)
class Formula(Reference):
    """One operator worked out in NumPy. A floating-point result takes its first input's dtype."""

    function: Callable[..., Array]
    is_specification = True

    def run(self, inputs: NamedValues) -> list[Output]:
        arrays = list(inputs.values())
        with np.errstate(all="ignore"):
            result = np.array(self.function(*arrays))
        is_computed = arrays and result.dtype.kind == "f"
        return [Output("out", result.astype(arrays[0].dtype) if is_computed else result)]


def converted(inputs: NamedValues, convert: Callable[[Array], Array]) -> NamedValues:
    """Sequences and empty optionals stay as they are."""
    return {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
