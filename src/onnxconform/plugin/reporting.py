"""The part of the plugin that lives where results arrive: header, files and closing table."""

from __future__ import annotations

import shlex
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from onnxconform.core.errors import printable
from onnxconform.core.result import Verdict
from onnxconform.core.versions import STACK, installed
from onnxconform.plugin.running import CASES_KEY, COLLECTED_CASES, NO_TARGET
from onnxconform.plugin.settings import Settings, ending_on_usage_error
from onnxconform.results.recording import record_baseline
from onnxconform.results.records import Record, ResultsWriter
from onnxconform.results.table import verdict_table

_WIDTH = 120
_NOTES_SHOWN = 5


class Reporting:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._records: list[Record] = []
        self._drift: list[str] = []
        self._cases: set[str] = set()
        self._closing_lines: list[str] = []
        self._left_out = False
        self._results: ResultsWriter | None = None
        with ending_on_usage_error():
            self._settings = Settings.of(config)
            self._settings.matrix.require_usable()
            if self._settings.results and not config.option.collectonly:
                command = shlex.join(["pytest", *map(str, config.invocation_params.args)])
                self._results = ResultsWriter(self._settings.results, command)
                config.add_cleanup(self._results.close)

    def pytest_report_header(self) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in installed(*STACK).items())
        return [f"onnxconform: {line}" for line in (versions, *self._settings.matrix.description())]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if not self._settings.matrix.shares_exports or config.option.dist not in (
            "load",
            "worksteal",
        ):
            return None
        from onnxconform.plugin.scheduling import ByExport

        return ByExport(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._cases.update(getattr(node, "workeroutput", {}).get(CASES_KEY, ()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._left_out |= report.skipped and NO_TARGET in str(report.longrepr)
        if attachment := getattr(report, "onnxconform", None):
            self._records.append(Record.from_json(attachment["record"]))
            self._drift += filter(None, [attachment.get("drift")])
            if self._results:
                self._results.add(self._records[-1])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._cases |= self._config.stash.get(COLLECTED_CASES, set())
        if self._left_out and not self._records and session.exitstatus == pytest.ExitCode.OK:
            self._closing_lines.append("onnxconform: the selected opsets leave no case to run")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if (path := self._settings.record) and self._records:
            try:
                record_baseline(path, self._records, self._cases)
                self._closing_lines.append(f"recorded {path}")
            except (OSError, ValueError) as error:
                self._closing_lines.append(f"cannot record {path}: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = []
        if self._records:
            terminalreporter.write_sep("=", "onnxconform")
            width = max(shutil.get_terminal_size().columns, _WIDTH)
            lines += [verdict_table(self._records, width), *self._commonest_notes()]
            if self._drift:
                lines += [
                    "\nOn versions that the baseline was not recorded with:",
                    *sorted(self._drift),
                ]
            lines += self._unmatched_entries()
        for line in (*lines, *self._closing_lines):
            terminalreporter.write_line(printable(line))

    def _commonest_notes(self) -> Iterator[str]:
        passes = (record for record in self._records if record.verdict is Verdict.PASS)
        notes = Counter(note for record in passes for note in record.message.splitlines())
        if notes:
            yield "\nNotes on passes" + " (the commonest)" * (len(notes) > _NOTES_SHOWN) + ":"
        for note, count in notes.most_common(_NOTES_SHOWN):
            yield f"{count:6} x {textwrap.shorten(note, _WIDTH)}"

    def _unmatched_entries(self) -> Iterator[str]:
        narrowed = any("::" in arg for arg in self._config.args) or self._config.getoption(
            "lf", False
        )
        for baseline in self._settings.baselines if self._cases and not narrowed else ():
            for entry, written in baseline.unmatched(self._cases):
                yield f"{entry.place}: {written!r} matches no case that was collected"
