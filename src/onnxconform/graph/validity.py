"""What `onnx.checker` makes of a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx

from onnxconform.core.errors import describe, headline
from onnxconform.core.result import Failure, Verdict
from onnxconform.graph.storage import StoredModel


@contextlib.contextmanager
def checked(model: StoredModel, notes: list[str]) -> Iterator[None]:
    """Check the model, for the body to run it.

    Strict shape inference has faults of its own, so its word makes a model invalid only if the
    model then fails to run. Otherwise it is a note.
    """
    objection = _objection(model, strict=True)
    if objection and (rejection := _objection(model, strict=False)):
        raise Failure(Verdict.INVALID_MODEL, f"onnx.checker: {rejection}")
    try:
        yield
    except Failure as failure:
        if objection and failure.verdict is Verdict.RUNTIME_ERROR:
            message, objection = f"onnx.checker: {objection}\n{failure.message}", None
            raise Failure(Verdict.INVALID_MODEL, message) from failure
        raise
    finally:
        if objection:
            notes.append(f"strict shape inference objects: {headline(objection)}")


def _objection(model: StoredModel, *, strict: bool) -> str | None:
    try:
        onnx.checker.check_model(model.path, full_check=strict)
    except Exception as error:
        return describe(error)
    return None
