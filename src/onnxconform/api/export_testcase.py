"""`export_testcase`: a model that has passed, with its inputs and outputs, as ONNX test data."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from onnxconform.api.check import export_task
from onnxconform.core.compare import compare
from onnxconform.core.errors import UsageError
from onnxconform.core.files import taking_turns
from onnxconform.core.packages import environment
from onnxconform.core.result import Result, about
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays, grouped_like
from onnxconform.options.keywords import CheckOptions
from onnxconform.options.parsed import Options
from onnxconform.testdata.folders import drafting, foreign_file, write_meta
from onnxconform.testdata.layout import (
    DataSet,
    as_the_graph_gives,
    write_test_data,
    write_tolerance,
)
from onnxconform.verifier.check import Check
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.workspace import Workspace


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
        parsed = parsed.but(test_with_inputs=list(parsed.test_with_inputs))
    try:
        _require_free(folder)
        with contextlib.ExitStack() as stack, drafting(folder) as draft:
            task = export_task(model, args, kwargs, parsed)
            task = dataclasses.replace(task, judge=partial(_check_and_write, draft))
            result = run_task(task, parsed.policy)
            result.raise_for_failure()
            stack.enter_context(taking_turns(folder))
            _require_free(folder)  # Again, since an export can take minutes.
    except OSError as error:
        raise UsageError(f"cannot write the test case to {folder}: {error}") from error
    result.warn_of_notes()
    return result


def _check_and_write(folder: Path, check: Check, policy: RunPolicy, workspace: Workspace) -> Result:
    """The folder is empty, and is filled only if the check passes."""
    # Whoever runs the case has only the graph and its data, and so cannot share draws.
    result, outcome = run_check(check.with_own_draws(), policy, workspace)
    if result.ok and outcome.model:
        return result.noting(*_write(outcome.check, outcome.model, folder))
    return result


def _require_free(folder: Path) -> None:
    """It may be missing, empty, or as an earlier `export_testcase` left it."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    if name := foreign_file(folder, verdict=Verdict.PASS):
        raise UsageError(
            f"{folder} holds {name}, which export_testcase did not write, or which has been "
            "changed since; choose an empty folder"
        )
    if Path.cwd().is_relative_to(folder):
        raise UsageError(f"{folder} is replaced as a whole, so it cannot be the current folder")


def _write(check: Check, model: StoredModel, folder: Path) -> list[str]:
    """Returns notes."""
    session = check.backend.load(model)
    data_sets: list[DataSet] = []
    notes: list[str] = []
    bounds: list[tuple[float, float]] = []
    given, tolerance = check.inputs[0], check.comparator.tolerance
    assert isinstance(given, Given)
    starts = (*given.given, *given.further())
    for sample in (step for start in starts for step in given.steps_from(start, [])):
        feeds = check.contract.feeds(model.proto, sample.inputs)
        outputs = session.outputs(feeds)
        actual = list(flat_arrays(outputs))
        if compare(sample.expected, actual, tolerance) is None:
            outputs = grouped_like(outputs, map(as_the_graph_gives, sample.expected, actual))
        else:  # It passed by rounding, ties, a mask or `accept`, which no reader could allow for.
            notes.append(
                about("for ", sample.label, f", the outputs of {check.backend.name} are stored")
            )
        data_sets.append(DataSet(feeds, outputs))
        bounds += (output.bounds(tolerance) for output in sample.expected)
    write_tolerance(folder, bounds)
    write_test_data(folder, model, data_sets)
    meta = {"verdict": Verdict.PASS, "target": check.target, "tolerance": vars(tolerance)}
    write_meta(folder, meta | environment())
    return notes
