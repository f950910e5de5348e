"""What `onnx.checker` makes of a model."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from onnxconform.core.errors import describe, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.ordering import in_order
from onnxconform.graph.reading import STANDARD_DOMAINS, nodes
from onnxconform.graph.storage import StoredModel


@contextlib.contextmanager
def checked(
    model: StoredModel, notes: list[str], *, may_be_unsorted: bool = False
) -> Iterator[None]:
    """Check the model, for the body to run it.

    Strict shape inference has faults of its own, some runtimes still have operators that were
    taken out of ONNX, and some sort the nodes themselves. So these make a model invalid only if it
    then fails to run; otherwise they are a note.
    """
    doubt, note = _objection(model, strict=True), ""
    confirmed_by = {Verdict.RUNTIME_ERROR}
    if doubt and (rejection := _objection(model, strict=False)):
        doubt = f"onnx.checker: {rejection}"
        if not (may_be_unsorted and _is_valid_once_sorted(model)):
            raise Failure(Verdict.INVALID_MODEL, Stage.CHECKER, doubt)
        note = "the nodes are not topologically sorted, which other runtimes may refuse"
    elif doubt:
        doubt = f"strict shape inference objects: {doubt}"
        if "unsupported type" in doubt:  # No runtime owes a kernel for that.
            confirmed_by.add(Verdict.NO_KERNEL)
    if removed := _removed_operators(model.proto):
        doubt = f"ONNX no longer has the operator {', '.join(removed)}"
        confirmed_by.add(Verdict.NO_KERNEL)
    try:
        yield
    except Failure as failure:
        if doubt and failure.verdict in confirmed_by:
            message, doubt = f"{doubt}\n{failure.message}", None
            raise Failure(Verdict.INVALID_MODEL, Stage.CHECKER, message) from failure
        raise
    finally:
        if doubt:
            notes.append(note or headline(doubt))


def _is_valid_once_sorted(model: StoredModel) -> bool:
    with tempfile.TemporaryDirectory(prefix="onnxconform-") as folder:
        return _objection(in_order(model, Path(folder)), strict=False) is None


def _removed_operators(model: onnx.ModelProto) -> list[str]:
    """The checker lets through the experimental operators of ONNX's first years."""
    standard = {node.op_type for node in nodes(model) if node.domain in STANDARD_DOMAINS}
    return sorted(name for name in standard if not onnx.defs.has(name))


def _objection(model: StoredModel, *, strict: bool) -> str | None:
    try:
        onnx.checker.check_model(model.path, full_check=strict)
    except Exception as error:
        return describe(error)
    return None
