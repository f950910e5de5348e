"""The record of one verification: how each input ended, and which decisions that has tested."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from onnxconform.comparison.allowances.allowance import Claim
from onnxconform.comparison.allowances.undefined import Reach, undefined_in
from onnxconform.comparison.comparators import Comparator
from onnxconform.comparison.doubts import doubts_in, showing
from onnxconform.comparison.judgements import (
    Dropped,
    Excused,
    Failed,
    Judgement,
    Record,
    Showing,
    notes_on,
)
from onnxconform.core.compare import Output
from onnxconform.core.coverage import Coverage
from onnxconform.core.failure import Failure
from onnxconform.core.memory import resident_bytes
from onnxconform.core.observation import Observation
from onnxconform.core.sample import LaterCall, NamedValues, Sample, earlier_calls
from onnxconform.graph.dataflow import Dataflow, selects_by_value
from onnxconform.graph.reading import fed_inputs
from onnxconform.verifier.axes import DynamicAxis, fixed_sizes
from onnxconform.verifier.decisions import Decisions
from onnxconform.verifier.references import Reference

# A probe may add this many bytes, or as many as the process holds, and this many more for each
# element of the example's largest value. One of another size may add several times that.
_LEAST_ROOM, _ROOM_PER_ELEMENT, _FOR_OTHER_SIZES = 1 << 30, 64, 4
# Memory may grow with the square of an input, as for attention. This growth then fills the room.
_FAR_LARGER = 2


@dataclass
class Survey:
    """Sources of inputs read it to choose what to try next, and it becomes the coverage."""

    reference: Reference
    example: Sample
    model: onnx.ModelProto
    axes: Sequence[DynamicAxis]
    comparator: Comparator
    """Once the caller's inputs are through, that for probes."""
    notes: list[str]
    is_straight_line: bool
    records: list[Record] = field(default_factory=list)
    another: Sample | None = None
    """The first sample after the example that passed."""
    changes_state: Sample | None = None
    """The first sample on which the call changed the model."""
    shown: set[str] = field(default_factory=set)
    """The outputs of which some record shows the values."""
    doublings: int = 0
    """Of a probe's room in memory, for a model whose example needs more."""

    @functools.cached_property
    def usual(self) -> Observation:
        """Of the example."""
        if self.is_straight_line:
            return Observation(list(self.example.expected))
        return self.reference.observe_example(self.example, self.notes)

    @functools.cached_property
    def decisions(self) -> Decisions:
        return Decisions(self.reference, self.example, self.usual)

    @property
    def example_failed(self) -> bool:
        return bool(self.records) and isinstance(self.records[0].judgement, Failed)

    @property
    def has_compared_the_last(self) -> bool:
        return self.records[-1].was_compared

    def room_for(self, inputs: NamedValues) -> int:
        """The bytes by which the reference, or the model, may grow the process on a probe."""
        is_resized = shapes_of(inputs) != shapes_of(self.example.inputs)
        return (self._room << self.doublings) * (_FOR_OTHER_SIZES if is_resized else 1)

    def may_outgrow_its_room(self, inputs: NamedValues) -> bool:
        """Whether a right graph may need far more memory on these than on the example."""
        usual = shapes_of(self.example.inputs)
        is_far_larger = any(
            math.prod(map(max, shape, usual[name])) >= _FAR_LARGER * math.prod(usual[name])
            for name, shape in shapes_of(inputs).items()
            if shape != usual.get(name, shape)
        )
        return is_far_larger or Dataflow(self.model).has_computed_sizes()

    def undefined_in(self, probe: Sample) -> Reach:
        return undefined_in(
            Claim(probe, probe.expected, (), self.model, self.reference, self.example)
        )

    def drop(self, label: str, dropped: Dropped) -> None:
        self.records.append(Record(label, True, dropped))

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
            Record(sample.label, sample.is_probe, judgement, sample.generated, is_own, sizes, shows)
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
            return self.reference.observe(sample.inputs)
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
