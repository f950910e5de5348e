"""Running a case: its seed and its fixture. Under xdist, this happens in each worker."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from onnxconform.core.errors import ConformanceError
from onnxconform.core.machine import usable_cores
from onnxconform.core.result import Result, Verdict
from onnxconform.harness.isolation import stop_worker
from onnxconform.harness.job import Job
from onnxconform.harness.marks import reason_to_skip
from onnxconform.harness.options import Options
from onnxconform.plugin.cases import case_id, export_key, repeat_command
from onnxconform.plugin.collecting import Collecting
from onnxconform.plugin.fixture import Conform
from onnxconform.plugin.judging import CASE, Case, Judging
from onnxconform.plugin.matrix import Cell
from onnxconform.plugin.settings import Settings, briefing_of, ending_on_usage_error
from onnxconform.pytorch.state import preserved_random_state, seed_from
from onnxconform.results.expectations import expectations_of
from onnxconform.results.records import Key, Record

FINISHED = pytest.StashKey[list[Record]]()


class Running:
    def __init__(self, config: pytest.Config) -> None:
        with ending_on_usage_error():
            self._settings = Settings.of(config)
        self._config = config
        self.collecting = Collecting(config, self._settings)
        config.pluginmanager.register(self.collecting)
        config.pluginmanager.register(Judging(config, self._settings))
        self._briefing = briefing_of(config)
        self._artifacts = self._settings.artifacts
        if self._artifacts and self._briefing.get("remote"):
            self._artifacts = Path(tempfile.mkdtemp(prefix="onnxconform-"))
            config.add_cleanup(functools.partial(shutil.rmtree, self._artifacts, True))
        workers = getattr(config, "workerinput", {}).get("workercount")
        if workers and not self._briefing.get("remote"):
            # Read by torch and onnxruntime in the process that runs this worker's checks.
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))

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
        matrix = settings.matrix.for_class(item.cls)
        template = Job(
            None,
            (),
            None,
            Options(),
            title=f"{case}-{cell.target}",
            command=repeat_command(item, cell),
            known=tuple(s for e in expectations if not e.before_passes for s in e.symptoms),
            known_before_passes=tuple(
                s for e in expectations if e.before_passes for s in e.symptoms
            ),
            export_key=export_key(item, cell.target) if matrix.shares_exports else None,
            warm=not settings.cold,
            debugging=not settings.isolated,
        )
        defaults = {"timeout": settings.timeout, "artifacts": self._artifacts}
        conform = Conform(cell, defaults, template)
        item.stash[CASE] = Case(case, expectations, conform)
        with preserved_random_state():
            seed_from(case)
            yield conform

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """A case that a resumed run has finished ends as it did, so it is counted like the rest."""
        case = pyfuncitem.stash.get(CASE, None)
        if case is None or (earlier := self._finished.get((case.id, case.conform.target))) is None:
            return None
        if earlier.verdict is Verdict.SKIPPED:
            pytest.skip(earlier.message)
        if earlier.failed:
            result = Result(earlier.verdict, earlier.blame, earlier.message, known=earlier.known)
            raise ConformanceError(result)
        return True

    def pytest_sessionfinish(self) -> None:
        stop_worker()

    @functools.cached_property
    def _finished(self) -> dict[Key, Record]:
        sent = map(Record.from_json, self._briefing.get("finished", ()))
        return {record.key: record for record in self._config.stash.get(FINISHED, sent)}
