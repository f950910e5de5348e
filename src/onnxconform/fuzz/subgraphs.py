"""The fewest ONNX nodes on which a pass or a backend goes wrong.

Many PyTorch operators lead to the same nodes, so those nodes are what names such a fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxconform.backends.interface import Backend
from onnxconform.core.failure import Failure
from onnxconform.core.sample import Sample
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Verdict
from onnxconform.fuzz.bench import Bench, digest, is_differential, is_same_failure
from onnxconform.fuzz.causes import Cause, Pattern, PatternStep
from onnxconform.fuzz.shrinker import fewest
from onnxconform.fuzz.values import PLAIN_DTYPE
from onnxconform.graph.editing import cut_out, declared_like, with_outputs
from onnxconform.graph.reading import fed_inputs, makes_sequence, values_read
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.source import ExportOutcome, OnnxFile

_WITH_A_ROOT = (Verdict.MISMATCH, Verdict.RUNTIME_ERROR, Verdict.INVALID_MODEL)


@dataclass(frozen=True)
class Subgraph:
    cause: Cause
    model: onnx.ModelProto
    sample: Sample
    """With the outputs that onnxruntime gives without optimizations."""
    verdict: Verdict


def smallest_subgraph(bench: Bench, outcome: Outcome) -> Subgraph | None:
    """None if the fault is the exported graph's own, or if it shows in no part of that graph."""
    check, model = outcome.check, outcome.models[0]
    if not is_differential(bench.setup.target):
        assert outcome.failure is not None
        if outcome.failure.verdict in (Verdict.INVALID_MODEL, Verdict.IGNORED_REQUEST):
            return None
        plain = check.but(backend=check.backend.unoptimized)
        if bench.verify(plain, ExportOutcome(model), digest("unoptimized", model.proto)).failure:
            return None
    try:
        graph = _Graph(bench, outcome)
    except Failure:  # Its values cannot be had, so the program will name the cause.
        return None
    if not graph.still_fails(graph.computing):
        return None
    nodes = fewest(graph.computing, graph.still_fails)
    # A shape that is inferred wrongly trips whatever comes after, in many ways.
    nodes = next(filter(graph.still_fails, map(graph.with_its_shape, nodes[:-1])), nodes)
    cause = Cause.of(graph.failure, graph.pattern(nodes))
    return Subgraph(cause, *graph.last_to_fail, graph.failure.verdict)


class _Graph:
    """An export with all its values, as onnxruntime gives them without optimizations."""

    last_to_fail: tuple[onnx.ModelProto, Sample]

    def __init__(self, bench: Bench, outcome: Outcome) -> None:
        assert outcome.failure is not None
        self._bench, self._check, self.failure = bench, outcome.check, outcome.failure
        self._sound = Backend.resolve(Target.backend).unoptimized
        stored = outcome.models[0]
        self._model, self._nodes = stored.proto, list(stored.proto.graph.node)
        self.computing = [node for node in self._nodes if node.op_type != "Constant"]
        sample = self.failure.sample or self._check.example
        feeds = self._check.contract.feeds(self._model, sample.inputs)
        names = [x for node in self._nodes if not makes_sequence(node) for x in node.output if x]
        values = self._sound.load(with_outputs(stored, names)).outputs(feeds) if names else []
        self._values: dict[str, Any] = feeds | dict(zip(names, values, strict=True))
        self._from_inputs = set(feeds)
        for node in self._nodes:
            if not self._from_inputs.isdisjoint(values_read(node)):
                self._from_inputs.update(node.output)

    def still_fails(self, kept: Sequence[onnx.NodeProto]) -> bool:
        if (part := self._part(kept)) is None:
            return False
        scratch = self._bench.workspace.scratch
        model = StoredModel.of(part, scratch)
        outputs = {position: value.name for position, value in enumerate(part.graph.output)}
        reference = OnnxModel(model, self._sound, scratch, outputs, contract=Contract())
        inputs = {value.name: self._values[value.name] for value in fed_inputs(part)}
        try:
            sample = Sample("the example", inputs, reference.run(inputs))
        except Exception:  # The part is no model by itself, as when a cut took a needed shape.
            return False
        check = self._check.but(
            source=OnnxFile(model),
            contract=Contract(),
            reference=reference,
            example=sample,
            inputs=[Given([sample])],
        )
        key = digest(part.SerializeToString(deterministic=True))
        failure = self._bench.verify(check, ExportOutcome(model), key).failure
        if failure is None:
            return False
        # Nodes compute sizes and indices too, so a wrong value can be the root of a later error.
        is_root = failure.verdict is Verdict.MISMATCH and self.failure.verdict in _WITH_A_ROOT
        if not is_root and not is_same_failure(failure, self.failure):
            return False
        self.failure, self.last_to_fail = failure, (part, sample)
        return True

    def with_its_shape(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        result, shape = node.output[0], f"shape of {node.output[0]}"
        if isinstance(value := self._values.get(result), np.ndarray):
            self._values[shape] = np.array(value.shape, np.int64)
        return [node, helper.make_node("Shape", [result], [shape])]

    def pattern(self, nodes: Sequence[onnx.NodeProto]) -> Pattern:
        """One node is told apart by its dtype too, since that selects its kernel."""
        if len(nodes) > 1:
            return tuple(PatternStep(node.op_type) for node in nodes)
        [node] = nodes
        read = (self._values.get(name) for name in node.input[:1])
        dtypes = {x.dtype.name for x in read if isinstance(x, np.ndarray)} - {PLAIN_DTYPE}
        return (PatternStep(node.op_type, frozenset(dtypes)),)

    def _part(self, kept: Sequence[onnx.NodeProto]) -> onnx.ModelProto | None:
        """With what the other nodes gave as inputs or weights. None if that is not tensors."""
        whole = self._model.graph
        read = {name: None for node in kept for name in values_read(node) if name}
        made = [name for node in kept for name in node.output if name]
        constants = [n for n in self._nodes if n.op_type == "Constant" and n.output[0] in read]
        cut = [x for node in self.computing for x in node.output if x in read and x not in made]
        returned = {value.name: value for value in whole.output}
        outputs = [name for name in made if name in returned or name not in read]
        if not all(isinstance(self._values.get(name), np.ndarray) for name in (*cut, *outputs)):
            return None
        inputs = [value for value in whole.input if value.name in read]
        inputs += [declared_like(x, self._values[x]) for x in cut if x in self._from_inputs]
        weights = [weight for weight in whole.initializer if weight.name in read]
        weights += [
            numpy_helper.from_array(self._values[x], x) for x in cut if x not in self._from_inputs
        ]
        declared = [returned.get(x) or declared_like(x, self._values[x]) for x in outputs]
        return cut_out(self._model, [*constants, *kept], inputs, declared, weights)
