"""Writing a model that has passed, with its inputs and outputs, as ONNX test data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxconform.api.exports import ExportTask
from onnxconform.core.compare import Output, compare, in_graph_form
from onnxconform.core.errors import UsageError
from onnxconform.core.notes import about
from onnxconform.core.result import Result
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict
from onnxconform.core.versions import environment
from onnxconform.execution.pipeline import run_case
from onnxconform.execution.policy import RunPolicy
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.testdata import DataSet, write_test_data, write_tolerance
from onnxconform.graph.values import flat_arrays, grouped_like
from onnxconform.results.folders import foreign_file, write_meta
from onnxconform.verifier.case import Case
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class TestDataTask(ExportTask):
    folder: Path
    """Empty, and filled only if the check passes."""

    def run(self, policy: RunPolicy, workspace: Workspace) -> Result:
        with self.process_state():
            result, outcome = run_case(self.case(workspace), policy, workspace)
            if result.ok and outcome.model:
                return result.noting(*_write(outcome.case, outcome.model, self.folder))
        return result


def require_free(folder: Path) -> None:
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


def _write(case: Case, model: StoredModel, folder: Path) -> list[str]:
    """Returns notes."""
    session = case.backend.load(model)
    data_sets: list[DataSet] = []
    notes: list[str] = []
    bounds: list[tuple[float, float]] = []
    given, tolerance = case.inputs[0], case.comparator.tolerance
    assert isinstance(given, Given)
    starts = (*given.given, *given.further())
    for sample in (step for start in starts for step in given.steps_from(start, [])):
        feeds = case.contract.feeds(model.proto, sample.inputs)
        outputs = session.outputs(feeds)
        actual = list(flat_arrays(outputs))
        if compare(sample.expected, actual, tolerance) is None:
            outputs = grouped_like(outputs, map(as_the_graph_gives, sample.expected, actual))
        else:  # It passed by rounding, ties, a mask or `accept`, which no reader could allow for.
            notes.append(
                about("for ", sample.label, f", the outputs of {case.backend.name} are stored")
            )
        data_sets.append(DataSet(feeds, outputs))
        bounds += (output.bounds(tolerance) for output in sample.expected)
    write_tolerance(folder, bounds)
    write_test_data(folder, model, data_sets)
    meta = {"verdict": Verdict.PASS, "target": case.target, "tolerance": vars(tolerance)}
    write_meta(folder, meta | environment())
    return notes


def as_the_graph_gives(expected: Output, actual: Array) -> Array:
    """Eager's values, but a complex number as a pair, and a Python number in the graph's dtype."""
    if not expected.is_compared:
        return actual
    return np.asarray(in_graph_form(expected.value, actual.dtype), actual.dtype)
