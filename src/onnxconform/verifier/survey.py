"""The record of one verification: what has been compared, and which decisions that has tested."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from onnxconform.core.coverage import Coverage
from onnxconform.core.observation import Observation
from onnxconform.core.sample import LaterCall, Sample, earlier_calls
from onnxconform.graph.reading import fed_inputs
from onnxconform.verifier.axes import DynamicAxis, fixed_sizes
from onnxconform.verifier.comparators import Judgement
from onnxconform.verifier.decisions import Decisions
from onnxconform.verifier.references import Reference


@dataclass
class Survey:
    """Sources of inputs read it to choose what to try next, and it becomes the coverage."""

    reference: Reference
    example: Sample
    model: onnx.ModelProto
    axes: Sequence[DynamicAxis]
    notes: list[str]
    is_straight_line: bool
    compared: int = 0
    dropped: int = 0
    example_failed: bool = False
    another: Sample | None = None
    """The first sample after the example that passed."""
    changes_state: Sample | None = None
    """The first sample on which the call changed the model."""
    _rounded: int = 0
    _worst_error: float = 0.0
    _sizes: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    @functools.cached_property
    def usual(self) -> Observation:
        """Of the example."""
        if self.is_straight_line:
            return Observation(list(self.example.expected))
        return self.reference.observe_example(self.example, self.notes)

    @functools.cached_property
    def decisions(self) -> Decisions:
        return Decisions(self.reference, self.example, self.usual)

    @functools.cached_property
    def graph_inputs(self) -> set[str]:
        return {value.name for value in fed_inputs(self.model)}

    def record(self, sample: Sample, judgement: Judgement) -> None:
        """A sample that was run on the model and judged."""
        if judgement.is_open:
            self.dropped += 1
            return
        self.compared += 1
        self._rounded += judgement.by_rounding
        self._worst_error = max(self._worst_error, judgement.worst_error)
        for axis in self._open_axes:
            self._sizes[axis.formula.text].add(axis.size_in(sample.inputs))
        if sample is not self.example and not isinstance(sample.inputs, LaterCall):
            self.another = self.another or sample
        if earlier_calls(sample.inputs) or not (seen := self._observation_of(sample)):
            return
        if seen.state_changed:
            self.changes_state = self.changes_state or sample
        self.decisions.record(sample, seen)

    def conclude(self, *, passed: bool) -> Coverage:
        """Note what the comparisons could not show. A failure ends a check before it is through."""
        untested = self.decisions.untested() if passed and self.compared else {}
        if self.compared:
            self.notes += self._notes_on_inputs()
        self.notes += [f"{why} the decision at {site}" for site, why in untested.items()]
        return Coverage(
            inputs=self.compared,
            sizes={name: tuple(sorted(sizes)) for name, sizes in self._sizes.items()},
            untested=tuple(map(str, untested)),
            dropped=self.dropped,
            rounded=self._rounded,
            worst_error=self._worst_error,
        )

    @functools.cached_property
    def _open_axes(self) -> list[DynamicAxis]:
        fixed = fixed_sizes(self.model) if self.axes else {}
        return [axis for axis in self.axes if (axis.input_name, axis.axis) not in fixed]

    def _observation_of(self, sample: Sample) -> Observation | None:
        if sample is self.example:
            return self.usual
        if sample.observation is None and self.usual.decisions:
            return self.reference.observe(sample.inputs)
        return sample.observation

    def _notes_on_inputs(self) -> Iterator[str]:
        reference = self.reference.name
        for name in sorted(self.usual.inputs_read - self.graph_inputs):
            yield f"{reference} reads the input {name!r}, but the graph has no such input"
        for name in self.usual.lost_writes:
            yield (
                f"the model writes into its input {name!r} and does not return it; "
                "an ONNX model cannot change its inputs, so that write is lost"
            )
