"""The part of the plugin that lives where results arrive: header, files and closing table."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.shell import command_line
from onnxconform.core.verdicts import Verdict
from onnxconform.core.versions import installed
from onnxconform.plugin.collecting import CASES_KEY, COLLECTED_CASES, NO_TARGET
from onnxconform.plugin.executing import FINISHED
from onnxconform.plugin.options import names_the_suite
from onnxconform.plugin.remote_bundles import unpack
from onnxconform.plugin.settings import WORKER_INPUT, Settings, ending_on_usage_error
from onnxconform.reports.table import new_failures, verdict_tables
from onnxconform.results.journal import Plan, ResultsWriter, read_to_resume
from onnxconform.results.recording import record_baseline
from onnxconform.results.records import Record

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
                command = command_line(["pytest", *map(str, config.invocation_params.args)])
                path, packages = self._settings.results, self._settings.packages
                earlier = read_to_resume(path, packages) if self._settings.resume else None
                self._results = ResultsWriter(path, command, earlier, packages)
                config.add_cleanup(self._results.close)
                config.stash[FINISHED] = earlier.records if earlier else []
        self._finished = {record.key: record for record in config.stash.get(FINISHED, ())}

    def pytest_report_header(self) -> list[str]:
        stack = installed(*self._settings.packages)
        versions = ", ".join(f"{name} {version}" for name, version in stack.items())
        lines = [versions, *self._settings.matrix.description()]
        if not names_the_suite(self._config):
            lines[-1] += "; unless a test class says otherwise"
        if baselines := self._settings.baselines:
            lines.append("known failures: " + ", ".join(each.source[0] for each in baselines))
        if (shard := self._settings.shard).count > 1:
            lines.append(f"shard {shard.number} of {shard.count}")
        if self._finished:
            lines.append(f"going on from {len(self._finished)} results")
        return [f"onnxconform: {line}" for line in lines]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A remote worker has none of the user's files."""
        node.workerinput[WORKER_INPUT] = {
            "remote": not node.gateway.spec.popen or bool(node.gateway.spec.chdir),
            "baselines": [baseline.source for baseline in self._settings.baselines],
            "finished": [record.to_json() for record in self._finished.values()],
        }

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
        if not (attachment := getattr(report, "onnxconform", None)):
            return
        record = Record.from_json(attachment["record"])
        if "bundle" in attachment:
            record = self._with_bundle_here(record, attachment.pop("bundle"), report)
        if self._results:
            try:
                self._results.follow(Plan(**attachment["plan"]))
            except UsageError as error:
                pytest.exit(printable(str(error)), pytest.ExitCode.USAGE_ERROR)
            if record.key not in self._finished:
                self._results.add(record)
        self._records.append(self._finished.get(record.key, record))
        self._drift += filter(None, [attachment.get("drift")])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._cases |= self._config.stash.get(COLLECTED_CASES, set())
        if self._left_out and not self._records and session.exitstatus == pytest.ExitCode.OK:
            self._closing_lines.append("onnxconform: the selected opsets leave no case to run")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if (path := self._settings.record) and self._records:
            try:
                packages = self._settings.packages
                added, removed = record_baseline(path, self._records, self._cases, packages)
                self._closing_lines.append(f"recorded {path}: {added} added, {removed} removed")
            except (OSError, ValueError) as error:
                self._closing_lines.append(f"cannot record {path}: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = []
        if self._records:
            terminalreporter.write_sep("=", "onnxconform")
            lines += [verdict_tables(self._records), *self._commonest_notes()]
            if self._drift:
                lines += [
                    "\nOn versions that the baseline was not recorded with:",
                    *sorted(self._drift),
                ]
            lines += [*new_failures(self._records), *self._unmatched_entries()]
        for line in (*lines, *self._closing_lines):
            terminalreporter.write_line(printable(line))

    def _with_bundle_here(
        self, record: Record, packed: dict[str, Any], report: pytest.TestReport
    ) -> Record:
        assert self._settings.artifacts is not None
        try:
            here = str(unpack(packed, self._settings.artifacts))
        except OSError as error:
            here = f"none was written: {error}"
        if isinstance(report.longrepr, str):
            report.longrepr = report.longrepr.replace(packed["folder"], here)
        return dataclasses.replace(record, message=record.message.replace(packed["folder"], here))

    def _commonest_notes(self) -> Iterator[str]:
        passes = (record for record in self._records if record.verdict is Verdict.PASS)
        cases_by_note: defaultdict[str, list[str]] = defaultdict(list)
        for record in passes:
            for note in record.message.splitlines():
                cases_by_note[note].append(record.case)
        commonest = sorted(cases_by_note.items(), key=lambda pair: -len(pair[1]))
        if commonest:
            yield "\nNotes on passes" + " (the commonest)" * (len(commonest) > _NOTES_SHOWN) + ":"
        for note, cases in commonest[:_NOTES_SHOWN]:
            yield f"{len(cases):6} x {textwrap.shorten(note, _WIDTH)}\n{'':9}as in {min(cases)}"

    def _unmatched_entries(self) -> Iterator[str]:
        narrowed = any("::" in arg for arg in self._config.args) or self._config.getoption(
            "lf", False
        )
        for baseline in self._settings.baselines if self._cases and not narrowed else ():
            for entry, written in baseline.unmatched(self._cases):
                yield f"{entry.place}: {written!r} matches no case that was collected"
