"""ONNX's own evaluator, written in NumPy: slow, and independent of every runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxconform.backends.providers import require_cpu
from onnxconform.backends.request import BackendRequest, Feeds, Runner
from onnxconform.graph.reading import nodes, operator_of
from onnxconform.graph.storage import StoredModel


def load(request: BackendRequest) -> Runner:
    require_cpu(request.providers, "reference")
    stored = StoredModel(request.model, request.path)
    evaluator = ReferenceEvaluator(stored.whole_copy() if stored.data_files else stored.proto)

    def run(feeds: Feeds) -> Sequence[Any]:
        with np.errstate(all="ignore"):
            return list(evaluator.run(None, feeds))

    return run


load.obeys_optimize = False  # type: ignore[attr-defined]


def blind_spot(model: onnx.ModelProto) -> str | None:
    """A part of the model that the evaluator passes over without a word."""
    for node in nodes(model):
        if operator_of(node) in ("RNN", "LSTM", "GRU") and any(node.input[4:5]):
            return f"it ignores the sequence_lens of {node.op_type}"
    return None
