"""ONNX's own evaluator, written in NumPy: slow, and independent of every runtime."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from onnxconform.backends.request import BackendRequest, Feeds, Runner, require_cpu
from onnxconform.core.spilling import LARGEST_IN_MEMORY
from onnxconform.graph.dataflow import last_used
from onnxconform.graph.reading import nodes, operator_of
from onnxconform.graph.values import flat_arrays
from onnxconform.graph.weights import external_tensors, read_in, values_of


def load(request: BackendRequest) -> Runner:
    require_cpu(request.providers, "reference")
    model, weights = _apart(request.model, request.path.parent)
    evaluator = ReferenceEvaluator(model)
    forgetful = functools.cache(lambda: ReferenceEvaluator(_forgetful(model)))

    def run(feeds: Feeds) -> Sequence[Any]:
        is_large = any(x.nbytes > LARGEST_IN_MEMORY for x in flat_arrays(feeds.values()))
        chosen = forgetful() if is_large else evaluator
        with np.errstate(all="ignore"):
            return list(chosen.run(None, values_of(weights, request.path.parent) | feeds))

    return run


load.obeys_optimize = False  # type: ignore[attr-defined]
load.reads_the_file = True  # type: ignore[attr-defined]


def _apart(model: onnx.ModelProto, folder: Path) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """Without the weights that are in files. Those are fed, since the evaluator would copy them."""
    if not any(external_tensors(model)):
        return model, []
    rest, initializers = copy.deepcopy(model), model.graph.initializer
    del rest.graph.initializer[:]
    rest.graph.initializer.extend(x for x in initializers if not uses_external_data(x))
    read_in(external_tensors(rest), folder)
    return rest, list(filter(uses_external_data, initializers))


def _forgetful(model: onnx.ModelProto) -> onnx.ModelProto:
    """The evaluator keeps every value to the end, so each is overwritten after its last use."""
    changed = copy.deepcopy(model)
    del changed.graph.node[:]
    nothing = onnx.numpy_helper.from_array(np.zeros(0))
    for node, spent in zip(model.graph.node, last_used(model.graph), strict=True):
        erasers = (onnx.helper.make_node("Constant", [], [name], value=nothing) for name in spent)
        changed.graph.node.extend([node, *erasers])
    return changed


def blind_spot(model: onnx.ModelProto) -> str | None:
    """A part of the model that the evaluator passes over without a word."""
    for node in nodes(model):
        if operator_of(node) in ("RNN", "LSTM", "GRU") and any(node.input[4:5]):
            return f"it ignores the sequence_lens of {node.op_type}"
    return None
