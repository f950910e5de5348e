"""What says which outputs are right."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxconform.comparison.run import Choice, Nudge, Reordered
from onnxconform.core.compare import Output, compare
from onnxconform.core.errors import describe
from onnxconform.core.operators import Operators
from onnxconform.core.sample import NamedValues, Observation, Sample, Site
from onnxconform.core.tolerance import Array, Tolerance, is_inexact, widen
from onnxconform.core.verdicts import Blame
from onnxconform.verifier.trace import Trace
from onnxconform.verifier.workspace import Activity

# Without a view inside, a model is taken to touch this many elements for each that goes in or out.
_DEPTH = 100
LARGEST_IN_OUTLINE = 1 << 22
"""An outline needs no values for an array with more elements than this."""


class Doubt(NamedTuple):
    """Why a mismatch is not the fault of the model under test."""

    blame: Blame
    evidence: str
    advice: str = ""


class Layer(NamedTuple):
    name: str
    has_weights: bool = False
    """Matrices or kernels, as opposed to the vectors of a norm."""


INPUTS = Layer("the rounding of the inputs")
LayerVisitor = Callable[[Layer, Array], Array | None]
"""Is given a layer and a result of it, and returns what the run is to go on with instead."""


class Reference(ABC):
    """Only `run` is required. The rest guides probes, excuses rounding and explains failures."""

    name = "the reference"
    activity = Activity("the run of the reference", Blame.UNKNOWN)
    is_run = True
    """Whether it runs code while outputs are compared, and so may be what crashes then."""
    is_specification = False
    """Whether its outputs follow from ONNX's specification, so that no graph can be at fault."""

    @property
    def shows_its_work(self) -> bool:
        """Whether an observation's `work` is measured."""
        return False

    @property
    def has_unseen_loops(self) -> bool:
        """Whether a larger size may take far longer than an observation's `work` suggests."""
        return not self.shows_its_work

    @abstractmethod
    def run(self, inputs: NamedValues) -> list[Output]:
        """Raises if it does not take these inputs."""

    def run_again(self, inputs: NamedValues, seed: int) -> list[Output]:
        """With other random numbers, if it draws any."""
        return self.run(inputs)

    def run_in_turn(self, series: Sequence[NamedValues]) -> list[list[Output]]:
        """One call after another, each with the state that the last one left, until one raises."""
        return list(map(self.run, series))

    def run_with_ties(self, inputs: NamedValues, attempt: int) -> Reordered | None:
        """With open orders chosen anew, at attempt 0 as ONNX has them. None if it has none."""
        return None

    def choices(self, inputs: NamedValues) -> list[Choice]:
        """Those of operators such as `topk` and `argmax`, by which an index can be judged."""
        return []

    def observe(self, inputs: NamedValues) -> Observation:
        """A run that does not raise, with as much of its path as the reference can show."""
        return observed(self.run, inputs)

    def observe_example(self, example: Sample, notes: list[str]) -> Observation:
        return observed(lambda _: list(example.expected), example.inputs)

    def observe_lines(self, inputs: NamedValues) -> Observation:
        """With each line of the model's code as a step. This is slow, and only for reports."""
        return self.observe(inputs)

    def observe_forced(self, inputs: NamedValues, decision: Site, outcome: float) -> Observation:
        """With that truth value or number as the decision's first outcome, whatever the inputs."""
        return self.observe(inputs)

    def observe_frozen(self, inputs: NamedValues, site: Site | None = None) -> Observation:
        """With the example's outcomes for the decisions at that site, or for all: as if traced."""
        return self.observe(inputs)

    def repeated_tests(self, inputs: NamedValues) -> set[Site]:
        """The branches whose condition is one that an earlier branch of the run has tested."""
        return set()

    def observe_in_float64(self, inputs: NamedValues) -> Observation:
        return self.observe(converted(inputs, lambda x: widen(x) if is_inexact(x) else x))

    def observe_nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        """With the inputs nudged, and the weights and intermediate results if it can."""
        return self.observe(converted(inputs, nudge))

    def outline(self, inputs: NamedValues, *, lines: bool = False) -> Observation:
        """The path and the work for inputs of these shapes, as far as they need no computing."""
        return Observation()

    def observe_undefined(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        """Runs with other values wherever the probe's are arbitrary and the example's are not.

        Seen from outside, that is each infinity of an output that has none on the example.
        """
        outputs = list(probe.expected)
        for n, (output, usual) in enumerate(zip(outputs, example.expected, strict=False)):
            if is_inexact(x := output.value) and not np.isinf(usual.value).any():
                outputs[n] = replace(output, value=np.where(np.isinf(x), np.zeros_like(x), x))
        yield Observation(outputs)

    def observe_padding(self, inputs: NamedValues) -> Iterator[Observation]:
        """Runs with other weights for each row of attention in which every key is masked."""
        return iter(())

    def operators(self, inputs: NamedValues, notes: list[str]) -> Operators:
        """Those of PyTorch that it calls."""
        return {}

    def trace(self, inputs: NamedValues) -> Trace | None:
        """The values on the way to the outputs, if it can show them."""
        return None

    def run_by_layer(self, inputs: NamedValues, visit: LayerVisitor) -> None:
        """Show `visit` each floating-point result on the way, if there is a way to stop there."""
        return

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        """Whether the reference itself is the cause of a mismatch."""
        return None

    def repeats(self, sample: Sample, seeds: Iterable[int]) -> bool:
        return all(gives_the_same(sample, self.run_again(sample.inputs, seed)) for seed in seeds)


@dataclass(frozen=True)
class Stored(Reference):
    """Outputs that were written down, for those inputs and no others."""

    samples: Sequence[Sample]
    is_run = False

    def run(self, inputs: NamedValues) -> list[Output]:
        return list(self._sample(inputs).expected)

    def run_with_ties(self, inputs: NamedValues, attempt: int) -> Reordered | None:
        sample = self._sample(inputs)
        if attempt >= len(sample.other_orders):
            return None
        pairs = zip(sample.expected, sample.other_orders[attempt], strict=True)
        return Reordered("the model", [replace(output, value=x) for output, x in pairs])

    def _sample(self, inputs: NamedValues) -> Sample:
        for sample in self.samples:
            if sample.inputs is inputs:
                return sample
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


def gives_the_same(sample: Sample, outputs: Sequence[Output] | None) -> bool:
    """Whether another run of the reference does, in the outputs that are compared."""
    values = [output.value for output in outputs or ()]
    return compare(sample.expected, values, Tolerance()) is None


def observed(run: Callable[[NamedValues], list[Output]], inputs: NamedValues) -> Observation:
    """A run that is seen only from outside."""
    try:
        outputs = run(inputs)
    except Exception as error:
        return Observation(error=describe(error))
    arrays = [x for x in inputs.values() if isinstance(x, np.ndarray)]
    sizes = [array.size for array in (*arrays, *(output.value for output in outputs))]
    return Observation(outputs, work=_DEPTH * sum(sizes), largest=max(sizes, default=0))


def converted(inputs: NamedValues, convert: Callable[[Array], Array]) -> NamedValues:
    """Sequences and empty optionals stay as they are."""
    return {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
