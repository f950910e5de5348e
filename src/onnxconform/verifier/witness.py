"""A graph run one node at a time, with each value rounded otherwise, to see how far outputs move.

It needs neither torch nor the backend under test, which is never the measure of its own error.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from onnxconform.backends.interface import Backend
from onnxconform.backends.request import Feeds
from onnxconform.comparison.noise import Origin
from onnxconform.core.failure import Failure
from onnxconform.core.tolerance import Array
from onnxconform.graph.dataflow import last_used
from onnxconform.graph.draws import RandomNodes
from onnxconform.graph.editing import in_order
from onnxconform.graph.reading import attributes, operator_of, values_read
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.node_by_node import NodeByNode

Rounder = Callable[[str, Array, Origin], Array]
"""From a value and its name, to what the run goes on with."""
# Rounding may keep a loop from ending, as when adding 1 no longer changes its counter.
_MOST_TURNS = 1 << 13


class Witness:
    """Its nodes run on onnxruntime, or on `onnx.reference` where that cannot."""

    def __init__(self, model: StoredModel, scratch: Path) -> None:
        self._given, self._scratch = model, scratch
        self._unusual: set[bytes] = set()
        """The nodes that onnxruntime has refused."""

    def outputs(self, feeds: Feeds, rounder: Rounder | None = None) -> list[Value]:
        rounder = rounder or (lambda name, value, origin: value)
        values = {name: _rounded(rounder, name, x, Origin()) for name, x in feeds.items()}
        return self._of_graph(self._model.proto.graph, values, rounder)

    @functools.cached_property
    def _model(self) -> StoredModel:
        model, random = self._given, RandomNodes(self._given)
        if random.count or not random.are_replaceable:
            raise ValueError("the graph's own draws would pass for rounding")
        if model.proto.functions:
            model = model.variant(onnx.inliner.inline_local_functions(model.proto), self._scratch)
        return in_order(model, self._scratch)

    @functools.cached_property
    def _runtimes(self) -> list[NodeByNode]:
        names = ("onnxruntime", "reference")
        return [NodeByNode(self._model, Backend.resolve(name), self._scratch) for name in names]

    def _of_graph(
        self, graph: onnx.GraphProto, outer: Mapping[str, Any], rounder: Rounder
    ) -> list[Value]:
        own: dict[str, Any] = {}
        values = ChainMap(own, dict(outer), {weight.name: weight for weight in graph.initializer})

        def read(name: str) -> Any:
            if isinstance(value := values[name], onnx.TensorProto):
                return _rounded(rounder, name, self._model.values_of(value), Origin())
            return value

        for node, spent in zip(graph.node, last_used(graph), strict=True):
            operands = {name: read(name) for name in values_read(node) if name in values}
            results = self._of_node(node, operands, rounder)
            for name, result in zip(filter(None, node.output), results, strict=True):
                own[name] = _rounded(rounder, name, result, Origin(node.op_type, operands))
            for name in spent:
                del own[name]
        return [read(output.name) for output in graph.output]

    def _of_node(self, node: onnx.NodeProto, operands: Feeds, rounder: Rounder) -> list[Value]:
        operator = operator_of(node)
        if operator == "Constant" and node.attribute[0].HasField("t"):
            return [self._model.values_of(node.attribute[0].t)]
        if operator == "If":
            branch = "then_branch" if operands[node.input[0]].all() else "else_branch"
            return self._of_graph(attributes(node)[branch], operands, rounder)
        if operator == "Loop" and (results := self._of_loop(node, operands, rounder)):
            return results
        usual, other = self._runtimes
        if (key := node.SerializeToString()) not in self._unusual:
            try:
                return usual.results_of(node, operands)
            except Failure:
                self._unusual.add(key)
        return other.results_of(node, operands)

    def _of_loop(self, node: onnx.NodeProto, operands: Feeds, rounder: Rounder) -> list[Value]:
        """Empty if it makes no turn. Only a runtime knows the types of its results then."""
        body = attributes(node)["body"]
        limit, condition, *state = (operands.get(name) for name in node.input)
        most = math.inf if limit is None else limit.item()
        goes_on: Any = np.array(True) if condition is None else condition
        collected = []
        for turn in itertools.count():
            if turn >= most or not (condition is None or goes_on.all()):
                break
            if turn == _MOST_TURNS:
                raise ValueError(f"a loop goes on for more than {_MOST_TURNS} turns")
            given = zip(body.input, (np.array(turn, np.int64), goes_on, *state), strict=True)
            values = operands | {value.name: x for value, x in given}
            goes_on, *results = self._of_graph(body, values, rounder)
            state, rest = results[: len(state)], results[len(state) :]
            collected.append(list(flat_arrays(rest)))
        return [*state, *map(np.stack, zip(*collected, strict=True))] if collected else []


def _rounded(rounder: Rounder, name: str, value: Any, origin: Origin) -> Any:
    if isinstance(value, list):
        return [_rounded(rounder, name, item, origin) for item in value]
    return rounder(name, value, origin) if isinstance(value, np.ndarray) else value
