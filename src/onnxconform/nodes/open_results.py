"""Cases whose result ONNX leaves open: random draws, and casts to an integer that is too small.

They expect whatever NumPy gave, which no runtime owes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxconform.comparison.comparators import Allclose, mismatch
from onnxconform.comparison.judgements import Failed, Judgement
from onnxconform.comparison.run import Run
from onnxconform.core.compare import Difference, compare
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.graph.reading import operators
from onnxconform.graph.values import flat_arrays
from onnxconform.nodes.cases import NodeCase

_LEAST_CHANCE = 1e-7
"""A number of kept elements that is less likely than this is a mismatch."""


def with_settled_results(case: NodeCase) -> NodeCase:
    """With the inputs changed just so far that only one result is right."""
    if case.name.startswith("test_bernoulli"):
        x, y = case.arrays
        return _with(case, np.round(x), np.round(x).astype(y.dtype))
    if case.name.startswith("test_cast"):
        x, *_, y = case.arrays
        if is_inexact(x) and "int" in y.dtype.name:
            limits = ml_dtypes.iinfo(y.dtype)
            fits = (limits.min <= x) & (x <= limits.max)
            return _with(case, *(np.where(fits, each, np.zeros_like(each)) for each in (x, y)))
    return case


def _with(case: NodeCase, first_input: Array, output: Array) -> NodeCase:
    inputs = {**case.inputs, next(iter(case.inputs)): first_input}
    return replace(case, inputs=inputs, outputs=[output])


def dropped_share(case: NodeCase) -> float:
    """0 unless it is a `Dropout` in training mode."""
    if operators(case.model) != ["Dropout"] or len(case.inputs) < 3:
        return 0.0
    _, ratio, is_training = flat_arrays(case.inputs.values())
    return float(ratio) if is_training else 0.0


@dataclass(frozen=True)
class AnyDropout(Allclose):
    """Any elements may be dropped, if a likely number are kept, scaled and marked in the mask."""

    ratio: float = field(kw_only=True)

    @property
    def terms(self) -> dict[str, Any]:
        return {"is_random": True}

    def judge(self, run: Run) -> Judgement:
        difference = compare(run.expected, run.actual, self.tolerance)
        if difference and difference.kind != "values":
            return mismatch(difference)
        x, is_kept = next(iter(run.sample.inputs.values())), run.actual[0] != 0
        right = (x * is_kept / (1 - self.ratio)).astype(x.dtype), is_kept
        expected = [replace(out, value=y) for out, y in zip(run.expected, right, strict=False)]
        return self._unlikely(run, int(is_kept.sum()), x.size) or super().judge(
            replace(run, expected=expected)
        )

    def _unlikely(self, run: Run, kept: int, size: int) -> Failed | None:
        chance = math.comb(size, kept) * (1 - self.ratio) ** kept * self.ratio ** (size - kept)
        if chance >= _LEAST_CHANCE:
            return None
        path = run.expected[0].path
        message = f"{path}: values differ: {kept} of {size} are kept, at a ratio of {self.ratio:g}"
        return mismatch(Difference("values", path, message))
