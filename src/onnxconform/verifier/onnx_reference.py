"""An ONNX model as the reference for another."""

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
from onnxconform.comparison.noise import Nudge, moved_like
from onnxconform.comparison.run import Reruns, observed
from onnxconform.core.compare import Output, compare, in_expected_form
from onnxconform.core.draws import OFFSETS, offsets_in
from onnxconform.core.failure import Failure
from onnxconform.core.places import Site
from onnxconform.core.sample import (
    Decision,
    IntegerUses,
    NamedValues,
    Observation,
    PathStep,
    Sample,
    converted,
)
from onnxconform.core.tolerance import Array, Tolerance, is_inexact
from onnxconform.core.verdicts import Blame
from onnxconform.graph.dataflow import Dataflow, UseFinder, selects_by_value
from onnxconform.graph.draws import RandomNodes
from onnxconform.graph.editing import freeze_conditions, in_order, show_conditions, unmask_rows
from onnxconform.graph.origins import label_of
from onnxconform.graph.reading import has_16_bit_floats, operators
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.node_by_node import NodeByNode
from onnxconform.verifier.nudged_values import NudgedValues, with_halves_widened
from onnxconform.verifier.ports import stand_in
from onnxconform.verifier.references import (
    Doubt,
    Internals,
    LayerVisitor,
    Paths,
    Reference,
    Stored,
    StoredReruns,
)
from onnxconform.verifier.trace import Trace, trace_of_graph
from onnxconform.verifier.witness import Rounder, Witness

_ROW_ATTEMPTS = 2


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
    shares_draws: bool = False

    @functools.cached_property
    def draws(self) -> int:
        random = RandomNodes(self.model)
        return random.count if self.shares_draws and random.are_replaceable else 0

    def with_own_draws(self) -> OnnxModel:
        return dataclasses.replace(self, shares_draws=False)

    def run(self, inputs: NamedValues) -> list[Output]:
        return self.run_with_conditions(inputs)[0]

    @property
    def paths(self) -> Paths:
        return _GraphPaths(self)

    @property
    def reruns(self) -> Reruns:
        return _GraphReruns(self)

    @property
    def internals(self) -> Internals:
        return _GraphInternals(self)

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        if not self.repeats(sample, seeds=range(3)):
            evidence = "the reference, run again on the same input: other outputs"
            return Doubt(Blame.MODEL, evidence)
        if self.backend.obeys_optimize and self._agrees_unoptimized(sample, actual):
            evidence = f"with the reference on {self.backend.name} without optimizations: right"
            return Doubt(Blame.RUNTIME_OPTIMIZER, evidence)
        return None

    def feeds(self, inputs: NamedValues) -> Feeds:
        renamed = {self.input_names.get(name, name): value for name, value in inputs.items()}
        feeds = self.contract.feeds(self.model.proto, renamed)
        return feeds | {OFFSETS: offsets_in(inputs, self.draws)} if self.draws else feeds

    def as_it_is_run(self, model: StoredModel) -> StoredModel:
        """`model` is its own, or an edited copy."""
        return RandomNodes(model).replaced(self.scratch) if self.draws else model

    def run_with_conditions(self, inputs: NamedValues) -> tuple[list[Output], Sequence[Value]]:
        """The outputs, and the condition of each of the analysis' `branches`."""
        values = self._session.outputs(self.feeds(inputs))
        return self._as_outputs(values), values[len(self.model.proto.graph.output) :]

    def observe_edited(
        self, edit: Callable[[onnx.ModelProto], None], inputs: NamedValues
    ) -> Observation:
        edit(proto := self.model.whole_copy())
        with StoredModel.temporary(proto, self.scratch) as model:
            edited = dataclasses.replace(self, model=model, scratch=model.path.parent)
            return edited.paths.observe(inputs)

    @functools.cached_property
    def analysis(self) -> _Analysis:
        return _Analysis(self.model.proto, self.input_names)

    @functools.cached_property
    def node_by_node(self) -> NodeByNode:
        return NodeByNode(self.as_it_is_run(self.model), self.backend, self.scratch)

    @functools.cached_property
    def _session(self) -> Session:
        if not self.analysis.branches:
            return self.backend.load(self.as_it_is_run(self.model))
        show_conditions(proto := self.model.whole_copy(), list(self.analysis.branches))
        return self.backend.load(self.as_it_is_run(StoredModel.of(proto, self.scratch)))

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

    def _agrees_unoptimized(self, sample: Sample, actual: Sequence[Array]) -> bool:
        try:
            plain = dataclasses.replace(self, backend=self.backend.unoptimized).run(sample.inputs)
        except Failure:  # Some graphs run only once they are optimized.
            return False
        return compare(plain, actual, Tolerance()) is None


class _Analysis:
    """What a graph does with its inputs, by the names that samples have for them."""

    def __init__(self, proto: onnx.ModelProto, input_names: Mapping[str, str]) -> None:
        self._proto = proto
        self._input_names = input_names
        self.usual_outcomes: dict[int, bool] = {}
        """For each of the `branches`, its outcome on the example."""

    @functools.cached_property
    def dataflow(self) -> Dataflow:
        return Dataflow(self._proto)

    @functools.cached_property
    def branches(self) -> dict[int, tuple[Site, frozenset[str]]]:
        """By position, each `If` that the inputs' values decide, with those inputs."""
        return {
            position: (Site(f"node {label_of(node)}", 0), frozenset(map(self._known_as, sources)))
            for position, node in enumerate(self._proto.graph.node)
            if node.op_type == "If" and (sources := self.dataflow.sources_of(node.input[0]))
        }

    @functools.cached_property
    def thresholds(self) -> dict[str, dict[float, None]]:
        return {self._known_as(name): x for name, x in self.dataflow.thresholds().items()}

    @functools.cached_property
    def selects_by_value(self) -> bool:
        graph = self._proto.graph
        return selects_by_value(graph, [value.name for value in graph.output])

    def uses_of(self, name: str) -> IntegerUses:
        uses = self._use_finder.uses_of(self._input_names.get(name, name))
        rows = min(uses.bounds, default=None)
        return IntegerUses(rows, uses.is_index, False, uses.is_divided, uses.is_divisor)

    @functools.cached_property
    def _use_finder(self) -> UseFinder:
        return UseFinder(self._proto)

    def _known_as(self, own_name: str) -> str:
        return next((name for name, own in self._input_names.items() if own == own_name), own_name)


class _GraphPaths(Paths):
    """A path is the outcome of each `If` that the inputs' values decide."""

    def __init__(self, graph: OnnxModel) -> None:
        super().__init__(graph.run)
        self._graph, self._analysis = graph, graph.analysis

    @property
    def has_unseen_loops(self) -> bool:
        return not {"Loop", "Scan"}.isdisjoint(operators(self._graph.model.proto))

    def observe(self, inputs: NamedValues) -> Observation:
        conditions: Sequence[Value] = ()

        def run(inputs: NamedValues) -> list[Output]:
            nonlocal conditions
            outputs, conditions = self._graph.run_with_conditions(inputs)
            return outputs

        seen, analysis = observed(run, inputs), self._analysis
        for (site, sources), condition in zip(analysis.branches.values(), conditions, strict=False):
            seen.path.append(PathStep(site, "branch", outcome := bool(np.asarray(condition).all())))
            seen.decisions.append(Decision(site, outcome, sources, len(seen.path)))
        seen.has_data_dependent_shapes = analysis.selects_by_value
        seen.numbers = analysis.thresholds
        return seen

    def of_example(self, example: Sample, notes: list[str]) -> Observation:
        analysis = self._analysis
        if analysis.branches:
            seen = self.observe(example.inputs)
            outcomes = (decision.outcome is True for decision in seen.decisions)
            analysis.usual_outcomes.update(zip(analysis.branches, outcomes, strict=False))
        else:
            seen = super().of_example(example, notes)
        seen.has_data_dependent_shapes = analysis.selects_by_value
        seen.numbers = analysis.thresholds
        seen.tables = {(None, length) for length in analysis.dataflow.table_lengths()}
        seen.numbers_beside_sizes = analysis.dataflow.numbers_beside_sizes()
        for name, x in example.inputs.items():
            if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
                seen.uses[name] = analysis.uses_of(name)
        return seen

    def frozen(self, inputs: NamedValues, site: Site | None = None) -> Observation:
        branches, usual = self._analysis.branches, self._analysis.usual_outcomes
        outcomes = {n: outcome for n, outcome in usual.items() if site in (None, branches[n][0])}
        freeze = functools.partial(freeze_conditions, outcomes=outcomes)
        return self._graph.observe_edited(freeze, inputs)


class _GraphReruns(Reruns):
    def __init__(self, graph: OnnxModel) -> None:
        super().__init__(graph.run)
        self._graph = graph

    def in_float64(self, inputs: NamedValues) -> Observation:
        return Observation(error="a graph's types are fixed")

    def nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        def nudge_weights(proto: onnx.ModelProto) -> None:
            for weight in proto.graph.initializer:
                if weight.dims and is_inexact(values := numpy_helper.to_array(weight)):
                    weight.CopyFrom(numpy_helper.from_array(nudge(values), weight.name))

        return self._graph.observe_edited(nudge_weights, converted(inputs, nudge))

    def with_undefined_varied(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        """An infinity that the graph holds, as for a mask, is no overflow."""
        if not self._graph.analysis.dataflow.has_an_infinity():
            yield from super().with_undefined_varied(probe, example)

    def with_padding_varied(self, inputs: NamedValues) -> Iterator[Observation]:
        if "Softmax" in operators(self._graph.model.proto):
            for seed in range(_ROW_ATTEMPTS):
                yield self._graph.observe_edited(functools.partial(unmask_rows, seed=seed), inputs)


class _GraphInternals(Internals):
    def __init__(self, graph: OnnxModel) -> None:
        self._graph = graph

    def trace(self, inputs: NamedValues, seed: int = 0) -> Trace:
        graph = self._graph
        model = in_order(graph.as_it_is_run(graph.model), graph.scratch).within(graph.scratch)
        return trace_of_graph(model, graph.backend, graph.feeds(inputs))

    def run_by_layer(self, inputs: NamedValues, visit: LayerVisitor) -> None:
        self._graph.node_by_node.run(self._graph.feeds(inputs), visit)


@dataclass(frozen=True)
class StoredWithItsGraph(Stored):
    """The graph that the outputs are right for shows how far rounding moves them."""

    model: StoredModel
    backend: Backend | None
    """With one, it also shows the values on the way, for the location of a pass's fault."""
    scratch: Path
    contract: Contract = dataclasses.field(default_factory=Contract)
    is_run = True

    @property
    def reruns(self) -> Reruns:
        return _WitnessReruns(self)

    @property
    def internals(self) -> Internals:
        if self.backend is None:
            return super().internals
        return _TraceOnly(OnnxModel(self.model, self.backend, self.scratch, {}))

    @functools.cached_property
    def witness(self) -> Witness:
        return Witness(self.model, self.scratch)


class _WitnessReruns(StoredReruns):
    def __init__(self, stored: StoredWithItsGraph) -> None:
        super().__init__(stored.run)
        self._stored = stored

    def in_float64(self, inputs: NamedValues) -> Observation:
        """Runtimes have few kernels for float64, so only 16-bit floats are widened."""
        if not has_16_bit_floats(self._stored.model.proto):
            return Observation(error="a graph's types are fixed")
        return observed(functools.partial(self._moved, with_halves_widened), inputs)

    def nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        return observed(functools.partial(self._moved, NudgedValues(nudge, inputs)), inputs)

    def _moved(self, rounder: Rounder, inputs: NamedValues) -> list[Output]:
        stored = self._stored
        expected, feeds = stored.run(inputs), stored.contract.feeds(stored.model.proto, inputs)
        plain, other = (
            in_expected_form(expected, list(flat_arrays(stored.witness.outputs(feeds, each))))
            for each in (None, rounder)
        )
        return [
            dataclasses.replace(output, value=moved_like(output.value, *runs))
            for output, *runs in zip(expected, plain, other, strict=True)
        ]


class _TraceOnly(_GraphInternals):
    def run_by_layer(self, inputs: NamedValues, visit: LayerVisitor) -> None:
        """A ranking then falls back on the nodes of the model that the passes were given."""
