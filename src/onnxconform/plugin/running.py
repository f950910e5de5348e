"""The part of the plugin that lives where tests run: under xdist, in each worker."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from onnxconform.core.errors import ConformanceError, UsageError, headline
from onnxconform.core.machine import usable_cores
from onnxconform.core.result import Blame, Result, Verdict
from onnxconform.harness.isolation import stop_worker
from onnxconform.harness.job import Job
from onnxconform.harness.marks import reason_to_skip
from onnxconform.harness.options import Options
from onnxconform.plugin.cases import case_id, id_of, repeat_command
from onnxconform.plugin.fixture import Conform
from onnxconform.plugin.matrix import Cell
from onnxconform.plugin.parcels import packed
from onnxconform.plugin.settings import Settings, briefing_of, ending_on_usage_error
from onnxconform.pytorch.state import preserved_random_state, seed_from
from onnxconform.results.expectations import (
    Assessment,
    Expectation,
    Standing,
    assess,
    expectations_of,
)
from onnxconform.results.journal import Plan
from onnxconform.results.records import Key, Record

CASES_KEY = "onnxconform_cases"
NO_TARGET = "none of the selected opsets is among this test's"


@dataclass(frozen=True)
class _Case:
    id: str
    cell: Cell
    expectations: list[Expectation]
    conform: Conform


_CASE = pytest.StashKey[_Case]()
FINISHED = pytest.StashKey[list[Record]]()
COLLECTED_CASES = pytest.StashKey[set[str]]()


class Running:
    def __init__(self, config: pytest.Config) -> None:
        with ending_on_usage_error():
            self._settings = Settings.of(config)
        self._config = config
        self._cells: dict[type | None, list[Cell]] = {}
        self._plan: Plan | None = None
        self._briefing = briefing_of(config)
        self._artifacts = self._settings.artifacts
        if self._artifacts and self._briefing.get("remote"):
            self._artifacts = Path(tempfile.mkdtemp(prefix="onnxconform-"))
            config.add_cleanup(functools.partial(shutil.rmtree, self._artifacts, True))
        workers = getattr(config, "workerinput", {}).get("workercount")
        if workers and not self._briefing.get("remote"):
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

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        if not self._settings.sweep:
            items[:] = [item for item in items if not item.get_closest_marker("onnx_sweep")]
        self._note_and_group(items)
        yield
        keys: dict[pytest.Item, Key] = {
            item: (case_id(item, cell.target), cell.target) for item, cell in _with_cells(items)
        }
        taken, self._plan = self._settings.shard.take(items, keys)
        if others := set(items).difference(taken):
            self._config.hook.pytest_deselected(items=[item for item in items if item in others])
            items[:] = taken

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """A case that a resumed run has finished ends as it did, so it is counted like the rest."""
        case = pyfuncitem.stash.get(_CASE, None)
        if case is None or (earlier := self._finished.get((case.id, case.cell.target))) is None:
            return None
        if earlier.verdict is Verdict.SKIPPED:
            pytest.skip(earlier.message)
        if earlier.failed:
            result = Result(earlier.verdict, earlier.blame, earlier.message, known=earlier.known)
            raise ConformanceError(result)
        return True

    @functools.cached_property
    def _finished(self) -> dict[Key, Record]:
        sent = map(Record.from_json, self._briefing.get("finished", ()))
        return {record.key: record for record in self._config.stash.get(FINISHED, sent)}

    def _note_and_group(self, items: list[pytest.Item]) -> None:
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
        defaults = {"timeout": settings.timeout, "artifacts": self._artifacts}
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
                self._attach(report, Record(case, cell.target, Verdict.SKIPPED, message=str(error)))
            elif call.when == "call" and _CASE in item.stash:
                self._judge(function, report, error)
                del item.stash[_CASE]  # It holds the exported models.
        return report

    def pytest_sessionfinish(self) -> None:
        stop_worker()

    def _attach(self, report: pytest.TestReport, record: Record) -> dict[str, Any]:
        """As plain data on the report, which is how it reaches the controller from a worker."""
        plan = self._plan and dataclasses.asdict(self._plan)
        attachment: dict[str, Any] = {"record": record.to_json(), "plan": plan}
        report.onnxconform = attachment  # type: ignore[attr-defined]
        return attachment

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
        if record.failed:
            record = dataclasses.replace(record, repeat=repeat_command(item, record.target))
        remark = _remark(assessment, record)
        attachment = self._attach(report, record)
        if assessment.acceptable and assessment.standing in (Standing.CHANGED, Standing.FIXED):
            where = f"{record.case} on {record.target}"
            attachment["drift"] = f"{assessment.standing}: {where}: {remark}"
        if isinstance(error, ConformanceError):
            report.longrepr = f"{error.result}\nrepeat: {record.repeat}"
            if error.result.bundle and self._briefing.get("remote"):
                attachment["bundle"] = packed(error.result.bundle)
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
