"""An ONNX model as the reference for another, on one input or through `steps`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.backends.interface import Backend, Session
from onnxconform.backends.request import Feeds
from onnxconform.comparison.run import Nudge
from onnxconform.core.compare import Output, compare
from onnxconform.core.failure import Failure
from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import (
    Decision,
    IntegerUses,
    NamedValues,
    Observation,
    PathStep,
    Sample,
    Site,
)
from onnxconform.core.steps import Carried, Feedback, LaterStep, Rollout, changes_from, step_label
from onnxconform.core.tolerance import Array, Tolerance, is_inexact
from onnxconform.core.verdicts import Blame
from onnxconform.graph.dataflow import Dataflow, UseFinder, selects_by_value
from onnxconform.graph.editing import freeze_conditions, in_order, show_conditions, unmask_rows
from onnxconform.graph.origins import label_of
from onnxconform.graph.reading import operators
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.node_by_node import NodeByNode
from onnxconform.verifier.ports import stand_in
from onnxconform.verifier.references import (
    Doubt,
    LayerVisitor,
    Reference,
    Stored,
    converted,
    observed,
)
from onnxconform.verifier.trace import Trace, trace_of_graph

_ROW_ATTEMPTS = 2
_ADVICE = (
    "the reference gives other outputs each time it runs, so nothing can be compared with it; "
    "take dropout out of both models, and pass random numbers in as inputs"
)


@dataclass(frozen=True)
class OnnxModel(Reference):
    model: StoredModel
    backend: Backend
    scratch: Path
    outputs: Mapping[Any, str]
    """The positions of the outputs to give, each with its name in messages.

    A name in place of a position stands for an output that only the other model has.
    """
    input_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The graph's own name for each input that samples know by another."""
    contract: Contract = dataclasses.field(default_factory=Contract)
    ignored: Collection[int] = ()
    """Among `outputs`, the places of those that are not compared."""
    _usual_outcomes: dict[int, bool] = dataclasses.field(default_factory=dict, init=False)
    """By the position of each `If`, its outcome on the example."""

    @property
    def has_unseen_loops(self) -> bool:
        return not {"Loop", "Scan"}.isdisjoint(operators(self.model.proto))

    def run(self, inputs: NamedValues) -> list[Output]:
        return self._as_outputs(self._session.outputs(self._feeds(inputs)))

    def observe(self, inputs: NamedValues) -> Observation:
        """Its path is the outcome of each `If` that the inputs' values decide."""
        conditions: list[Value] = []

        def run(inputs: NamedValues) -> list[Output]:
            values = self._session.outputs(self._feeds(inputs))
            conditions.extend(values[len(self.model.proto.graph.output) :])
            return self._as_outputs(values)

        seen = observed(run, inputs)
        seen.has_data_dependent_shapes = self._selects_by_value
        for (site, sources), condition in zip(self._branches.values(), conditions, strict=False):
            seen.path.append(PathStep(site, "branch", outcome := bool(np.asarray(condition).all())))
            seen.decisions.append(Decision(site, outcome, sources, len(seen.path)))
        seen.numbers = self._thresholds
        return seen

    def observe_example(self, example: Sample, notes: list[str]) -> Observation:
        if self._branches:
            seen = self.observe(example.inputs)
        else:
            seen = super().observe_example(example, notes)
        self._usual_outcomes.update(
            zip(self._branches, (x.outcome is True for x in seen.decisions), strict=False)
        )
        seen.has_data_dependent_shapes, seen.numbers = self._selects_by_value, self._thresholds
        seen.tables = {(None, length) for length in self._dataflow.table_lengths()}
        seen.numbers_beside_sizes = self._dataflow.numbers_beside_sizes()
        integers = [
            n
            for n, x in example.inputs.items()
            if isinstance(x, np.ndarray) and x.dtype.kind in "iu"
        ]
        for name in integers:
            uses = self._use_finder.uses_of(self.input_names.get(name, name))
            rows = min(uses.bounds, default=None)
            seen.uses[name] = IntegerUses(
                rows, uses.is_index, False, uses.is_divided, uses.is_divisor
            )
        return seen

    def observe_in_float64(self, inputs: NamedValues) -> Observation:
        return Observation(error="a graph's types are fixed")

    def observe_nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        def nudge_weights(proto: onnx.ModelProto) -> None:
            for weight in proto.graph.initializer:
                if weight.dims and is_inexact(values := numpy_helper.to_array(weight)):
                    weight.CopyFrom(numpy_helper.from_array(nudge(values), weight.name))

        return self._observe_edited(nudge_weights, converted(inputs, nudge))

    def observe_frozen(self, inputs: NamedValues, site: Site | None = None) -> Observation:
        outcomes = {
            n: x for n, x in self._usual_outcomes.items() if site in (None, self._branches[n][0])
        }
        return self._observe_edited(functools.partial(freeze_conditions, outcomes=outcomes), inputs)

    def observe_undefined(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        """An infinity that the graph holds, as for a mask, is no overflow."""
        return (
            iter(())
            if self._dataflow.has_an_infinity()
            else super().observe_undefined(probe, example)
        )

    def observe_padding(self, inputs: NamedValues) -> Iterator[Observation]:
        for seed in range(_ROW_ATTEMPTS) if "Softmax" in operators(self.model.proto) else ():
            yield self._observe_edited(functools.partial(unmask_rows, seed=seed), inputs)

    def trace(self, inputs: NamedValues) -> Trace:
        model = in_order(self.model, self.scratch).within(self.scratch)
        return trace_of_graph(model, self.backend, self._feeds(inputs))

    def run_by_layer(self, inputs: NamedValues, visit: LayerVisitor) -> None:
        self._node_by_node.run(self._feeds(inputs), visit)

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        if not self.repeats(sample, seeds=range(3)):
            evidence = "the reference, run again on the same input: other outputs"
            return Doubt(Blame.MODEL, evidence, _ADVICE)
        if self.backend.obeys_optimize and self._agrees_unoptimized(sample, actual):
            evidence = f"with the reference on {self.backend.name} without optimizations: right"
            return Doubt(Blame.RUNTIME_OPTIMIZER, evidence)
        return None

    @functools.cached_property
    def _session(self) -> Session:
        if not self._branches:
            return self.backend.load(self.model)
        show_conditions(proto := self.model.whole_copy(), list(self._branches))
        return self.backend.load(StoredModel.of(proto, self.scratch))

    @functools.cached_property
    def _node_by_node(self) -> NodeByNode:
        return NodeByNode(self.model, self.backend, self.scratch)

    @functools.cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self.model.proto)

    @functools.cached_property
    def _use_finder(self) -> UseFinder:
        return UseFinder(self.model.proto)

    @functools.cached_property
    def _branches(self) -> dict[int, tuple[Site, frozenset[str]]]:
        """By position, each with the inputs that decide it."""
        return {
            position: (Site(f"node {label_of(node)}", 0), frozenset(map(self._known_as, sources)))
            for position, node in enumerate(self.model.proto.graph.node)
            if node.op_type == "If" and (sources := self._dataflow.sources_of(node.input[0]))
        }

    @functools.cached_property
    def _thresholds(self) -> dict[str, dict[float, None]]:
        return {self._known_as(name): x for name, x in self._dataflow.thresholds().items()}

    @functools.cached_property
    def _selects_by_value(self) -> bool:
        graph = self.model.proto.graph
        return selects_by_value(graph, [value.name for value in graph.output])

    def _known_as(self, own_name: str) -> str:
        return next((name for name, own in self.input_names.items() if own == own_name), own_name)

    def _as_outputs(self, values: Sequence[Value]) -> list[Output]:
        outputs = []
        for place, (position, path) in enumerate(self.outputs.items()):
            if isinstance(position, str):
                outputs.append(stand_in(path))
                continue
            for n, array in enumerate(flat_arrays([values[position]])):
                own_path = f"{path}[{n}]" if isinstance(values[position], list) else path
                outputs.append(Output(own_path, array, is_compared=place not in self.ignored))
        return outputs

    def _observe_edited(
        self, edit: Callable[[onnx.ModelProto], None], inputs: NamedValues
    ) -> Observation:
        edit(proto := self.model.whole_copy())
        with StoredModel.temporary(proto, self.scratch) as model:
            return dataclasses.replace(self, model=model, scratch=model.path.parent).observe(inputs)

    def _feeds(self, inputs: NamedValues) -> Feeds:
        renamed = {self.input_names.get(name, name): value for name, value in inputs.items()}
        return self.contract.feeds(self.model.proto, renamed)

    def _agrees_unoptimized(self, sample: Sample, actual: Sequence[Array]) -> bool:
        try:
            plain = dataclasses.replace(self, backend=self.backend.unoptimized).run(sample.inputs)
        except Failure:  # Some graphs run only once they are optimized.
            return False
        return compare(plain, actual, Tolerance()) is None


@dataclass(frozen=True)
class StoredWithItsGraph(Stored):
    """The graph that the outputs are right for shows the values on the way, for a location."""

    model: StoredModel
    backend: Backend
    scratch: Path

    def trace(self, inputs: NamedValues) -> Trace:
        return OnnxModel(self.model, self.backend, self.scratch, {}).trace(inputs)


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
