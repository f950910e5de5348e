"""What says which outputs are right."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnxconform.comparison.run import Reordered, Reruns, RunFunction, observed
from onnxconform.core.compare import Output, compare
from onnxconform.core.draws import OFFSETS
from onnxconform.core.operators import Operators
from onnxconform.core.places import Place, Site
from onnxconform.core.sample import NamedValues, Observation, Occurrence, Sample
from onnxconform.core.tolerance import Array, Tolerance
from onnxconform.core.verdicts import Blame
from onnxconform.verifier.trace import Trace
from onnxconform.verifier.workspace import Activity

LARGEST_IN_OUTLINE = 1 << 22
"""An outline needs no values for an array with more elements than this."""


class Doubt(NamedTuple):
    """Why a mismatch is not the fault of the model under test."""

    blame: Blame
    evidence: str


class Layer(NamedTuple):
    name: str
    has_weights: bool = False
    """Matrices or kernels, as opposed to the vectors of a norm."""


INPUTS = Layer("the rounding of the inputs")
LayerVisitor = Callable[[Layer, Array], Array | None]
"""Is given a layer and a result of it, and returns what the run is to go on with instead."""


class Reference(ABC):
    """Only `run` is required. Each ability has a default that takes it for a black box.

    The abilities are views that keep no state, so that no cycle holds a model in memory.
    """

    name = "the reference"
    activity = Activity("the run of the reference", Blame.UNKNOWN)
    is_run = True
    """Whether it runs code while outputs are compared, and so may be what crashes then."""
    may_have_own_draws = False
    """Ones that are not shared, as Python's or `multinomial`'s, and that an export may freeze."""
    is_specification = False
    """Whether its outputs follow from ONNX's specification, so that no graph can be at fault."""

    @property
    def draws(self) -> int:
        """How many of the example's draws it takes from the tables, for a graph to share."""
        return 0

    def with_own_draws(self) -> Reference:
        """For a graph that cannot share them. Other seeds then change all of its draws."""
        return self

    @abstractmethod
    def run(self, inputs: NamedValues) -> list[Output]:
        """Raises if it does not take these inputs."""

    @property
    def paths(self) -> Paths:
        return Paths(self.run)

    @property
    def reruns(self) -> Reruns:
        return Reruns(self.run)

    @property
    def internals(self) -> Internals:
        return Internals()

    def operators(self, inputs: NamedValues, notes: list[str]) -> Operators:
        """Those of PyTorch that it calls."""
        return {}

    def index_of(self, name: str) -> str:
        """The subscript by which the caller's `where` finds that input."""
        return f'["{name}"]'

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        """Whether the reference itself is the cause of a mismatch."""
        return None

    def repeats(self, sample: Sample, seeds: Iterable[int]) -> bool:
        runs = (self.reruns.with_seed(sample.inputs, seed) for seed in seeds)
        return all(gives_the_same(sample, outputs) for outputs in runs)


class Paths:
    """The way that a run takes through the reference, which guides probes and coverage."""

    def __init__(self, run: RunFunction) -> None:
        self._run = run

    @property
    def shows_its_work(self) -> bool:
        """Whether an observation's `work` is measured."""
        return False

    @property
    def has_unseen_loops(self) -> bool:
        """Whether a larger size may take far longer than an observation's `work` suggests."""
        return not self.shows_its_work

    def observe(self, inputs: NamedValues) -> Observation:
        """A run that does not raise, with as much of its path as the reference can show."""
        return observed(self._run, inputs)

    def of_example(self, example: Sample, notes: list[str]) -> Observation:
        return observed(lambda _: list(example.expected), example.inputs)

    def by_line(self, inputs: NamedValues) -> Observation:
        """With each line of the model's code as a step. This is slow, and only for reports."""
        return self.observe(inputs)

    def forced(self, inputs: NamedValues, decision: Site, outcome: float) -> Observation:
        """With that truth value or number as the decision's first outcome, whatever the inputs."""
        return self.observe(inputs)

    def frozen(self, inputs: NamedValues, site: Site | None = None) -> Observation:
        """With the example's outcomes for the decisions at that site, or for all: as if traced."""
        return self.observe(inputs)

    def outline(self, inputs: NamedValues, *, lines: bool = False) -> Observation:
        """The path and the work for inputs of these shapes, as far as they need no computing."""
        return Observation()

    def repeated_tests(self, inputs: NamedValues) -> set[Site]:
        """The branches whose condition is one that an earlier branch of the run has tested."""
        return set()


class Escape(NamedTuple):
    """A value or a size that Python code takes out of a tensor."""

    place: Place
    value: Any


class TracedRun(NamedTuple):
    escapes: Mapping[Occurrence, Escape]
    outputs: Sequence[Output] | None
    """None if it raised."""
    raised_at: Site | None = None


class Internals:
    """The values between inputs and outputs, by which a diagnosis finds the place of a fault."""

    def trace(self, inputs: NamedValues, seed: int = 0) -> Trace | None:
        """None if the reference cannot show them."""
        return None

    def trace_as_exported(self, inputs: NamedValues, kept: Mapping[Occurrence, Any]) -> Trace:
        """Of a run like `traced`, with sizes among its values, and no outputs if it raises."""
        return Trace()

    def traced(self, inputs: NamedValues, kept: Mapping[Occurrence, Any]) -> TracedRun:
        """A run as a tracer sees it, in which Python gets the `kept` values in place of its own."""
        return TracedRun({}, None)

    def lines_that_draw(self, inputs: NamedValues) -> list[Place]:
        """Or that change a variable outside the model, which makes it as unrepeatable."""
        return []

    def line_that_keeps_state(
        self, earlier: Sequence[NamedValues], inputs: NamedValues
    ) -> Place | None:
        """The first by which the earlier calls change what these inputs give."""
        return None

    def run_by_layer(self, inputs: NamedValues, visit: LayerVisitor) -> None:
        """Show `visit` each floating-point result on the way, if there is a way to stop there."""


@dataclass(frozen=True)
class Stored(Reference):
    """Outputs that were written down, for those inputs and no others."""

    samples: Sequence[Sample]
    traits: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Fields of an `Observation` of the reference that is no longer at hand."""
    is_run = False

    @property
    def draws(self) -> int:
        return len(self.samples[0].inputs.get(OFFSETS, ()))

    def run(self, inputs: NamedValues) -> list[Output]:
        for sample in self.samples:
            if sample.inputs is inputs:
                return list(sample.expected)
        raise LookupError("no outputs are stored for these inputs")

    @property
    def reruns(self) -> Reruns:
        return StoredReruns(self.run)

    @property
    def paths(self) -> Paths:
        return _StoredPaths(self)


class _StoredPaths(Paths):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.run)
        self._traits = stored.traits

    def observe(self, inputs: NamedValues) -> Observation:
        return replace(super().observe(inputs), **self._traits)


class StoredReruns(Reruns):
    def with_ties(self, sample: Sample, attempt: int) -> Reordered | None:
        if attempt >= len(sample.other_orders):
            return None
        pairs = zip(sample.expected, sample.other_orders[attempt], strict=True)
        return Reordered("the model", [replace(output, value=x) for output, x in pairs])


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
