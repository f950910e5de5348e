"""The cases as onnx gives them, in our types."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.core.tolerance import Array, Tolerance, is_inexact, largest_magnitude
from onnxconform.graph.values import Value, flat_arrays

if TYPE_CHECKING:
    from onnx.backend.test.case.test_case import TestCase

_LEAST_RTOL = {"bfloat16": 2**-6, "float16": 2**-9}
"""Two steps. ONNX's runner allows those in bfloat16, but less in float16 than runtimes round by."""
_TRANSFORMS = ("DFT", "STFT")
_STEPS_OF_A_TRANSFORM = 16
"""Of its largest value. Where the terms cancel, ONNX expects the zero that float64 gives."""


@dataclass(frozen=True, eq=False)
class NodeCase:
    name: str
    """ONNX's, such as `test_abs`. One with `_expanded` has the body of the node's function."""
    model: onnx.ModelProto
    inputs: Mapping[str, Value]
    outputs: Sequence[Value]
    tolerance: Tolerance

    @property
    def id(self) -> str:
        return f"TestNodeCases::{self.name}"

    @property
    def arrays(self) -> list[Array]:
        return list(flat_arrays([*self.inputs.values(), *self.outputs]))


@functools.cache
def generated_cases() -> list[NodeCase]:
    """This takes seconds. onnx seeds NumPy for each case, so they are the same every time."""
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            mock.patch.object(np, "empty", np.zeros),  # Or some inputs are whatever is in memory.
        ):
            return sorted(map(_case, collect_testcases(None)), key=lambda case: case.name)
    finally:
        np.random.set_state(state)


def _case(given: TestCase) -> NodeCase:
    assert given.model is not None
    assert given.data_sets is not None
    [(inputs, outputs)] = given.data_sets
    fed = {x.name: _value(each) for x, each in zip(given.model.graph.input, inputs, strict=False)}
    expected = list(map(_value, outputs))
    floats = list(filter(is_inexact, flat_arrays(expected)))
    rtol, atol = min((_LEAST_RTOL.get(x.dtype.name, 0) for x in floats), default=0), 0.0
    if any(node.op_type in _TRANSFORMS for node in given.model.graph.node):
        step = float(ml_dtypes.finfo(floats[0].dtype).eps) * largest_magnitude(floats[0])
        atol = _STEPS_OF_A_TRANSFORM * step
    tolerance = Tolerance(max(given.rtol, rtol), max(given.atol, atol))
    return NodeCase(given.name, given.model, fed, expected, tolerance)


def _value(given: Any) -> Value:
    if given is None or isinstance(given, list):
        return given and list(map(_value, given))
    array = numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given
    return np.asarray(array, object if array.dtype.kind == "U" else None)
