"""What a verification has covered: how each input ended, and which decisions that has tested."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from onnxconform.comparison.allowances.allowance import Claim
from onnxconform.comparison.allowances.undefined import Reach, undefined_in
from onnxconform.comparison.comparators import Comparator
from onnxconform.comparison.judgements import (
    Dropped,
    Excused,
    Failed,
    InputRecord,
    Judgement,
    Showing,
    doubts_in,
    notes_on,
    showing,
)
from onnxconform.comparison.run import Run
from onnxconform.core.compare import Output
from onnxconform.core.failure import Failure
from onnxconform.core.limits import resident_bytes
from onnxconform.core.places import Site
from onnxconform.core.result import Coverage
from onnxconform.core.sample import (
    LaterCall,
    NamedValues,
    Observation,
    Occurrence,
    PathStep,
    Sample,
    earlier_calls,
    first_changed,
    fork,
)
from onnxconform.core.tolerance import Array
from onnxconform.graph.dataflow import Dataflow, selects_by_value
from onnxconform.graph.reading import fed_inputs
from onnxconform.verifier.axes import DynamicAxis, fixed_sizes
from onnxconform.verifier.references import Paths, Reference, gives_the_same

# A probe may add this many bytes, or as many as the process holds, and this many more for each
# element of the example's largest value. One of another size may add several times that.
_LEAST_ROOM, _ROOM_PER_ELEMENT, _FOR_OTHER_SIZES = 1 << 30, 64, 4
# Memory may grow with the square of an input, as for attention. This growth then fills the room.
_FAR_LARGER = 2
# A guard raises at once, but may first read a few values for its message.
_STEPS_AFTER_A_GUARD = 8
# The first input to take a branch is often one, such as zeros, on which both branches agree.
_INPUTS_PER_BRANCH = 4
# Forcing numbers may do the larger of this much work and that of this many runs of the example.
_WORK, _RUNS = 1 << 27, 4
_UNCHANGED = "no input changed"


@dataclass
class CoverageTracker:
    """Sources of inputs read it to choose what to try next, and it becomes the coverage."""

    reference: Reference
    example: Sample
    model: onnx.ModelProto
    axes: Sequence[DynamicAxis]
    comparator: Comparator
    """Once the caller's inputs are through, that for probes."""
    notes: list[str]
    is_straight_line: bool
    records: list[InputRecord] = field(default_factory=list)
    another: Sample | None = None
    """The first sample after the example that passed."""
    changes_state: Sample | None = None
    """The first sample on which the call changed the model."""
    shown: set[str] = field(default_factory=set)
    """The outputs of which some record shows the values."""
    doublings: int = 0
    """Of a probe's room in memory, for a model whose example needs more."""

    @property
    def paths(self) -> Paths:
        return self.reference.paths

    @functools.cached_property
    def usual(self) -> Observation:
        """Of the example."""
        if self.is_straight_line:
            return Observation(list(self.example.expected))
        return self.paths.of_example(self.example, self.notes)

    @functools.cached_property
    def decisions(self) -> Decisions:
        return Decisions(self.paths, self.example, self.usual)

    @property
    def example_failed(self) -> bool:
        return bool(self.records) and isinstance(self.records[0].judgement, Failed)

    @property
    def has_compared_the_last(self) -> bool:
        return self.records[-1].was_compared

    def room_for(self, inputs: NamedValues) -> int:
        """The bytes by which the reference, or the model, may grow the process on a probe."""
        is_resized = shapes_of(inputs) != self._usual_shapes
        return (self._room << self.doublings) * (_FOR_OTHER_SIZES if is_resized else 1)

    def may_outgrow_its_room(self, inputs: NamedValues) -> bool:
        """Whether a right graph may need far more memory on these than on the example."""
        usual = self._usual_shapes
        is_far_larger = any(
            math.prod(map(max, shape, usual[name])) >= _FAR_LARGER * math.prod(usual[name])
            for name, shape in shapes_of(inputs).items()
            if shape != usual.get(name, shape)
        )
        return is_far_larger or Dataflow(self.model).has_computed_sizes()

    def run_of(self, sample: Sample, expected: Sequence[Output], actual: Sequence[Array]) -> Run:
        paths, reruns = self.paths, self.reference.reruns
        return Run(sample, expected, actual, self.model, paths, reruns, self.example, self.shown)

    def undefined_in(self, probe: Sample) -> Reach:
        return undefined_in(Claim(**vars(self.run_of(probe, probe.expected, ()))))

    def drop(self, label: str, dropped: Dropped) -> None:
        self.records.append(InputRecord(label, True, dropped))

    def record(self, sample: Sample, judgement: Judgement, expected: Sequence[Output] = ()) -> None:
        """`expected` are the sample's outputs with their masks, if it has passed."""
        if isinstance(judgement, Dropped):
            self.drop(sample.label, judgement)
            return
        if isinstance(judgement, Failed):
            failure = judgement.failure
            judgement = replace(judgement, failure=Failure(failure.verdict, failure.stage, ""))
        sizes = {axis.formula.text: axis.size_in(sample.inputs) for axis in self._open_axes}
        shows, is_own = self._shown_by(judgement, expected), self.comparator.tolerance.binding
        self.records.append(
            InputRecord(
                sample.label, sample.is_probe, judgement, sample.generated, is_own, sizes, shows
            )
        )
        self.shown.update(path for path, each in shows.items() if each is Showing.VALUES)
        if sample is not self.example and not isinstance(sample.inputs, LaterCall):
            self.another = self.another or sample
        if earlier_calls(sample.inputs) or not (seen := self._observation_of(sample)):
            return
        if seen.state_changed:
            self.changes_state = self.changes_state or sample
        self.decisions.record(sample, seen)

    def doubts(self) -> dict[str, Showing]:
        """Without probes, the caller alone chooses the inputs, and may mean NaN or nothing."""
        # Stored probes have been through this already, when their case was written.
        has_probed = not self.is_straight_line and any(r.is_generated for r in self.records)
        return {
            path: doubt
            for path, doubt in doubts_in(self.records).items()
            if doubt is Showing.NOISE or has_probed
            if doubt is not Showing.EMPTY or self._is_empty_by_its_data(path)
        }

    def conclude(self, *, passed: bool) -> Coverage:
        """Note what the comparisons could not show. A failure ends a check before it is through."""
        compared = [record for record in self.records if record.was_compared]
        untested = self.decisions.untested() if passed and compared else {}
        self.notes += notes_on(self.records)
        self.notes += self._notes_on_inputs() if compared else ()
        self.notes += [f"{why} the decision at {site}" for site, why in untested.items()]
        sizes: defaultdict[str, set[int]] = defaultdict(set)
        for name, size in (each for record in compared for each in record.sizes.items()):
            sizes[name].add(size)
        excused = [r.excuses for r in compared if isinstance(r.judgement, Excused)]
        return Coverage(
            inputs=len(compared),
            sizes={name: tuple(sorted(each)) for name, each in sizes.items()},
            untested=tuple(map(str, untested)),
            dropped=len(self.records) - len(compared),
            rounded=sum(any(x.allowance.is_rounding for x in each) for each in excused),
            worst_error=max((record.error for record in compared), default=0.0),
            undefined=sum(any(x.allowance.is_undefined for x in each) for each in excused),
        )

    @functools.cached_property
    def _usual_shapes(self) -> dict[str, tuple[int, ...]]:
        return shapes_of(self.example.inputs)

    @functools.cached_property
    def _room(self) -> int:
        return max(_LEAST_ROOM, resident_bytes()) + _ROOM_PER_ELEMENT * self.usual.largest

    @functools.cached_property
    def _open_axes(self) -> list[DynamicAxis]:
        fixed = fixed_sizes(self.model) if self.axes else {}
        return [axis for axis in self.axes if (axis.input_name, axis.axis) not in fixed]

    def _shown_by(self, judgement: Judgement, expected: Sequence[Output]) -> dict[str, Showing]:
        excuses = judgement.excuses if isinstance(judgement, Excused) else ()
        return {
            output.path: showing(output, excuses, self.comparator.tolerance)
            for output in (expected if self.comparator.compares_values else ())
            if output.is_compared and output.path not in self.shown
        }

    def _is_empty_by_its_data(self, path: str) -> bool:
        arrays = [x for x in self.example.inputs.values() if isinstance(x, np.ndarray)]
        if not any(x.size for x in arrays):
            return False
        graph, paths = self.model.graph, [output.path for output in self.example.expected]
        names = [value.name for value in graph.output]
        if not selects_by_value(graph, names):  # It may have frozen what the reference selects.
            return self.usual.has_data_dependent_shapes
        is_aligned = len(names) == len(paths) and path in paths
        return not is_aligned or selects_by_value(graph, [names[paths.index(path)]])

    def _observation_of(self, sample: Sample) -> Observation | None:
        if sample is self.example:
            return self.usual
        if sample.observation is None and self.usual.decisions:
            return self.paths.observe(sample.inputs)
        return sample.observation

    def _notes_on_inputs(self) -> Iterator[str]:
        reference, taken = self.reference.name, {value.name for value in fed_inputs(self.model)}
        for name in sorted(self.usual.inputs_read - taken):
            yield f"{reference} reads the input {name!r}, but the graph has no such input"
        for name in self.usual.lost_writes:
            yield (
                f"the model writes into its input {name!r} and does not return it; "
                "an ONNX model cannot change its inputs, so that write is lost"
            )


def shapes_of(inputs: NamedValues) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in inputs.items() if isinstance(x, np.ndarray)}


@dataclass
class Decisions:
    """Which of the reference's decisions the compared inputs have changed, and so tested."""

    paths: Paths
    example: Sample
    usual: Observation
    """Of the example."""
    frontier: list[tuple[Sample, Observation]] = field(default_factory=list)
    """The samples that were the first to reach some decision."""
    _visits: Counter[PathStep] = field(default_factory=Counter)
    _branch_sets: set[frozenset[PathStep]] = field(default_factory=set)
    _outcomes: dict[Occurrence, Hashable] = field(default_factory=dict)
    _changed: set[Site] = field(default_factory=set)
    _with_other_arguments: int = 0
    _out_of_reach: dict[Site, str] = field(default_factory=dict)

    @property
    def sources(self) -> frozenset[str]:
        """The inputs that some decision depends on."""
        runs = (self.usual, *(seen for _, seen in self.frontier))
        return frozenset().union(*(each.sources for seen in runs for each in seen.decisions))

    def record(self, sample: Sample, seen: Observation) -> None:
        """A sample that was run on the ONNX model and compared."""
        self._visits.update(seen.branches)
        self._branch_sets.add(seen.branches)
        self._with_other_arguments += self.usual.has_other_arguments(seen)
        if any((decision.site, 0) not in self._outcomes for decision in seen.decisions):
            self.frontier.append((sample, seen))
        self._changed.update(self._tested_by(sample, seen))
        for occurrence, decision in seen.occurrences.items():
            self._outcomes.setdefault(occurrence, decision.outcome)

    def record_rejection(self, seen: Observation) -> None:
        """A decision whose other outcome is to raise only guards the model, and needs no test."""
        changed = first_changed(self.usual, seen) if seen.is_refusal else None
        if changed and len(seen.path) - changed[1].position <= _STEPS_AFTER_A_GUARD:
            self._changed.add(changed[1].site)

    def record_out_of_reach(self, site: Site, reason: str) -> None:
        self._out_of_reach.setdefault(site, reason)

    def is_new(self, sample: Sample) -> bool:
        """Whether a probe does what few compared inputs have done, or first tests a decision."""
        seen = sample.observation or self.usual
        unusual = seen.branches - self.usual.branches
        if any(self._visits[step] < _INPUTS_PER_BRANCH for step in unusual):
            return True
        if self.usual.has_other_arguments(seen) and self._with_other_arguments < _INPUTS_PER_BRANCH:
            return True
        if seen.escapes and seen.branches not in self._branch_sets:
            return True
        unseen = (site for site, _ in seen.occurrences.keys() - self._outcomes.keys())
        return not self._changed.issuperset(unseen) or any(self._tested_by(sample, seen))

    def are_open(self, seen: Observation) -> bool:
        """Whether one of that run's decisions is still to be changed."""
        return any(decision.site not in self._changed for decision in seen.decisions)

    def untested(self) -> dict[Site, str]:
        """By source line, with the reason."""
        for (site, earlier), decision in self.usual.occurrences.items():
            if not earlier and site not in self._changed and decision.is_branch:
                self.record_rejection(self._forced(site, not decision.outcome))
        for sample, seen in self.frontier:
            # Only the earlier test can be changed, and it has a note of its own if it was not.
            if self.are_open(seen):
                self._changed |= self.paths.repeated_tests(sample.inputs)
        unchanged = [site for site, _ in self._outcomes if site not in self._changed]
        reasons = dict.fromkeys([*unchanged, *self._unseen_tests()], _UNCHANGED)
        return {
            Site(site.file, site.line): why for site, why in (reasons | self._out_of_reach).items()
        }

    def _tested_by(self, sample: Sample, seen: Observation) -> Iterator[Site]:
        """Those open decisions that it changes, where a graph that froze them would show it."""
        changed = {
            decision.site: decision.is_branch
            for occurrence, decision in seen.occurrences.items()
            if decision.site not in self._changed
            if self._outcomes.get(occurrence, decision.outcome) != decision.outcome
        }
        for site, is_branch in changed.items():
            if is_branch or not self._hides(site, sample, seen):
                yield site

    def _hides(self, site: Site, sample: Sample, seen: Observation) -> bool:
        """Whether the example's number there would reach an operator, and yet move no output."""
        frozen = self.paths.frozen(sample.inputs, site)
        return frozen.arguments != seen.arguments and gives_the_same(sample, frozen.outputs)

    def _unseen_tests(self) -> Iterator[Site]:
        """Python tests a plain number unseen, as in `if float(x.sum()) > 100`.

        That the number has varied then says nothing, so others are put in its place to see
        whether there is anywhere else to go.
        """
        runs = max(_RUNS, _WORK // max(self.usual.work, 1))
        for site, nearby in self.usual.escapes.items():
            numbers = (math.inf, -math.inf, *nearby)[:runs] if site in self._changed else ()
            runs -= len(numbers)
            if any(self._leads_elsewhere(self._forced(site, number)) for number in numbers):
                yield site

    def _leads_elsewhere(self, forced: Observation) -> bool:
        if forced.outputs is None:  # Only a guard tests it.
            return False
        position = fork(self.usual, forced)
        if position is not None and forced.path[position].outcome is not None:
            return False  # That test was seen, and is a decision of its own.
        if forced.branches not in self._branch_sets:
            return True
        return self.usual.has_other_arguments(forced) and not self._with_other_arguments

    def _forced(self, site: Site, outcome: float) -> Observation:
        return self.paths.forced(self.example.inputs, site, outcome)
