"""Whether a model is valid: by `onnx.checker`, and by the shapes that it declares."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from onnxconform.core.errors import describe, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.editing import in_order
from onnxconform.graph.reading import (
    NO_NAME,
    STANDARD_DOMAINS,
    declared_shape,
    fits_shape,
    nodes,
    operator_of,
    opset_of,
    schema_of,
    stored_tensors,
)
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value

_UNCHECKED = "onnxruntime"


@contextlib.contextmanager
def checked(
    model: StoredModel, notes: list[str], *, may_be_unsorted: bool = False
) -> Iterator[None]:
    """Check the model, for the body to run it.

    Strict shape inference has faults of its own, some runtimes still have operators that were
    taken out of ONNX, and some sort the nodes themselves. So these make a model invalid only if it
    then fails to run; otherwise they are a note. A model that `may_be_unsorted` comes from a file
    or a pass, and may have onnxruntime's own operators too.
    """
    doubt, note = _objection(model, strict=True), ""
    own: list[str] = []
    confirmed_by = {Verdict.RUNTIME_ERROR}
    rejection = doubt and _objection(model, strict=False)
    if rejection and may_be_unsorted and (own := onnxruntimes_own(model.proto)):
        if rejection := _objection_apart_from(own, model):
            raise _invalid(f"onnx.checker: {rejection}")
        notes.append(f"ONNX does not define {', '.join(own)}, which other runtimes may refuse")
        doubt = None
    elif rejection:
        doubt = f"onnx.checker: {rejection}"
        if not (may_be_unsorted and _is_valid_once_sorted(model)):
            raise _invalid(doubt)
        note = "the nodes are not topologically sorted, which other runtimes may refuse"
    elif doubt:
        doubt = f"strict shape inference objects: {doubt}"
        if "unsupported type" in doubt:  # No runtime owes a kernel for that.
            confirmed_by.add(Verdict.NO_KERNEL)
    if removed := [name for name in _removed_operators(model.proto) if name not in own]:
        doubt = f"ONNX no longer has the operator {', '.join(removed)}"
        confirmed_by.add(Verdict.NO_KERNEL)
    try:
        yield
    except Failure as failure:
        if doubt and failure.verdict in confirmed_by:
            invalid, doubt = _invalid(f"{doubt}\n{failure.message}"), None
            invalid.sample, invalid.fed = failure.sample, failure.fed
            raise invalid from failure
        raise
    finally:
        if doubt:
            notes.append(note or headline(doubt))


def _invalid(message: str) -> Failure:
    return Failure(Verdict.INVALID_MODEL, Stage.CHECKER, message, error=message)


def _objection(model: StoredModel, *, strict: bool) -> str | None:
    try:
        onnx.checker.check_model(model.path, full_check=strict)
    except Exception as error:
        return describe(error)
    return None


def _is_valid_once_sorted(model: StoredModel) -> bool:
    with tempfile.TemporaryDirectory(prefix="onnxconform-") as folder:
        return _objection(in_order(model, Path(folder)), strict=False) is None


def _objection_apart_from(operators: list[str], model: StoredModel) -> str | None:
    """The checker passes over an operator of a domain that it does not know."""
    proto = copy.deepcopy(model.proto)
    proto.opset_import.add(domain=_UNCHECKED, version=1)
    for node in nodes(proto):
        node.domain = _UNCHECKED if operator_of(node) in operators else node.domain
    for tensor in filter(uses_external_data, stored_tensors(proto)):
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0]))
    with tempfile.TemporaryDirectory(prefix="onnxconform-") as folder:
        rest = in_order(StoredModel.of(proto, Path(folder)), Path(folder))
        return _objection(rest, strict=False)


def _removed_operators(model: onnx.ModelProto) -> list[str]:
    """The checker lets through the experimental operators of ONNX's first years."""
    standard = {node.op_type for node in nodes(model) if node.domain in STANDARD_DOMAINS}
    return sorted(name for name in standard if not onnx.defs.has(name))


def onnxruntimes_own(model: onnx.ModelProto) -> list[str]:
    """Operators that it has put among ONNX's, or whose domain it lets a model leave unimported."""
    imported = {*STANDARD_DOMAINS, *(opset.domain for opset in model.opset_import)}
    undefined = {
        operator_of(node)
        for node in nodes(model)
        if schema_of(node, model) is None
        if node.domain in STANDARD_DOMAINS or node.domain not in imported
    }
    return sorted(undefined & _operators_of_onnxruntime(opset_of(model) or 0) if undefined else ())


def _operators_of_onnxruntime(opset: int) -> set[str]:
    from onnxruntime.capi import onnxruntime_pybind11_state as bindings

    return {
        f"{schema.domain}::{schema.name}" if schema.domain else schema.name
        for schema in bindings.get_all_operator_schema()
        if not schema.deprecated and (schema.domain or schema.since_version <= opset)
    }


class Misdeclaration(NamedTuple):
    position: int
    name: str
    axis: int | None
    """That whose name is wrong. None if it is the rank or a fixed size."""
    message: str


def misdeclarations(
    model: onnx.ModelProto, feeds: Mapping[str, Any], outputs: Sequence[Value]
) -> Iterator[Misdeclaration]:
    """In ONNX, a name stands for one size wherever it occurs. The inputs say which."""
    sizes: defaultdict[int | str, set[int]] = defaultdict(set)
    for value in model.graph.input:
        if isinstance(x := feeds.get(value.name), np.ndarray):
            for name, size in zip(declared_shape(value) or (), x.shape, strict=False):
                sizes[name].add(size)
    for position, (value, y) in enumerate(zip(model.graph.output, outputs, strict=False)):
        if (declared := declared_shape(value)) is None or not isinstance(y, np.ndarray):
            continue
        message = (
            f"output {value.name!r} is declared with shape {declared}, but has {list(y.shape)}"
        )
        if not fits_shape(y.shape, declared):
            yield Misdeclaration(position, value.name, None, message)
            continue
        for axis, (name, size) in enumerate(zip(declared, y.shape, strict=True)):
            if name not in NO_NAME and size not in sizes.get(name, {size}):
                where = f"{message}, where {name!r} is {min(sizes[name])}"
                yield Misdeclaration(position, value.name, axis, where)
