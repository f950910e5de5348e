"""The part of the plugin that lives where tests run: under xdist, in each worker."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from onnxconform.core.errors import ConformanceError, UsageError, headline
from onnxconform.core.machine import usable_cores
from onnxconform.core.result import Blame, Verdict
from onnxconform.harness.isolation import stop_worker
from onnxconform.harness.job import Job
from onnxconform.harness.marks import reason_to_skip
from onnxconform.harness.options import Options
from onnxconform.plugin.cases import case_id, id_of, repeat_command
from onnxconform.plugin.fixture import Conform
from onnxconform.plugin.matrix import Cell
from onnxconform.plugin.settings import Settings, ending_on_usage_error
from onnxconform.pytorch.state import preserved_random_state, seed_from
from onnxconform.results.expectations import (
    Assessment,
    Expectation,
    Standing,
    assess,
    expectations_of,
)
from onnxconform.results.records import Record

CASES_KEY = "onnxconform_cases"
NO_TARGET = "none of the selected opsets is among this test's"


@dataclass(frozen=True)
class _Case:
    id: str
    cell: Cell
    expectations: list[Expectation]
    conform: Conform


_CASE = pytest.StashKey[_Case]()
COLLECTED_CASES = pytest.StashKey[set[str]]()


class Running:
    def __init__(self, config: pytest.Config) -> None:
        with ending_on_usage_error():
            self._settings = Settings.of(config)
        self._config = config
        self._cells: dict[type | None, list[Cell]] = {}
        if workers := getattr(config, "workerinput", {}).get("workercount"):
            # Read by torch and onnxruntime in the process that runs this worker's checks.
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.cls not in self._cells:
            matrix = self._settings.matrix
            try:
                dataclasses.replace(matrix, opsets=None).for_class(metafunc.cls).require_opsets()
                self._cells[metafunc.cls] = matrix.for_class(metafunc.cls).cells()
            except UsageError as error:
                pytest.fail(f"{metafunc.definition.nodeid}: {error}", pytrace=False)
        cells = self._cells[metafunc.cls]
        left_out = pytest.mark.skip(reason=NO_TARGET)
        parameters = [pytest.param(cell, id=str(cell.target)) for cell in cells]
        parameters = parameters or [pytest.param(None, id="no-target", marks=left_out)]
        metafunc.parametrize("conform", parameters, indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Note each case before any is deselected, and put tests that share an export together."""
        cases = {case_id(item, cell.target) for item, cell in _with_cells(items)}
        self._config.stash[COLLECTED_CASES] = cases
        getattr(self._config, "workeroutput", {})[CASES_KEY] = sorted(cases)
        keys: dict[object, object] = {
            item: _export_key(item, cell) for item, cell in _with_cells(items)
        }
        first: dict[object, int] = {}
        places = {item: first.setdefault(keys.get(item, item), n) for n, item in enumerate(items)}
        items.sort(key=places.__getitem__)

    def fixture(self, request: pytest.FixtureRequest) -> Iterator[Conform]:
        item, settings = request.node, self._settings
        cell: Cell | None = getattr(request, "param", None)
        if cell is None:
            pytest.fail("`conform` must be a parameter of a pytest-style test", pytrace=False)
        marks = item.iter_markers()
        if reason := reason_to_skip(marks, cell.target.opset, cell.exporter.features):
            pytest.skip(reason)
        case = case_id(item, cell.target)
        family = cell.family if settings.use_shipped_baselines else None
        expectations = expectations_of(case, cell.target, settings.baselines, family)
        symptoms = tuple(symptom for e in expectations for symptom in e.symptoms)
        before_passes = bool(cell.target.passes) and any(e.shipped for e in expectations)
        matrix = settings.matrix.for_class(item.cls)
        template = Job(
            None,
            (),
            None,
            Options(),
            title=f"{case}-{cell.target}",
            command=repeat_command(item, cell.target),
            known=() if before_passes else symptoms,
            known_before_passes=symptoms if before_passes else (),
            export_key=_export_key(item, cell) if matrix.shares_exports else None,
            warm=not settings.cold,
        )
        defaults = {"timeout": settings.timeout, "artifacts": settings.artifacts}
        conform = Conform(cell, defaults, template)
        item.stash[_CASE] = _Case(case, cell, expectations, conform)
        with preserved_random_state():
            seed_from(case)
            yield conform

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        for function, cell in _with_cells([item]):
            error = call.excinfo.value if call.excinfo else None
            if isinstance(error, pytest.skip.Exception) and call.when != "teardown":
                case = case_id(function, cell.target)
                _attach(report, Record(case, cell.target, Verdict.SKIPPED, message=str(error)))
            elif call.when == "call" and _CASE in item.stash:
                self._judge(function, report, error)
                del item.stash[_CASE]  # It holds the exported models.
        return report

    def pytest_sessionfinish(self) -> None:
        stop_worker()

    def _judge(
        self, item: pytest.Function, report: pytest.TestReport, error: BaseException | None
    ) -> None:
        case = item.stash[_CASE]
        record = _record_of(case, error, report.duration)
        if record is None:
            return  # The test itself is broken, which is no verdict on the target.
        # A pass may break a model in just the way that the exporter is known to.
        by_pass = isinstance(error, ConformanceError) and not error.result.known
        by_pass &= bool(record.target.passes) and record.blame is Blame.OPTIMIZER
        assessment = assess(
            case.expectations, record.verdict, record.message, may_be_known=not by_pass
        )
        if assessment.symptom:
            record = dataclasses.replace(record, known=True, blame=assessment.symptom.blame)
        remark = _remark(assessment, record)
        _attach(report, record, assessment, remark)
        if isinstance(error, ConformanceError):
            report.longrepr = f"{error.result}\nrepeat: {repeat_command(item, record.target)}"
        if assessment.acceptable or self._settings.record:
            if record.failed:
                report.outcome, report.wasxfail = "skipped", remark or "recorded"
        elif remark:
            report.outcome, report.longrepr = "failed", f"{remark}\n{report.longreprtext}".strip()


def _with_cells(items: list[pytest.Item]) -> Iterator[tuple[pytest.Function, Cell]]:
    for item in items:
        cell = getattr(getattr(item, "callspec", None), "params", {}).get("conform")
        if isinstance(item, pytest.Function) and isinstance(cell, Cell):
            yield item, cell


def _export_key(item: pytest.Function, cell: Cell) -> str:
    return item.nodeid.replace(id_of(cell.target), id_of(cell.target.exported))


def _record_of(case: _Case, error: BaseException | None, seconds: float) -> Record | None:
    verdict: Verdict
    blame: Blame | None
    if error is None:
        verdict, blame, message = Verdict.PASS, None, "\n".join(case.conform.notes)
    elif isinstance(error, ConformanceError):
        verdict, blame, message = error.result.verdict, error.result.blame, error.result.details
    elif isinstance(error, AssertionError | pytest.fail.Exception):
        blame = Blame.UNKNOWN if case.cell.target.passes else Blame.EXPORTER
        verdict, message = Verdict.WRONG_STRUCTURE, str(error)
    else:
        return None
    return Record(case.id, case.cell.target, verdict, blame, seconds=seconds, message=message)


def _remark(assessment: Assessment, record: Record) -> str:
    if assessment.expectation is None:
        return ""
    entry = assessment.expectation.entry
    if assessment.standing is Standing.KNOWN:
        return f"known {record.verdict}: {entry.reason}"
    if assessment.standing is Standing.FIXED:
        return f"this known failure now passes: remove this entry ({entry.place})"
    return (
        f"the baseline ({entry.place}) expects {entry.symptom.verdict} matching "
        f"{entry.symptom.pattern!r}, but it is {record.verdict}: {headline(record.message)}"
    )


def _attach(
    report: pytest.TestReport,
    record: Record,
    assessment: Assessment | None = None,
    remark: str = "",
) -> None:
    """As plain data on the report, which is how it reaches the controller from an xdist worker."""
    attachment: dict[str, Any] = {"record": record.to_json()}
    if (
        assessment
        and assessment.acceptable
        and assessment.standing in (Standing.CHANGED, Standing.FIXED)
    ):
        attachment["drift"] = f"{assessment.standing}: {record.case} on {record.target}: {remark}"
    report.onnxconform = attachment  # type: ignore[attr-defined]
