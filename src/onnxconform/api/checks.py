"""`check`, `run_model_test` and `export_testcase`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

from onnxconform.api.exports import ExportTask
from onnxconform.api.keywords import CheckOptions, Options
from onnxconform.api.writing import TestDataTask, require_free
from onnxconform.core.errors import UsageError
from onnxconform.core.files import taking_turns
from onnxconform.core.result import Result
from onnxconform.execution.runner import run_task
from onnxconform.results.folders import drafting


def check(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[CheckOptions],
) -> Result:
    """Export a module or function, run it, and compare its outputs with eager PyTorch's.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    """
    parsed = Options.parse(options)
    return run_task(ExportTask(model, args, kwargs, parsed), parsed.policy)


def run_model_test(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[CheckOptions],
) -> Result:
    """Like `check`, but raises `ConformanceError` unless it is a pass, and warns of its notes."""
    __tracebackhide__ = True
    result = check(model, args, kwargs, **options)
    result.raise_for_failure()
    result.warn_of_notes()
    return result


def export_testcase(
    model: Any,
    args: Any,
    out_dir: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[CheckOptions],
) -> Result:
    """Like `run_model_test`, and on a pass write the model and its data as an ONNX test case.

    There is a data set for the example and for each of `test_with_inputs`, and their steps.
    """
    __tracebackhide__ = True
    if not isinstance(out_dir, str | os.PathLike):
        raise UsageError(f"out_dir must be the path of a folder, not a {type(out_dir).__name__}")
    folder, parsed = Path(out_dir).resolve(), Options.parse(options)
    if isinstance(parsed.test_with_inputs, Iterator):  # It is read again to be written.
        parsed = dataclasses.replace(parsed, test_with_inputs=list(parsed.test_with_inputs))
    try:
        require_free(folder)
        with contextlib.ExitStack() as stack, drafting(folder) as draft:
            result = run_task(
                TestDataTask(model, args, kwargs, parsed, folder=draft), parsed.policy
            )
            result.raise_for_failure()
            stack.enter_context(taking_turns(folder))
            require_free(folder)  # Again, since an export can take minutes.
    except OSError as error:
        raise UsageError(f"cannot write the test case to {folder}: {error}") from error
    result.warn_of_notes()
    return result
