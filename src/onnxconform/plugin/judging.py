"""From the way a test ended to its record, and to the outcome that pytest shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pytest

from onnxconform.core.errors import ConformanceError, headline
from onnxconform.core.result import Blame, Verdict
from onnxconform.plugin.cases import case_id, repeat_command, with_cells
from onnxconform.plugin.collecting import PLAN
from onnxconform.plugin.fixture import Conform
from onnxconform.plugin.matrix import Cell
from onnxconform.plugin.parcels import packed
from onnxconform.plugin.settings import Settings, briefing_of
from onnxconform.results.expectations import Assessment, Expectation, Standing, assess
from onnxconform.results.records import Record


@dataclass(frozen=True)
class Case:
    id: str
    expectations: list[Expectation]
    conform: Conform


CASE = pytest.StashKey[Case]()


class Judging:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        for function, cell in with_cells([item]):
            error = call.excinfo.value if call.excinfo else None
            if isinstance(error, pytest.skip.Exception) and call.when != "teardown":
                case = case_id(function, cell.target)
                self._attach(report, Record(case, cell.target, Verdict.SKIPPED, message=str(error)))
            elif call.when == "call" and CASE in item.stash:
                self._judge(function, cell, report, error)
                del item.stash[CASE]  # It holds the exported models.
        return report

    def _attach(self, report: pytest.TestReport, record: Record) -> dict[str, Any]:
        """As plain data on the report, which is how it reaches the controller from a worker."""
        plan = dataclasses.asdict(self._config.stash[PLAN])
        attachment: dict[str, Any] = {"record": record.to_json(), "plan": plan}
        report.onnxconform = attachment  # type: ignore[attr-defined]
        return attachment

    def _judge(
        self,
        item: pytest.Function,
        cell: Cell,
        report: pytest.TestReport,
        error: BaseException | None,
    ) -> None:
        case = item.stash[CASE]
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
            record = dataclasses.replace(record, repeat=repeat_command(item, cell))
        elif not (assessment.acceptable or self._settings.record):
            record = dataclasses.replace(record, stale=True)
        remark = _remark(assessment, record)
        attachment = self._attach(report, record)
        if assessment.acceptable and assessment.standing in (Standing.CHANGED, Standing.FIXED):
            where = f"{record.case} on {record.target}"
            attachment["drift"] = f"{assessment.standing}: {where}: {remark}"
        if isinstance(error, ConformanceError):
            report.longrepr = f"{error.result}\nrepeat: {record.repeat}"
            if error.result.bundle and briefing_of(self._config).get("remote"):
                attachment["bundle"] = packed(error.result.bundle)
        if assessment.acceptable or self._settings.record:
            if record.failed:
                report.outcome, report.wasxfail = "skipped", remark or "recorded"
        elif remark:
            report.outcome, report.longrepr = "failed", f"{remark}\n{report.longreprtext}".strip()


def _record_of(case: Case, error: BaseException | None, seconds: float) -> Record | None:
    verdict: Verdict
    blame: Blame | None
    if error is None:
        verdict, blame, message = Verdict.PASS, None, "\n".join(case.conform.notes)
    elif isinstance(error, ConformanceError):
        verdict, blame, message = error.result.verdict, error.result.blame, error.result.details
    elif isinstance(error, AssertionError | pytest.fail.Exception):
        blame = Blame.UNKNOWN if case.conform.target.passes else Blame.EXPORTER
        verdict, message = Verdict.WRONG_STRUCTURE, str(error)
    else:
        return None
    return Record(case.id, case.conform.target, verdict, blame, seconds=seconds, message=message)


def _remark(assessment: Assessment, record: Record) -> str:
    if assessment.expectation is None:
        return ""
    entry = assessment.expectation.entry
    if assessment.standing is Standing.KNOWN:
        return f"known {record.verdict}: {entry.reason}"
    if assessment.standing is Standing.FIXED:
        advice = ": remove this entry" * assessment.expectation.current
        return f"this known failure now passes{advice} ({entry.place})"
    pattern = entry.symptom.pattern
    expected = f"{entry.symptom.verdict} matching {pattern!r}" if pattern else entry.symptom.verdict
    return (
        f"the baseline ({entry.place}) expects {expected}, "
        f"but it is {record.verdict}: {headline(record.message)}"
    )
