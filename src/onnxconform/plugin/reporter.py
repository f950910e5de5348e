"""The part of the plugin that lives where results arrive: the header, the files and the summary."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import pytest

from onnxconform.baselines.recording import record_baseline
from onnxconform.bundles.writing import unpack
from onnxconform.core.errors import UsageError, printable
from onnxconform.core.packages import conflict
from onnxconform.core.shell import command_line
from onnxconform.core.verdicts import Verdict
from onnxconform.corpus.reading import require_sound
from onnxconform.corpus.running import CorpusMatrix
from onnxconform.corpus.writing import HarvestLog
from onnxconform.exporters.interface import BUILT_IN, NoExporter, resolve_exporter
from onnxconform.nodes.matrix import usual_opsets
from onnxconform.options.matrix import Matrix
from onnxconform.plugin.collector import CASES_KEY, COLLECTED_CASES, NO_TARGET
from onnxconform.plugin.executor import FINISHED
from onnxconform.plugin.settings import WORKER_INPUT, Settings, ending_on_usage_error
from onnxconform.plugin.tiers import NODES, names_the_suite
from onnxconform.reports.causes import by_cause, foremost
from onnxconform.reports.terminal import commonest_notes, some_of, verdicts_and_causes
from onnxconform.results.journal import Plan, ResultsWriter
from onnxconform.results.merged import without_a_verdict
from onnxconform.results.records import Key, Record

_FAILURES_IN_FULL = 10


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._closing = FinalSummary(config)
        self._left_out, self._skipped_by_tests = False, 0
        self._exporters: set[str] = set()
        self._results: ResultsWriter | None = None
        self._harvest: HarvestLog | None = None
        with ending_on_usage_error():
            self._settings = Settings.of(config)
            self._whole_matrix().require_usable(isolated=self._settings.isolated)
            self._packages = list(self._settings.packages)
            if isinstance(matrix := self._settings.matrix, CorpusMatrix):
                for case in matrix.stored:
                    require_sound(case)
            if self._settings.corpus_to_write and not config.option.collectonly:
                self._harvest = HarvestLog(self._settings.corpus_to_write)
            if self._settings.results and not config.option.collectonly:
                command = command_line(["pytest", *map(str, config.invocation_params.args)])
                path, versions = self._settings.results, self._settings.versions
                resume, precision = self._settings.resume, self._settings.matrix.precision
                self._results = ResultsWriter(
                    path, command, versions, resume=resume, precision=precision
                )
                config.add_cleanup(self._results.close)
                config.stash[FINISHED] = self._results.finished
        self._finished = {record.key: record for record in config.stash.get(FINISHED, ())}
        config.pluginmanager.register(self._closing)

    def pytest_report_header(self) -> list[str]:
        stack = self._settings.versions
        versions = ", ".join(f"{name} {version}" for name, version in stack.items())
        lines = [versions, *self._settings.matrix.description()]
        if not names_the_suite(self._config):
            lines[-1] += "; unless a test class says otherwise"
        if builds := conflict():
            lines.append(f"warning: {builds}")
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
        if NODES in self._settings.tiers:  # Each worker would take seconds to generate them.
            node.workerinput[WORKER_INPUT]["nodes"] = pickle.dumps(usual_opsets())

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if not self._settings.matrix.shares_exports or config.option.dist not in (
            "load",
            "worksteal",
        ):
            return None
        from onnxconform.plugin.scheduler import ByCase

        return ByCase(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._closing.cases.update(getattr(node, "workeroutput", {}).get(CASES_KEY, ()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._left_out |= report.skipped and NO_TARGET in str(report.longrepr)
        if problem := getattr(report, "onnxconform_fatal", ""):
            pytest.exit(printable(problem), pytest.ExitCode.USAGE_ERROR)
        if not (attachment := getattr(report, "onnxconform", None)):
            return
        record = Record.from_json(attachment["record"])
        if "bundle" in attachment:
            record = self._with_bundle_here(record, attachment.pop("bundle"), report)
        self._closing.keys[report.nodeid] = record.key
        self._packages += attachment.get("collected", {}).get("versions", ())
        self._skipped_by_tests += "is_own_skip" in attachment
        self._exporters.update(attachment.get("exporters", ()))
        if self._harvest:
            self._harvest.add(record, **attachment.get("stored", {}))
        if self._results:
            try:
                self._results.follow(Plan(**attachment["plan"]), attachment.get("collected"))
                if record.key not in self._finished:
                    self._results.add(record)
            except UsageError as error:
                pytest.exit(printable(str(error)), pytest.ExitCode.USAGE_ERROR)
        self._closing.records.append(self._finished.get(record.key, record))
        self._closing.drift += filter(None, [attachment.get("drift")])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        closing = self._closing
        closing.cases |= self._config.stash.get(COLLECTED_CASES, set())
        if session.exitstatus == pytest.ExitCode.OK and (gaps := self._not_run()):
            closing.last_lines += [f"onnxconform: {gap}" for gap in gaps]
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if (path := self._settings.record) and closing.records:
            try:
                added, removed = record_baseline(
                    path, closing.records, closing.cases, self._packages
                )
                closing.last_lines.append(f"recorded {path}: {added} added, {removed} removed")
            except (OSError, ValueError) as error:
                closing.last_lines.append(f"cannot record {path}: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if self._harvest and closing.records:
            closing.last_lines += self._harvest.finish()
            if self._harvest.problems:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _not_run(self) -> list[str]:
        """What was asked for and got no verdict. Of shards, only `report` can tell."""
        records, matrix = self._closing.records, self._settings.matrix
        if not records:
            return ["the selected opsets leave no case to run"] if self._left_out else []
        if self._settings.shard.count > 1 or self._config.getoption("onnx_list"):
            return []
        # Outside the suite, it is up to a test that skips itself.
        if not names_the_suite(self._config) and self._skipped_by_tests == len(records):
            return []
        own = set(self._exporters)
        if names_the_suite(self._config) and not self._settings.corpus:
            asked = {resolve_exporter(spec).name for spec in matrix.exporters}
            own |= asked - {cell.target.exporter for cell in matrix.cells()}
        judged = {r.target.exporter for r in records if r.verdict is not Verdict.SKIPPED}
        return without_a_verdict(records) or [
            f"every case of exporter {name} was skipped, or is outside its opsets"
            for name in sorted(own - judged - BUILT_IN.keys())
        ]

    def _whole_matrix(self) -> Matrix:
        """The suite's single nodes go on to opsets that no exporter has."""
        matrix = self._settings.matrix
        if not names_the_suite(self._config) or matrix.exporters != Matrix.exporters:
            return matrix
        return dataclasses.replace(matrix, exporters=(*matrix.exporters, NoExporter))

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


@dataclass(eq=False)
class FinalSummary:
    """A plugin of its own, whose fields are filled as results arrive."""

    config: pytest.Config
    records: list[Record] = field(default_factory=list)
    keys: dict[str, Key] = field(default_factory=dict)
    """By node id."""
    cases: set[str] = field(default_factory=set)
    """All that were collected."""
    drift: list[str] = field(default_factory=list)
    last_lines: list[str] = field(default_factory=list)
    _failed: list[pytest.TestReport] = field(default_factory=list)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_around(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        """pytest prints failures in full before the hook below, and names them after it."""
        failed = terminalreporter.stats.get("failed", [])
        self._failed, failed[:] = list(failed), self._one_for_each_cause(failed)
        left_out, verbose = len(self._failed) - len(failed), self._is_verbose
        yield
        lines: list[str] = []
        if self.records:
            terminalreporter.write_sep("=", "onnxconform")
            lines += verdicts_and_causes(self.records, verbose=verbose)
            lines += commonest_notes(self.records)
        if self.drift:
            lines.append("\nKnown failures that end otherwise here than where they were recorded:")
            lines += some_of(sorted(self.drift), verbose=verbose)
        if left_out and self.config.option.tbstyle != "no":
            lines.append(f"\n{left_out:,} failures are not shown in full above; -v shows them")
        for line in (*lines, *self._unmatched(), *self.last_lines):
            terminalreporter.write_line(printable(line))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.stats.get("failed", [])[:] = self._failed

    @property
    def _is_verbose(self) -> bool:
        return self.config.get_verbosity() > 0

    def _one_for_each_cause(self, failed: list[pytest.TestReport]) -> list[pytest.TestReport]:
        """Of many failures, the first causes' examples; and all that is no verdict on a target."""
        are_few = len(failed) <= _FAILURES_IN_FULL
        if are_few or self._is_verbose or not names_the_suite(self.config):
            return failed
        causes, _ = foremost(by_cause(self.records, known=False), _FAILURES_IN_FULL)
        hidden = {r.key for r in self.records if r.is_new} - {c.example.key for c in causes}
        return [report for report in failed if self.keys.get(report.nodeid) not in hidden]

    def _unmatched(self) -> list[str]:
        """Entries and pinned ids, unless the command itself kept cases from being collected."""
        config, settings = self.config, Settings.of(self.config)
        is_narrowed = any("::" in arg for arg in config.args) or config.getoption("lf", False)
        if is_narrowed or not self.cases:
            return []
        # A corpus lacks the cases whose export fails, which is what many entries are about.
        entries = [
            f"{entry.place}: {written!r} matches no case that was collected"
            for baseline in settings.baselines
            for entry, written in baseline.unmatched(self.cases)
            if not (settings.corpus and entry.blames_the_graph and () in entry.targets["passes"])
        ]
        pinned = settings.selection.unmatched(self.cases)
        return [*some_of(entries, verbose=self._is_verbose), *pinned]
