"""A case at another opset than the one that ONNX has stamped it with.

That is valid if the checker accepts it there, and no version in between has changed what one of
its nodes means. A version that has only added dtypes has the words of the one before it. Any other
is taken for a change, unless it is listed here.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
from onnx import helper

from onnxconform.core.errors import describe, headline
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.graph.reading import STANDARD_DOMAINS, attributes, nodes, opset_of
from onnxconform.nodes.cases import NodeCase


class NotAtThisOpset(Exception):
    """The case is not valid there, or might mean something else."""


class _Use(NamedTuple):
    attributes: Mapping[str, Any]
    arrays: Sequence[Array]
    """The case's inputs, then its outputs."""
    opset: int
    """The case's own."""


_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin"
_EXTENDED = {
    14: "Add Div GRU LSTM Mul RNN Reshape Sub",
    15: "BatchNormalization Shape",
    16: "Loop ScatterElements ScatterND",
    18: f"LpPool OptionalGetElement OptionalHasElement Pad Resize Split {_REDUCTIONS} ReduceProd "
    "ReduceSumSquare",
    19: "AveragePool Cast CastLike DequantizeLinear QuantizeLinear",
    20: "ReduceMax ReduceMin",
    21: "DequantizeLinear QuantizeLinear Transpose",
    22: "Dropout EyeLike LSTM",
    23: "DequantizeLinear QuantizeLinear Squeeze Unsqueeze",
    24: "QuantizeLinear",
    25: "Attention QuantizeLinear Transpose",
    27: "Range",
    28: "QuantizeLinear SpaceToDepth",
    29: "CausalConvWithState GatherND Gemm LinearAttention",
}
"""Versions that were reworded, or have added only what the checker refuses in older ones."""


def _has(attribute: str, *values: object) -> Callable[[_Use], bool]:
    return lambda use: use.attributes.get(attribute) in values


def _saturates_to_fnuz(use: _Use) -> bool:
    return any(x.dtype.name.endswith("fnuz") for x in use.arrays)


def _may_shift_too_far(use: _Use) -> bool:
    is_one_node = len(use.arrays) == 3
    return not is_one_node or bool((use.arrays[1] >= 8 * use.arrays[1].itemsize).any())


_CHANGED: dict[tuple[str, int], Callable[[_Use], bool]] = {
    ("ScatterElements", 18): _has("reduction", "max", "min"),
    ("ScatterND", 18): _has("reduction", "max", "min"),
    ("Pad", 19): _has("mode", "wrap"),
    ("Resize", 19): _has("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("AveragePool", 22): _has("ceil_mode", 1),
    ("MaxPool", 22): _has("ceil_mode", 1),
    ("Attention", 24): lambda use: use.opset >= 24,  # Its mask may be shorter than its keys.
    ("Cast", 24): _saturates_to_fnuz,
    ("CastLike", 24): _saturates_to_fnuz,
    ("BitShift", 28): _may_shift_too_far,
    ("Mod", 28): lambda use: not use.attributes.get("fmod") and any(map(is_inexact, use.arrays)),
    ("MeanVarianceNormalization", 29): _has("axes", []),
    ("ScatterElements", 29): _has("reduction", "mean"),
    ("ScatterND", 29): _has("reduction", "mean"),
}
"""Versions with a change that the checker does not see, and whether it concerns a node."""


def nearest_opset(case: NodeCase, wanted: int) -> int:
    own = opset_of(case.model) or wanted
    for opset in range(wanted, own, 1 if wanted < own else -1):
        with contextlib.suppress(NotAtThisOpset):
            at_opset(case, opset)
            return opset
    return own


def at_opset(case: NodeCase, opset: int) -> NodeCase:
    """A case of another domain gains an import of the standard one."""
    if (own := opset_of(case.model)) == opset:
        return case
    for node in nodes(case.model):
        if own and node.domain in STANDARD_DOMAINS:
            _require_the_same_meaning(node, case, own, opset)
    model = copy.deepcopy(case.model)
    others = [each for each in case.model.opset_import if each.domain not in STANDARD_DOMAINS]
    model.ClearField("opset_import")
    model.opset_import.extend([helper.make_opsetid("", opset), *others])
    model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise NotAtThisOpset(f"onnx.checker: {headline(describe(error))}") from error
    return replace(case, model=model)


def _require_the_same_meaning(node: onnx.NodeProto, case: NodeCase, own: int, other: int) -> None:
    operator = node.op_type
    for version in range(min(own, other) + 1, max(own, other) + 1):
        if not onnx.defs.has(operator, version - 1):
            raise NotAtThisOpset(f"there is no {operator} at opset {other}")
        if concerns := _CHANGED.get((operator, version)):
            has_changed = concerns(_Use(attributes(node), case.arrays, own))
        else:
            is_extended = operator in _EXTENDED.get(version, "").split()
            is_reworded = _definition(operator, version) != _definition(operator, version - 1)
            has_changed = is_reworded and not is_extended
        if has_changed:
            raise NotAtThisOpset(f"{operator} has changed at opset {version}")


@functools.cache
def _definition(operator: str, opset: int) -> object:
    """All that its schema says, but for the dtypes and the white space."""
    schema = onnx.defs.get_schema(operator, opset)
    settings = sorted(schema.attributes.items())
    parts: list[Any] = [*schema.inputs, *schema.outputs, *(each for _, each in settings)]
    words = [text.split() for text in (schema.doc or "", *(part.description for part in parts))]
    return words, schema.deprecated, [(name, str(each.default_value)) for name, each in settings]
