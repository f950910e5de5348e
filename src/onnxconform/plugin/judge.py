"""From the way a test ended to its record, and to the outcome that pytest shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import pytest

from onnxconform.backends.request import TAKES_NO_NODE
from onnxconform.baselines.matching import Assessment, Expectation, Standing, assess
from onnxconform.bundles.writing import packed
from onnxconform.comparison.judgements import LOST_IN_FLOAT16
from onnxconform.core.errors import DiskFull, headline
from onnxconform.core.introspection import has_calls_after, is_users_code
from onnxconform.core.operators import Operators, is_torch_operator, merged
from onnxconform.core.result import ConformanceError, Result
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, KnownFailure, Scope, Verdict, first_match, reachable
from onnxconform.options.matrix import Cell
from onnxconform.plugin.case_ids import case_id, repeat_arguments, repeat_command, with_cells
from onnxconform.plugin.check_runner import CheckRunner
from onnxconform.plugin.collector import PLAN, Collector
from onnxconform.plugin.settings import Settings, worker_input_of
from onnxconform.results.measurements import Measurement
from onnxconform.results.records import NOT_TESTED, Record

LEFT_TO_THE_CPU = KnownFailure(Verdict.NO_KERNEL, TAKES_NO_NODE, Blame.RUNTIME)
"""It says nothing for or against the provider, so such a case counts as not tested."""
BEYOND_FLOAT16 = KnownFailure(Verdict.INCONCLUSIVE, LOST_IN_FLOAT16)
"""Nor does a case that needs float32 say anything about a runtime that computes in float16."""
NEVER_CALLED = "the test never called conform, so nothing was checked"


@dataclass
class RunningTest:
    case: str
    target: Target
    expectations: list[Expectation]
    conform: CheckRunner
    repeat: str
    """A command that shows a new failure of it again."""
    is_in_its_body: bool = False
    """A report that is made meanwhile is that of a subtest."""
    subtest_errors: list[BaseException] = field(default_factory=list)

    def result_of(self, error: BaseException | None) -> Result | None:
        """None if the test itself is broken, which is no verdict on the target."""
        if error is None:
            return Result(Verdict.PASS, message="\n".join(self.conform.notes))
        if isinstance(error, ConformanceError):
            result = error.result
            if any(result is each for each in self.conform.results):
                return result  # The check has been through the known failures already.
        elif isinstance(error, AssertionError | pytest.fail.Exception):
            blame = Blame.UNKNOWN if self.target.passes else Blame.EXPORTER
            result = Result(Verdict.WRONG_STRUCTURE, blame, str(error))
        else:
            return None
        known = (expectation.known for expectation in self.expectations)
        wrapped = {name for each in self.conform.results for name in each.wrapped}
        match = first_match(reachable(known, wrapped), result, *Scope)
        return result.recognised_as(match) if match else result

    def worst_of(self, error: BaseException | None) -> BaseException | None:
        """Of its own error and its subtests': a new failure, a broken test, a known failure."""

        def rank(each: BaseException) -> int:
            result = self.result_of(each)
            return 1 if result is None else 2 if result.known else 0

        return min([*self.subtest_errors, *filter(None, [error])], key=rank, default=None)


RUNNING_TEST = pytest.StashKey[RunningTest]()
IS_NOT_FOR_ITS_TARGET = pytest.StashKey[bool]()


class Judge:
    def __init__(self, config: pytest.Config, settings: Settings, collecting: Collector) -> None:
        self._config = config
        self._settings = settings
        self._collecting = collecting
        self._is_first = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if (test := item.stash.get(RUNNING_TEST, None)) is None:
            return (yield)
        test.is_in_its_body = True
        try:
            return (yield)
        finally:
            test.is_in_its_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo and RUNNING_TEST in item.stash and call.excinfo.type is ConformanceError:
            # Its traceback is never shown, and takes pytest longer than a small check takes.
            with mock.patch.object(item, "repr_failure", lambda info: str(info.value)):
                report = yield
        else:
            report = yield
        if call.excinfo and isinstance(call.excinfo.value, DiskFull):
            report.onnxconform_fatal = str(call.excinfo.value)  # type: ignore[attr-defined]
        for function, cell in with_cells([item]):
            test = item.stash.get(RUNNING_TEST, None)
            error = call.excinfo.value if call.excinfo else None
            is_skip = isinstance(error, pytest.skip.Exception)
            if test and test.is_in_its_body:
                if error and not is_skip:
                    test.subtest_errors.append(error)
                    self._judge_subtest(test, report, error)
            elif is_skip and call.when != "teardown" and not (test and test.subtest_errors):
                case = case_id(function, cell)
                record = Record(case, cell.target, Verdict.SKIPPED, message=str(error))
                attachment = self._attach(report, record)
                if IS_NOT_FOR_ITS_TARGET not in item.stash:
                    attachment["is_own_skip"] = True
            elif test and call.when == "call":
                self._judge(function, cell, report, test.worst_of(None if is_skip else error))
                del item.stash[RUNNING_TEST]  # It holds the exported models.
        return report

    def _attach(self, report: pytest.TestReport, record: Record) -> dict[str, Any]:
        """As plain data on the report, which is how it reaches the controller from a worker."""
        plan = dataclasses.asdict(self._config.stash[PLAN])
        attachment: dict[str, Any] = {"record": record.to_json(), "plan": plan}
        if self._is_first:
            self._is_first, attachment["collected"] = False, self._collecting.about()
            attachment["exporters"] = self._collecting.own_exporters
        report.onnxconform = attachment  # type: ignore[attr-defined]
        return attachment

    def _judge_subtest(
        self, test: RunningTest, report: pytest.TestReport, error: BaseException
    ) -> None:
        if (result := test.result_of(error)) is not None:
            if isinstance(error, ConformanceError):
                report.longrepr = str(result)
            self._show(report, result, self._assess(test, result))

    def _judge(
        self,
        item: pytest.Function,
        cell: Cell,
        report: pytest.TestReport,
        error: BaseException | None,
    ) -> None:
        test = item.stash[RUNNING_TEST]
        if (result := test.result_of(error)) is None:
            return
        operators = merged([test.conform.operators, cell.stored.operators if cell.stored else {}])
        if reason := self._why_it_does_not_count(item, cell, result, operators, error):
            test.conform.conclude(Result(Verdict.PASS))
            self._attach(report, Record(test.case, cell.target, Verdict.SKIPPED, message=reason))
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
            return
        result = test.conform.conclude(result)
        assessment = self._assess(test, result)
        is_accepted = assessment.acceptable or self._settings.accepts_failures
        repeat = repeat_command(repeat_arguments(item, cell)) if result.known else test.repeat
        located = {name for place in result.places for name in (place.what, *place.node_types)}
        record = Record(
            test.case,
            cell.target,
            result.verdict,
            result.blame,
            known=result.known_as is not None and is_accepted,
            seconds=report.duration,
            message=result.details,
            repeat="" if result.ok else repeat,
            stale=result.ok and not is_accepted,
            operators=operators,
            whole_message=result.whole_message,
            reason=assessment.reason if is_accepted else "",
            checks=tuple(map(Measurement.of, test.conform.results)),
            fingerprint=result.fingerprint,
            changed=tuple(flag for each in test.conform.results for flag in each.changed),
            located=tuple(filter(located.__contains__, operators)),
        )
        attachment = self._attach(report, record)
        if stored := test.conform.store(record, cell):
            attachment["stored"] = stored
        if assessment.acceptable and assessment.standing in (Standing.CHANGED, Standing.FIXED):
            where = f"{record.case} on {record.target}"
            attachment["drift"] = f"{assessment.standing}: {where}: {_remark(assessment, result)}"
        if isinstance(error, ConformanceError) and report.failed:
            report.longrepr = f"{result}\nrepeat: {record.repeat}"
        elif result.bundle:
            report.sections.append(("onnxconform", f"bundle: {result.bundle}"))
        if result.bundle and worker_input_of(self._config).get("remote"):
            attachment["bundle"] = packed(result.bundle)
        self._show(report, result, assessment)

    def _assess(self, test: RunningTest, result: Result) -> Assessment:
        strict = self._settings.strict
        return assess(test.expectations, result, strict=strict)

    def _is_unwanted(self, case: str, cell: Cell, operators: Operators) -> bool:
        """For a case that had to be run to learn its operators. With no graph, it stays."""
        selection = self._settings.selection
        if selection.takes(case, cell) is not None or selection.is_met_by(operators):
            return False
        has_a_graph = not all(map(is_torch_operator, operators))
        return has_a_graph or (bool(operators) and all(map(is_torch_operator, selection.uses)))

    def _why_it_does_not_count(
        self,
        item: pytest.Function,
        cell: Cell,
        result: Result,
        operators: Operators,
        error: BaseException | None,
    ) -> str:
        test = item.stash[RUNNING_TEST]
        if result.ok and not test.conform.was_called:
            return NEVER_CALLED
        if self._is_unwanted(test.case, cell, operators) and (
            result.known or not _may_have_more_checks(error)
        ):
            return f"it does not use {' or '.join(self._settings.selection.uses)}"
        if result.known_as == LEFT_TO_THE_CPU:
            return NOT_TESTED + headline(result.message).rpartition("Unsupported: ")[2]
        return headline(result.message) if result.known_as == BEYOND_FLOAT16 else ""

    def _show(self, report: pytest.TestReport, result: Result, assessment: Assessment) -> None:
        remark = _remark(assessment, result)
        if assessment.acceptable or self._settings.accepts_failures:
            if not result.ok:
                report.outcome, report.wasxfail = "skipped", remark or "recorded"
        elif remark:
            report.outcome, report.longrepr = "failed", f"{remark}\n{report.longreprtext}".strip()


def _may_have_more_checks(error: BaseException | None) -> bool:
    """Whether the user's test has failed before its last call."""
    place = error and error.__traceback__
    while place:
        code = place.tb_frame.f_code
        if is_users_code(code.co_filename) and has_calls_after(code, place.tb_lasti):
            return True
        place = place.tb_next
    return False


def _remark(assessment: Assessment, result: Result) -> str:
    if assessment.expectation is None:
        return ""
    entry = assessment.expectation.entry
    if assessment.standing is Standing.KNOWN:
        return f"known {result.verdict}: {entry.reason}"
    if assessment.standing is Standing.FIXED:
        advice = "" if assessment.acceptable else ": remove this entry"
        return f"this known failure now passes{advice} ({entry.place})"
    known = assessment.expectation.known
    if known.reads_like(result) and (departure := known.departure_of(result)):
        return f"this is not the known mismatch ({entry.place}): {departure}"
    pattern = entry.failure.pattern
    expected = f"{entry.failure.verdict} matching {pattern!r}" if pattern else entry.failure.verdict
    return (
        f"the baseline ({entry.place}) expects {expected}, "
        f"but it is {result.verdict}: {headline(result.message)}"
    )
