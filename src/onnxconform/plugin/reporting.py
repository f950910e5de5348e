"""The part of the plugin that lives where results arrive: header, files and closing table."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import Any

import pytest

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.shell import command_line
from onnxconform.plugin.collecting import CASES_KEY, COLLECTED_CASES, NO_TARGET
from onnxconform.plugin.corpus_matrix import CorpusMatrix
from onnxconform.plugin.executing import FINISHED
from onnxconform.plugin.harvest_log import HarvestLog
from onnxconform.plugin.options import names_the_suite
from onnxconform.plugin.remote_bundles import unpack
from onnxconform.plugin.settings import WORKER_INPUT, Settings, ending_on_usage_error
from onnxconform.reports.causes import by_cause, foremost
from onnxconform.reports.terminal import commonest_notes, some_of, verdicts_and_causes
from onnxconform.results.corpus import require_sound
from onnxconform.results.journal import Plan, ResultsWriter, read_to_resume
from onnxconform.results.recording import record_baseline
from onnxconform.results.records import Key, Record

_FAILURES_IN_FULL = 10


class Reporting:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._records: list[Record] = []
        self._drift: list[str] = []
        self._cases: set[str] = set()
        self._closing_lines: list[str] = []
        self._left_out = False
        self._results: ResultsWriter | None = None
        self._harvest: HarvestLog | None = None
        self._keys: dict[str, Key] = {}
        self._is_verbose = config.get_verbosity() > 0
        with ending_on_usage_error():
            self._settings = Settings.of(config)
            self._settings.matrix.require_usable()
            self._packages = list(self._settings.packages)
            if isinstance(matrix := self._settings.matrix, CorpusMatrix):
                for case in matrix.stored:
                    require_sound(case)
            if self._settings.corpus_to_write and not config.option.collectonly:
                self._harvest = HarvestLog(self._settings.corpus_to_write)
            if self._settings.results and not config.option.collectonly:
                command = command_line(["pytest", *map(str, config.invocation_params.args)])
                path, versions = self._settings.results, self._settings.versions
                earlier = read_to_resume(path, versions) if self._settings.resume else None
                self._results = ResultsWriter(path, command, earlier, versions)
                config.add_cleanup(self._results.close)
                config.stash[FINISHED] = earlier.records if earlier else []
        self._finished = {record.key: record for record in config.stash.get(FINISHED, ())}

    def pytest_report_header(self) -> list[str]:
        stack = self._settings.versions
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
            "pinned": self._settings.selection.pinned,
            "uses": self._settings.selection.uses,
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
        self._keys[report.nodeid] = record.key
        self._packages += attachment.get("collected", {}).get("versions", ())
        if self._harvest:
            self._harvest.add(record, **attachment.get("stored", {}))
        if self._results:
            try:
                self._results.follow(Plan(**attachment["plan"]), attachment.get("collected"))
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
                added, removed = record_baseline(path, self._records, self._cases, self._packages)
                self._closing_lines.append(f"recorded {path}: {added} added, {removed} removed")
            except (OSError, ValueError) as error:
                self._closing_lines.append(f"cannot record {path}: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if self._harvest and self._records:
            self._closing_lines += self._harvest.finish()
            if self._harvest.problems:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        failed = terminalreporter.stats.get("failed", [])
        everything, failed[:] = list(failed), self._one_for_each_cause(failed)
        try:
            yield
        finally:
            left_out, failed[:] = len(everything) - len(failed), everything
        lines: list[str] = []
        if self._records:
            terminalreporter.write_sep("=", "onnxconform")
            lines += verdicts_and_causes(self._records, verbose=self._is_verbose)
            lines += commonest_notes(self._records)
            if self._drift:
                lines.append("\nOn versions that the baseline was not recorded with:")
                lines += some_of(sorted(self._drift), verbose=self._is_verbose)
            if left_out and self._config.option.tbstyle != "no":
                lines.append(f"\n{left_out:,} failures are not shown in full above; -v shows them")
        for line in (*lines, *self._unmatched(), *self._closing_lines):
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

    def _unmatched(self) -> list[str]:
        """Entries and pinned ids, unless the command itself kept cases from being collected."""
        config, settings = self._config, self._settings
        is_narrowed = any("::" in arg for arg in config.args) or config.getoption("lf", False)
        if is_narrowed or not self._cases:
            return []
        # A corpus lacks the cases whose export fails, which is what many entries are about.
        entries = [
            f"{entry.place}: {written!r} matches no case that was collected"
            for baseline in settings.baselines
            for entry, written in baseline.unmatched(self._cases)
            if not (settings.corpus and entry.blames_the_graph and () in entry.targets["passes"])
        ]
        pinned = settings.selection.unmatched(self._cases)
        return [*some_of(entries, verbose=self._is_verbose), *pinned]

    def _one_for_each_cause(self, failed: list[pytest.TestReport]) -> list[pytest.TestReport]:
        """Of many failures, the first causes' examples; and all that is no verdict on a target."""
        if (
            self._is_verbose
            or len(failed) <= _FAILURES_IN_FULL
            or not names_the_suite(self._config)
        ):
            return failed
        causes, _ = foremost(by_cause(self._records, known=False), _FAILURES_IN_FULL)
        hidden = {r.key for r in self._records if r.is_new} - {c.example.key for c in causes}
        return [report for report in failed if self._keys.get(report.nodeid) not in hidden]
