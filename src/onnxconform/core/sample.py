"""One input of a model, the outputs that are right for it, and what the reference did on it."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.places import Site
from onnxconform.core.tolerance import Array

NamedValues = Mapping[str, Any]
"""A value for each input: an array, or a list of arrays for a sequence."""
MASKED = -9000.0
"""What an additive mask holds where it hides a position is at most this."""


class PathStep(NamedTuple):
    """One call of an operator. If it gave Python a truth value, that is its `outcome`."""

    site: Site
    operator: str
    outcome: bool | None = None


class Decision(NamedTuple):
    """A value that depends on the inputs and leaves a tensor, so that a tracer would freeze it."""

    site: Site
    outcome: Hashable
    sources: frozenset[str]
    """The inputs that it is computed from."""
    position: int
    """In the path."""
    value: Any = None
    """For the example, what Python got: the very thing that a tracer would keep."""

    @property
    def is_branch(self) -> bool:
        return isinstance(self.outcome, bool)


Occurrence = tuple[Site, int]
"""A decision's site, and how often the run had been there before."""


@dataclass
class IntegerUses:
    """What a model does with an integer input, from which follows what values it is meant for."""

    rows_of_table: int | None = None
    """Of a table in which the model looks it up, as an embedding does."""
    is_index: bool = False
    names_groups: bool = False
    """It says where values are added up, so it is meant to have repeats."""
    is_divided: bool = False
    """Or shifted, or reduced by a modulus, all of which treat negative numbers in their own way."""
    is_divisor: bool = False


@dataclass(eq=False)
class Observation:
    outputs: list[Output] | None = None
    """None if the reference raised, or the run was cut short."""
    error: str = ""
    """What the reference raised."""
    is_refusal: bool = False
    """Whether the model's own code raised that, as opposed to an operator."""
    is_cut_short: bool = False
    work: int = 0
    """Roughly the number of elements read and written. Budgets are counted in it."""
    largest: int = 0
    """The number of elements in the largest value."""
    path: list[PathStep] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    escapes: dict[Site, list[float]] = field(default_factory=dict)
    """The decisions that gave Python numbers, each with those that are written in its function."""
    arguments: list[Hashable] = field(default_factory=list)
    """The numbers and strings that operators were given after the first of the `escapes`."""
    input_shapes: list[tuple[int, ...]] = field(default_factory=list)
    numbers: dict[str, dict[float, None]] = field(default_factory=dict)
    """By input, in order: what values computed from it were compared with."""
    uses: defaultdict[str, IntegerUses] = field(default_factory=lambda: defaultdict(IntegerUses))
    """By input."""
    size_limits: dict[tuple[int, int], Site] = field(default_factory=dict)
    """Each size that Python code compared with a number, and that number."""
    numbers_beside_sizes: set[int] = field(default_factory=set)
    """Those that are written in the functions which read a size."""
    tables: set[tuple[int | None, int]] = field(default_factory=set)
    """For each table of positions, how many rows were read, if that is known, and its length."""
    joined_sizes: set[int] = field(default_factory=set)
    """Those of the axes along which tensors were concatenated."""
    broadcasts: set[tuple[Site, int]] = field(default_factory=set)
    """Where, and along which axis from the end, one element was spread over a weight's many."""
    reads_sizes: bool = False
    has_data_dependent_shapes: bool = False
    finds_positions: bool = False
    """Whether it asks where an extreme is, as `argmax` does."""
    orders_values: bool = False
    """Whether it calls an operator that may leave an order open, as `topk` does."""
    is_quantized: bool = False
    quantization_steps: set[float] = field(default_factory=set)
    """Of the results that were computed and rounded to a step in one go."""
    inputs_read: frozenset[str] = frozenset()
    """Those whose values reach an output or a decision."""
    lost_writes: tuple[str, ...] = ()
    """The inputs that were written into and not returned."""
    state_changed: tuple[str, ...] = ()
    """The parts of the model that the call changed, or may have."""

    @functools.cached_property
    def occurrences(self) -> dict[Occurrence, Decision]:
        return dict(self._numbered())

    @functools.cached_property
    def branches(self) -> frozenset[PathStep]:
        """The path without its order or the number of turns in its loops."""
        return frozenset(self.path)

    def keeps_to(self, other: Observation) -> bool:
        """Whether the two runs take the same branches, as often each way."""
        return self.branches == other.branches and self._truths() == other._truths()

    def has_other_arguments(self, other: Observation) -> bool:
        """On one path and at one size, as in `x * (2 if float(x.sum()) > 100 else 1)`."""
        is_comparable = self.input_shapes == other.input_shapes and self.branches == other.branches
        return is_comparable and self.arguments != other.arguments

    def _truths(self) -> list[PathStep]:
        return [step for step in self.path if step.outcome is not None]

    def _numbered(self) -> Iterator[tuple[Occurrence, Decision]]:
        visits: Counter[Site] = Counter()
        for decision in self.decisions:
            yield (decision.site, visits[decision.site]), decision
            visits[decision.site] += 1


def fork(usual: Observation, other: Observation) -> int | None:
    """The first position at which two paths differ; None if one only ends before the other."""
    steps = enumerate(zip(usual.path, other.path, strict=False))
    return next((position for position, (first, second) in steps if first != second), None)


def first_changed(usual: Observation, other: Observation) -> tuple[Decision, Decision] | None:
    """The first decision that came out otherwise, as each of the two made it."""
    for occurrence, decision in other.occurrences.items():
        before = usual.occurrences.get(occurrence)
        if before is not None and before.outcome != decision.outcome:
            return before, decision
    return None


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    inputs: NamedValues
    expected: Sequence[Output]
    generated: bool = False
    may_hide_positions: bool = False
    """Whether a mask, an id or a length in it is generated, and so may make padding."""
    padding: Sequence[Array] = ()
    """For each generated padding mask, the positions that it hides."""
    caveat: str = ""
    """Why the model may not be meant for it. If it fails, this is noted and the check goes on."""
    observation: Observation | None = None
    """Of the reference's run, for a probe."""
    magnification: float = 1.0
    """How many times as large as the example's its values are, where that is far more."""
    is_typical: bool = True
    """Whether its floating-point values are the caller's own, so that any calibration holds."""
    undefined: Mapping[int, Array] = field(default_factory=dict)
    """By output, the elements for which a reference that is no longer at hand had no value."""
    also_right: Sequence[Array] = ()
    """Other outputs, which a reference that is no longer at hand put down to rounding or ties."""
    other_orders: Sequence[Sequence[Array]] = ()
    """The outputs of such a reference with equal values in other orders, if that changes them."""

    @property
    def is_probe(self) -> bool:
        return self.observation is not None


class LaterCall(dict[str, Any]):
    """Inputs for a model that has been called with `earlier`, and keeps what those calls left."""

    def __init__(self, inputs: NamedValues, earlier: Sequence[NamedValues]) -> None:
        super().__init__(inputs)
        self.earlier = earlier


def earlier_calls(inputs: NamedValues) -> Sequence[NamedValues]:
    return inputs.earlier if isinstance(inputs, LaterCall) else ()


def under_padding(padding: Iterable[Array], shape: tuple[int, ...]) -> Array:
    """Of an output, the elements at padded positions, along its first axes with a mask's sizes."""
    found = np.zeros(shape, bool)
    for mask in padding:
        in_order = list(itertools.combinations(range(len(shape)), mask.ndim))
        sequence_first = [(1, 0)] if mask.ndim == 2 <= len(shape) else []
        for axes in (*in_order[:1], *sequence_first, *in_order[1:]):
            if tuple(shape[axis] for axis in axes) == mask.shape:
                found |= mask[tuple(np.indices(shape, sparse=True)[axis] for axis in axes)]
                break
    return found


def converted(inputs: NamedValues, convert: Callable[[Array], Array]) -> NamedValues:
    """Sequences and empty optionals stay as they are."""
    return {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}


def line_before_the_fork(first: Observation, second: Observation) -> Site | None:
    """The last line that two runs have in common, if they were observed line by line."""
    position = fork(first, second)
    common = first.path[: min(len(first.path), len(second.path)) if position is None else position]
    lines = [step.site for step in common if step.operator == "line"]
    return lines[-1] if lines else next((step.site for step in reversed(common)), None)
