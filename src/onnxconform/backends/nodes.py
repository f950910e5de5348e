"""Running one ONNX node on a backend, which needs no torch."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from onnxconform.backends.interface import Backend
from onnxconform.backends.providers import ProviderSpec
from onnxconform.core.errors import ConformanceError, UsageError, describe, headline, unknown_name
from onnxconform.core.quiet import quiet
from onnxconform.core.result import Blame, Failure, Result, Verdict
from onnxconform.core.target import USUAL_OPSET
from onnxconform.core.tolerance import Array
from onnxconform.graph.reading import STANDARD_DOMAINS, require_known_opset
from onnxconform.graph.single_node import model_of
from onnxconform.graph.storage import StoredModel


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[ArrayLike] | Mapping[str, ArrayLike] = (),
    backend: Any = "onnxruntime",
    opset_version: int | None = None,
    *,
    providers: ProviderSpec = None,
    constants: Collection[str] = (),
) -> dict[str, Any]:
    """The node's outputs by name. The inputs named in `constants` are given as initializers.

    Raises `UsageError` if the node is not valid, and `ConformanceError` if the backend fails.
    """
    if not isinstance(node, onnx.NodeProto):
        raise UsageError(f"expected a NodeProto, not a {type(node).__name__}")
    values = _by_name(node, inputs)
    for name in constants:
        if name not in values:
            raise unknown_name("input", name, values)
    opset = _usual_opset(node) if opset_version is None else require_known_opset(opset_version)
    model = _valid_model(node, values, opset, constants)
    runtime = Backend.resolve(backend, providers)
    names = [output.name for output in model.graph.output]
    with tempfile.TemporaryDirectory(prefix="onnxconform-") as home, quiet():
        try:
            session = runtime.load(StoredModel.of(model, Path(home)))
            outputs = session.outputs({n: x for n, x in values.items() if n not in constants})
            if len(outputs) != len(names):
                counts = f"got {len(outputs)}, expected {len(names)}"
                raise Failure(Verdict.MISMATCH, f"output count differs: {counts}")
        except Failure as failure:
            # Values that a valid node rejects, such as an index out of range, are the caller's.
            blame = Blame.UNKNOWN if failure.verdict is Verdict.RUNTIME_ERROR else Blame.RUNTIME
            result = Result(failure.verdict, blame, failure.message, model=model)
            raise ConformanceError(result) from failure
    return dict(zip(names, outputs, strict=True))


def random_inputs(
    *shapes: int | Sequence[int], dtype: DTypeLike = np.float32, seed: int = 0
) -> tuple[Array, ...]:
    """A normally distributed array of each shape, the same in every run and on every machine."""
    if np.dtype(dtype).kind not in "fV":
        raise UsageError(f"random inputs are floating-point numbers, not {np.dtype(dtype)}")
    generator = np.random.RandomState(seed)  # NumPy keeps only this generator's stream fixed.
    try:
        return tuple(generator.standard_normal(shape).astype(dtype) for shape in shapes)
    except (TypeError, ValueError) as error:
        raise UsageError(f"each shape must be a list of sizes, not {shapes}: {error}") from error


def _by_name(node: onnx.NodeProto, inputs: Any) -> dict[str, Array]:
    listed = list(filter(None, node.input))
    names = list(dict.fromkeys(listed))
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(given) != len(names):
            raise UsageError(f"{node.op_type} takes {names}, but {len(given)} values were given")
        inputs = dict(zip(names, given, strict=True))
    if inputs.keys() != set(names):
        raise UsageError(f"{node.op_type} takes {names}, but {list(inputs)} were given")
    arrays = {name: np.asarray(inputs[name]) for name in names}
    return {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in arrays.items()}


def _usual_opset(node: onnx.NodeProto) -> int:
    """Or the first opset that has the operator, if that is later."""
    later = range(USUAL_OPSET, onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in later if onnx.defs.has(node.op_type, opset)), USUAL_OPSET)


def _valid_model(
    node: onnx.NodeProto, values: Mapping[str, Array], opset: int, constants: Collection[str]
) -> onnx.ModelProto:
    if node.domain in STANDARD_DOMAINS and not onnx.defs.has(node.op_type):
        standard = (schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
        raise unknown_name("ONNX operator", node.op_type, standard)
    try:
        model = model_of(node, values, opset, constants)
        # Not the whole checker, which wants a rank for each output: that may depend on values.
        context = onnx.checker.C.CheckerContext()
        context.ir_version = model.ir_version
        context.opset_imports = {each.domain: each.version for each in model.opset_import}
        if not any(attribute.HasField("g") for attribute in node.attribute):
            onnx.checker.check_node(node, context)
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except Exception as error:
        problem = headline(describe(error))
        raise UsageError(f"this {node.op_type} is not valid at opset {opset}: {problem}") from error
    return model
