"""What a run prints at its end."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field

import pytest

from onnxconform.core.errors import printable
from onnxconform.plugin.options import names_the_suite
from onnxconform.plugin.settings import Settings
from onnxconform.reports.causes import by_cause, foremost
from onnxconform.reports.terminal import commonest_notes, some_of, verdicts_and_causes
from onnxconform.results.records import Key, Record

_FAILURES_IN_FULL = 10


@dataclass(eq=False)
class Closing:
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
