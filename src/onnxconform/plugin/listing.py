"""`--onnx-list`: the ids of the selected cases, and nothing else."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Generator

import pytest

from onnxconform.core.errors import printable
from onnxconform.plugin.cases import case_id, with_cells
from onnxconform.plugin.collecting import COLLECTED_CASES
from onnxconform.plugin.settings import Settings


def list_cases(config: pytest.Config) -> Generator[None, int, int]:
    """Wraps the whole of pytest's run, whose own output is shown only if it ends in an error."""
    config.option.numprocesses = 0
    config.pluginmanager.register(lister := _Lister(config))
    with contextlib.redirect_stdout(io.StringIO()) as log:
        status = yield
    codes = pytest.ExitCode
    if status not in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED):
        print(log.getvalue(), end="", file=sys.stderr)
        return status
    for case in lister.cases:
        print(printable(case))
    for line in Settings.of(config).selection.unmatched(config.stash.get(COLLECTED_CASES, set())):
        print(printable(line), file=sys.stderr)
    return codes.OK if lister.cases else codes.NO_TESTS_COLLECTED


class _Lister:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_taken: dict[str, bool] = {}

    @property
    def cases(self) -> list[str]:
        return [case for case, is_taken in self._is_taken.items() if is_taken]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Only those are run whose operators are asked for and are not known."""
        selection, undecided = Settings.of(self._config).selection, []
        for item, cell in with_cells(session.items):
            is_taken = selection.takes(case := case_id(item, cell), cell)
            self._is_taken[case] = self._is_taken.get(case) or bool(is_taken)
            undecided += [item] * (is_taken is None)
        session.items[:] = undecided

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if attachment := getattr(report, "onnxconform", None):
            record, selection = attachment["record"], Settings.of(self._config).selection
            self._is_taken[record["case"]] |= selection.is_met_by(record.get("operators", ()))
