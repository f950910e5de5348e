"""`check` and `run_model_test`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxconform.core.errors import ConformanceError
from onnxconform.core.result import Result
from onnxconform.harness.job import Job
from onnxconform.harness.options import Options
from onnxconform.harness.running import run_job


def check(
    model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Result:
    """Export a module or function, run it, and compare its outputs with eager PyTorch's.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    The options are the fields of `onnxconform.harness.options.Options`.
    """
    return run_job(Job(model, args, kwargs, Options.parse(options)))


def run_model_test(
    model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Result:
    """Like `check`, but raises `ConformanceError` unless the verdict is a pass."""
    __tracebackhide__ = True
    return require_pass(check(model, args, kwargs, **options))


def require_pass(result: Result) -> Result:
    __tracebackhide__ = True
    if not result.ok:
        raise ConformanceError(result)
    return result
