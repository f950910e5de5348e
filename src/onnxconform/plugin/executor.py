"""Running a case: its seed and its fixture. Under xdist, this happens in each worker."""

from __future__ import annotations

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from onnxconform.api.marks import reason_to_skip
from onnxconform.baselines.matching import Expectation, expectations_of, shipped_for
from onnxconform.core.introspection import is_users_module
from onnxconform.core.machine import share_the_cores
from onnxconform.core.result import ConformanceError, Result
from onnxconform.core.verdicts import Scope, Verdict, first_match
from onnxconform.corpus.writing import new_draft
from onnxconform.execution.task import RunPolicy
from onnxconform.isolation.supervisor import stop_worker
from onnxconform.nodes.matrix import NodeCell
from onnxconform.options.matrix import Cell
from onnxconform.plugin.case_ids import (
    capture_key,
    case_id,
    export_key,
    repeat_arguments,
    repeat_command,
)
from onnxconform.plugin.check_runner import CheckRunner
from onnxconform.plugin.collector import Collector
from onnxconform.plugin.harvester import Harvester
from onnxconform.plugin.judge import (
    BEYOND_FLOAT16,
    IS_NOT_FOR_ITS_TARGET,
    LEFT_TO_THE_CPU,
    RUNNING_TEST,
    Judge,
    RunningTest,
)
from onnxconform.plugin.settings import Settings, ending_on_usage_error, worker_input_of
from onnxconform.results.records import Key, Record

FINISHED = pytest.StashKey[list[Record]]()


class Executor:
    def __init__(self, config: pytest.Config) -> None:
        with ending_on_usage_error():
            self._settings = Settings.of(config)
        self._config = config
        self.collector = Collector(config, self._settings)
        config.pluginmanager.register(self.collector)
        config.pluginmanager.register(Judge(config, self._settings, self.collector))
        self._worker_input = worker_input_of(config)
        self._artifacts = self._settings.artifacts
        if self._artifacts and self._worker_input.get("remote"):
            self._artifacts = Path(tempfile.mkdtemp(prefix="onnxconform-"))
            config.add_cleanup(functools.partial(shutil.rmtree, self._artifacts, True))
        workers = getattr(config, "workerinput", {}).get("workercount")
        if workers and not self._worker_input.get("remote"):
            share_the_cores(workers)

    def fixture(self, request: pytest.FixtureRequest) -> Iterator[CheckRunner]:
        item, settings = request.node, self._settings
        cell: Cell | None = getattr(request, "param", None)
        if cell is None:
            pytest.fail("`conform` must be a parameter of a pytest-style test", pytrace=False)
        marks = () if cell.target.is_for_files else item.iter_markers()
        if reason := reason_to_skip(marks, cell.target.opset, cell.exporter.features):
            item.stash[IS_NOT_FOR_ITS_TARGET] = True
            pytest.skip(reason)
        case = case_id(item, cell)
        shipped: list[Expectation] = []
        if settings.use_shipped_baselines:
            shipped += shipped_for(case, cell.target, cell.family, is_stored=bool(cell.stored))
        expectations = expectations_of(case, cell.target, settings.baselines, shipped)
        repeat = repeat_arguments(item, cell, self._baselines_needed(expectations))
        known = [expectation.known for expectation in expectations]
        # A user's own model that never reaches the provider is a failure: they meant to ship it.
        is_shipped = item.function.__module__.startswith("onnxconform.")
        policy = RunPolicy(
            debugging=not settings.isolated,
            is_settled=self._runs_only_our_code,
            known=(LEFT_TO_THE_CPU, BEYOND_FLOAT16, *known) if is_shipped else tuple(known),
            records_operators=not cell.stored or bool(cell.options["passes"]),
            title=f"{case}-{cell.target}",
            command=repeat_command(repeat),
            rerun=(repeat, self._config.invocation_params.dir),
        )
        defaults = {**cell.options, "timeout": settings.timeout, "artifacts": self._artifacts}
        opened: contextlib.AbstractContextManager[CheckRunner]
        if cell.stored:
            opened = contextlib.nullcontext(CheckRunner(cell.target, defaults, policy))
        elif isinstance(cell, NodeCell):
            kind = Harvester if settings.corpus_to_write else CheckRunner
            opened = contextlib.nullcontext(kind(cell.target, defaults, policy))
        else:
            opened = _exporting_fixture(item, cell, defaults, policy)
        with opened as conform, contextlib.ExitStack() as stack:
            if isinstance(conform, Harvester):
                assert settings.corpus_to_write is not None
                conform.draft = stack.enter_context(new_draft(settings.corpus_to_write))
            item.stash[RUNNING_TEST] = RunningTest(
                case, cell.target, expectations, conform, policy.command
            )
            yield conform

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """A case that a resumed run has finished ends as it did, so it is counted like the rest."""
        test = pyfuncitem.stash.get(RUNNING_TEST, None)
        if test is None or (earlier := self._finished.get((test.case, test.target))) is None:
            return None
        test.conform.was_called = True
        if earlier.verdict is Verdict.SKIPPED:
            pytest.skip(earlier.message)
        if earlier.failed:
            test.conform.results.append(result := _as_it_was(earlier, test.expectations))
            raise ConformanceError(result)
        return True

    def pytest_sessionfinish(self) -> None:
        stop_worker()

    def _baselines_needed(self, expectations: list[Expectation]) -> list[str] | None:
        """A pass or a backend is held to a wrong export's values only while that is known."""
        inherited = [each.baseline for each in expectations if each.scope is not Scope.TARGET]
        if not inherited:
            return None
        return [
            baseline.source[0] for baseline in self._settings.baselines if baseline in inherited
        ]

    @functools.cached_property
    def _runs_only_our_code(self) -> bool:
        """As opposed to a test, a fixture or a hook of the user's, which may patch something."""
        plugins = self._config.pluginmanager.get_plugins()
        homes = (getattr(each, "__name__", type(each).__module__) for each in plugins)
        has_hooks = any(name.endswith("conftest") or is_users_module(name) for name in homes)
        return not has_hooks and all(x.startswith("onnxconform.") for x in self.collector.modules)

    @functools.cached_property
    def _finished(self) -> dict[Key, Record]:
        sent = map(Record.from_json, self._worker_input.get("finished", ()))
        return {record.key: record for record in self._config.stash.get(FINISHED, sent)}


@contextlib.contextmanager
def _exporting_fixture(
    item: pytest.Function, cell: Cell, defaults: Mapping[str, Any], policy: RunPolicy
) -> Iterator[CheckRunner]:
    # These import torch, without which a corpus is run.
    from onnxconform.exporters.cache.sharing import SharingGroup
    from onnxconform.plugin.fixture import Conform, ExportHarvester
    from onnxconform.pytorch.state.process import preserved_random_state, seed_from

    settings = Settings.of(item.config)
    matrix = settings.matrix.for_class(item.cls)
    group = functools.partial(SharingGroup, is_settled=policy.is_settled)
    narrow = group(export_key(item, cell.target)) if matrix.shares_exports else None
    wide = group(capture_key(item, cell.target), True) if matrix.shares_captures(cell) else None
    kind = ExportHarvester if settings.corpus_to_write else Conform
    conform = kind(cell.target, defaults, policy, warm=not settings.cold, groups=(narrow, wide))
    with preserved_random_state():
        seed_from(case_id(item, cell))
        yield conform


def _as_it_was(earlier: Record, expectations: list[Expectation]) -> Result:
    result = Result(
        earlier.verdict, earlier.blame, earlier.message, fingerprint=earlier.fingerprint
    )
    known = [expectation.known for expectation in expectations] if earlier.known else []
    match = first_match(known, earlier, *Scope)
    # A wrong graph may have shown itself otherwise on this backend than where it was recorded.
    match = match or next((each for each in known if each.scope is Scope.GRAPH), None)
    return result.recognised_as(match) if match else result
