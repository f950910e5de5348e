"""`check`, `run_model_test` and `export_testcase`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxconform.core.errors import ConformanceError, UsageError
from onnxconform.core.result import Result
from onnxconform.harness.delivering import require_free
from onnxconform.harness.job import Job
from onnxconform.harness.options import Options
from onnxconform.harness.running import run_job
from onnxconform.results.folders import drafting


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


def export_testcase(
    model: Any,
    args: Any,
    out_dir: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Like `run_model_test`, and on a pass write the model and its data as an ONNX test case.

    There is a data set for the example and for each of `test_with_inputs`.
    """
    __tracebackhide__ = True
    if not isinstance(out_dir, str | os.PathLike):
        raise UsageError(f"out_dir must be the path of a folder, not a {type(out_dir).__name__}")
    folder, parsed = Path(out_dir).resolve(), Options.parse(options)
    try:
        require_free(folder)
        with drafting(folder) as draft:
            result = require_pass(run_job(Job(model, args, kwargs, parsed, deliver_to=draft)))
            require_free(folder)  # Again, since an export can take minutes.
    except OSError as error:
        raise UsageError(f"cannot write the test case to {folder}: {error}") from error
    return result


def require_pass(result: Result) -> Result:
    __tracebackhide__ = True
    if not result.ok:
        raise ConformanceError(result)
    return result
