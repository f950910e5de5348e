"""The part of the plugin that lives where results arrive: the header and the files."""

from __future__ import annotations

import dataclasses
from typing import Any

import pytest

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.runtime_builds import conflict
from onnxconform.core.shell import command_line
from onnxconform.core.verdicts import Verdict
from onnxconform.exporters.absent import NoExporter
from onnxconform.exporters.interface import BUILT_IN, resolve_exporter
from onnxconform.plugin.closing import Closing
from onnxconform.plugin.collecting import CASES_KEY, COLLECTED_CASES, NO_TARGET
from onnxconform.plugin.corpus_matrix import CorpusMatrix
from onnxconform.plugin.executing import FINISHED
from onnxconform.plugin.harvest_log import HarvestLog
from onnxconform.plugin.matrix import Matrix
from onnxconform.plugin.options import names_the_suite
from onnxconform.plugin.remote_bundles import unpack
from onnxconform.plugin.settings import WORKER_INPUT, Settings, ending_on_usage_error
from onnxconform.reports.merging import without_a_verdict
from onnxconform.results.corpus import require_sound
from onnxconform.results.journal import Plan
from onnxconform.results.journal_writing import ResultsWriter
from onnxconform.results.recording import record_baseline
from onnxconform.results.records import Record


class Reporting:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._closing = Closing(config)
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
                self._results = ResultsWriter(path, command, versions, resume=self._settings.resume)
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

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if not self._settings.matrix.shares_exports or config.option.dist not in (
            "load",
            "worksteal",
        ):
            return None
        from onnxconform.plugin.scheduling import ByCase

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
