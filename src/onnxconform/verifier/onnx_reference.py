"""An ONNX model as the reference for another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import numpy_helper

from onnxconform.backends.interface import Backend, Session
from onnxconform.backends.request import Feeds
from onnxconform.core.compare import Output, agree
from onnxconform.core.failure import Failure
from onnxconform.core.observation import Observation
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.core.verdicts import Blame
from onnxconform.graph.ordering import in_order
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.node_by_node import NodeByNode
from onnxconform.verifier.nudging import Nudge
from onnxconform.verifier.references import Doubt, LayerVisitor, Reference, Stored, converted
from onnxconform.verifier.trace import Trace, trace_of_graph

_ADVICE = (
    "the reference gives other outputs each time it runs, so nothing can be compared with it; "
    "take dropout out of both models, and pass random numbers in as inputs"
)


@dataclass(frozen=True)
class OnnxModel(Reference):
    model: StoredModel
    backend: Backend
    scratch: Path
    outputs: Mapping[int, str]
    """The positions of the graph's outputs that are compared, each with its name in messages."""
    input_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The graph's own name for each input that samples know by another."""
    contract: Contract = dataclasses.field(default_factory=Contract)

    def run(self, inputs: NamedValues) -> list[Output]:
        values = self._session.outputs(self._feeds(inputs))
        return [
            Output(f"{path}[{n}]" if isinstance(values[position], list) else path, array)
            for position, path in self.outputs.items()
            for n, array in enumerate(flat_arrays([values[position]]))
        ]

    def observe_in_float64(self, inputs: NamedValues) -> Observation:
        return Observation(error="a graph's types are fixed")

    def observe_nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        proto = self.model.whole_copy()
        for weight in proto.graph.initializer:
            if weight.dims and is_inexact(values := numpy_helper.to_array(weight)):
                weight.CopyFrom(numpy_helper.from_array(nudge(values), weight.name))
        with StoredModel.temporary(proto, self.scratch) as model:
            return dataclasses.replace(self, model=model).observe(converted(inputs, nudge))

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
        return self.backend.load(self.model)

    @functools.cached_property
    def _node_by_node(self) -> NodeByNode:
        return NodeByNode(self.model, self.backend, self.scratch)

    def _feeds(self, inputs: NamedValues) -> Feeds:
        renamed = {self.input_names.get(name, name): value for name, value in inputs.items()}
        return self.contract.feeds(self.model.proto, renamed)

    def _agrees_unoptimized(self, sample: Sample, actual: Sequence[Array]) -> bool:
        try:
            plain = dataclasses.replace(self, backend=self.backend.unoptimized).run(sample.inputs)
        except Failure:  # Some graphs run only once they are optimized.
            return False
        return agree([output.value for output in plain], actual)


@dataclass(frozen=True)
class StoredWithItsGraph(Stored):
    """The graph that the outputs are right for shows the values on the way, for a location."""

    model: StoredModel
    backend: Backend
    scratch: Path

    def trace(self, inputs: NamedValues) -> Trace:
        return OnnxModel(self.model, self.backend, self.scratch, {}).trace(inputs)
