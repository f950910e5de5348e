"""Single ONNX nodes: running one, and holding one to a formula. Neither needs torch."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from onnxconform.backends.interface import Backend
from onnxconform.backends.request import ProviderSpec
from onnxconform.comparison.comparators import Allclose, Comparator
from onnxconform.comparison.judgements import Compared, Judgement
from onnxconform.comparison.run import Run
from onnxconform.core.errors import UsageError, describe, headline, unknown_name
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.quiet import quiet
from onnxconform.core.sample import Sample
from onnxconform.core.target import USUAL_OPSET
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.reading import STANDARD_DOMAINS, require_known_opset
from onnxconform.graph.storage import StoredModel
from onnxconform.options.parsed import Options
from onnxconform.probes.series import Probes
from onnxconform.verifier.check import Check
from onnxconform.verifier.contract import Contract, Interface
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.outcome import outcome_of
from onnxconform.verifier.references import Formula, Stored
from onnxconform.verifier.source import SingleNode
from onnxconform.verifier.workspace import Workspace


def node_check(
    operator: str,
    attributes: Mapping[str, Any],
    formula: Callable[..., Array],
    arrays: Sequence[Array],
    constants: Mapping[str, Array],
    options: Options,
    workspace: Workspace,
) -> Check:
    """One node against a formula of `arrays`, which `constants` follow as initializers."""
    reference = Formula(formula)
    opset, as_inputs = options.opset_version or USUAL_OPSET, options.keep_initializers_as_inputs
    inputs = {f"input_{position}": x for position, x in enumerate(arrays)}
    names = [*inputs, *constants]
    node = onnx.helper.make_node(operator, names, ["output_0"], **attributes)
    example = Sample("the example", inputs, reference.run(inputs))
    return Check(
        source=SingleNode(node, opset, inputs, constants, as_inputs),
        passes=options.resolved_passes(),
        backend=options.resolved_backend(),
        contract=Interface(opset=opset, example=example, initializers_as_inputs=as_inputs),
        reference=reference,
        example=example,
        inputs=[Given([example]), Probes()],
        comparator=Allclose(options.tolerance),
    )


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
    fed = {name: x for name, x in values.items() if name not in constants}
    source = SingleNode(node, opset, fed, {name: values[name] for name in constants})
    _require_valid(source)
    sample = Sample("the given inputs", fed, expected=())
    check = Check(
        source=source,
        backend=Backend.resolve(backend, providers),
        contract=_ValidAlready(),
        reference=Stored([sample]),
        example=sample,
        inputs=[Given([sample])],
        comparator=_Anything(),
    )
    with tempfile.TemporaryDirectory(prefix="onnxconform-") as home, quiet():
        workspace = Workspace(Path(home))
        outcome = outcome_of(check, source.produce(workspace), workspace)
    names = list(filter(None, node.output))
    if outcome.failure is None and len(outcome.outputs) != len(names):
        message = f"output count differs: got {len(outcome.outputs)}, expected {len(names)}"
        outcome.failure = Failure(Verdict.MISMATCH, Stage.COMPARE, message, "count")
    if failure := outcome.failure:
        # Values that a valid node rejects, such as an index out of range, are the caller's.
        failure.blame = Blame.UNKNOWN if failure.verdict is Verdict.RUNTIME_ERROR else Blame.RUNTIME
        outcome.result.raise_for_failure()
    return dict(zip(names, outcome.outputs, strict=True))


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


class _ValidAlready(Contract):
    """`_require_valid` takes the checker's place."""

    def enforced(
        self, model: StoredModel, notes: list[str]
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _Anything(Comparator):
    def judge(self, run: Run) -> Judgement:
        """The outputs are the caller's to judge."""
        return Compared()


def _require_valid(source: SingleNode) -> None:
    node, opset = source.node, source.opset
    if node.domain in STANDARD_DOMAINS and not onnx.defs.has(node.op_type):
        standard = (schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
        raise unknown_name("ONNX operator", node.op_type, standard)
    try:
        model = source.proto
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
