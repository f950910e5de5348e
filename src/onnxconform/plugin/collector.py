"""Which tests run, on which targets and in what order; or only the list of them."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import pickle
import sys
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.packages import installed
from onnxconform.core.quiet import quiet
from onnxconform.corpus.reading import corpus_digest
from onnxconform.exporters.interface import BUILT_IN, FromFile, NoExporter, resolve_exporter
from onnxconform.nodes.matrix import NodeMatrix, usual_opsets
from onnxconform.options.matrix import Cell, packages_of_all
from onnxconform.plugin.case_ids import capture_key, case_id, export_key, with_cells
from onnxconform.plugin.file_tests import cells_for_files, checks_only_files
from onnxconform.plugin.settings import Settings, worker_input_of
from onnxconform.plugin.tiers import NODES, TIERS
from onnxconform.results.journal import Plan
from onnxconform.results.records import Key
from onnxconform.results.sources import source_digests

CASES_KEY = "onnxconform_cases"
NO_TARGET = "none of the selected opsets is among this test's"
COLLECTED_CASES = pytest.StashKey[set[str]]()
PLAN = pytest.StashKey[Plan]()


class Collector:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._cells: dict[tuple[type | None, bool], list[Cell]] = {}
        self._selected: list[Cell] = []
        self._without_a_target: dict[type | None, list[str]] = {}
        self.modules: set[str] = set()
        self._exporters: set[str] = set()

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        try:
            cells = self._cells_of(metafunc)
        except UsageError as error:
            pytest.fail(f"{metafunc.definition.nodeid}: {error}", pytrace=False)
        left_out = pytest.mark.skip(reason=NO_TARGET)
        if not cells:
            specs = self._settings.matrix.for_class(metafunc.cls).exporters
            self._without_a_target[metafunc.cls] = [resolve_exporter(x).name for x in specs]
        parameters = [pytest.param(cell, id=cell.label) for cell in cells]
        parameters = parameters or [pytest.param(None, id="no-target", marks=left_out)]
        metafunc.parametrize("conform", parameters, indirect=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        for tier in TIERS:
            if tier not in self._settings.tiers:
                items[:] = [item for item in items if not item.get_closest_marker(tier.key)]
        self._note_cases(items)
        _put_sharers_together(items)
        yield
        selection = self._settings.selection
        unwanted = {i for i, c in with_cells(items) if selection.takes(case_id(i, c), c) is False}
        self._keep(items, [item for item in items if item not in unwanted])
        self._selected = [cell for _, cell in with_cells(items)]
        self.modules = {item.function.__module__ for item, _ in with_cells(items)}
        self.modules |= {item.module.__name__ for item, _ in with_cells(items)}
        classes = {getattr(item, "cls", None) for item in items}
        self._exporters = {x for cls in classes for x in self._without_a_target.get(cls, ())}
        self._exporters |= {cell.target.exporter for cell in self._selected if not cell.stored}
        keys: dict[pytest.Item, Key] = {
            item: (case_id(item, cell), cell.target) for item, cell in with_cells(items)
        }
        taken, self._config.stash[PLAN] = self._settings.shard.take(items, keys)
        self._keep(items, taken)

    def about(self) -> dict[str, Any]:
        """What the header of a results file can say only once the tests are collected."""
        exporters = (cell.exporter for cell in self._selected)
        by_name = {each.name: each for each in exporters if not isinstance(each, NoExporter)}
        with quiet():
            wanted = by_name.items() if self._settings.results else ()
            translates = {name: sorted(exporter.operators) for name, exporter in wanted}
        return {
            "versions": installed(*packages_of_all(self._selected)),
            "sources": self._sources() if self._settings.results else {},
            "translates": translates,
        }

    @property
    def own_exporters(self) -> list[str]:
        """The user's, which the selected tests were to run on, if only at other opsets."""
        return sorted(self._exporters - {*BUILT_IN, NoExporter.name, FromFile.name})

    def _cells_of(self, metafunc: pytest.Metafunc) -> Sequence[Cell]:
        if metafunc.function.__module__ == NODES.package:
            sent = worker_input_of(self._config).get("nodes")
            usual = pickle.loads(sent) if sent else usual_opsets()
            return NodeMatrix.of(self._settings.matrix).cells_of(usual)
        kind = metafunc.cls, checks_only_files(metafunc)
        if kind not in self._cells:
            self._cells[kind] = self._cells_for(*kind)
        return self._cells[kind]

    def _cells_for(self, cls: type | None, are_files: bool) -> list[Cell]:
        matrix = self._settings.matrix
        if are_files:
            return cells_for_files(matrix.for_class(cls))
        dataclasses.replace(matrix, opsets=None).for_class(cls).require_opsets()
        return matrix.for_class(cls).cells()

    def _sources(self) -> dict[str, str]:
        cells = {cell.target: cell for cell in self._selected}.values()
        plugins = (getattr(x, "__name__", "") for x in self._config.pluginmanager.get_plugins())
        conftests = (name for name in plugins if name.endswith("conftest"))
        modules = {*self.modules, *conftests, *(name for x in cells for name in x.modules)}
        folders = dict.fromkeys(cell.stored.folder for cell in self._selected if cell.stored)
        return source_digests(modules) | ({"the corpus": corpus_digest(folders)} if folders else {})

    def _keep(self, items: list[pytest.Item], taken: list[pytest.Item]) -> None:
        if others := set(items).difference(taken):
            self._config.hook.pytest_deselected(items=[item for item in items if item in others])
            items[:] = taken

    def _note_cases(self, items: list[pytest.Item]) -> None:
        """Before any is deselected."""
        cases = set()
        for item, cell in with_cells(items):
            cases.add(case := case_id(item, cell))
            item.extra_keyword_matches.add(case)  # So that -k takes what a baseline says.
        self._config.stash[COLLECTED_CASES] = cases
        getattr(self._config, "workeroutput", {})[CASES_KEY] = sorted(cases)


def _put_sharers_together(items: list[pytest.Item]) -> None:
    first: dict[object, int] = {}
    places: dict[pytest.Item, tuple[int, ...]] = {}
    cells: dict[pytest.Item, Cell] = dict(with_cells(items))
    for number, item in enumerate(items):
        places[item] = (number,)
        if own := cells.get(item):
            of_the_case = first.setdefault(capture_key(item, own.target), number)
            of_the_export = first.setdefault(export_key(item, own.target), number)
            # A capture for a newer opset may serve an older one, but not the other way round.
            newest_first = -own.target.opset if own.family == "dynamo" else 0
            places[item] = (of_the_case, newest_first, of_the_export)
    items.sort(key=places.__getitem__)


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
            if is_taken is None:
                undecided.append(item)
        session.items[:] = undecided

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if attachment := getattr(report, "onnxconform", None):
            record, selection = attachment["record"], Settings.of(self._config).selection
            self._is_taken[record["case"]] |= selection.is_met_by(record.get("operators", ()))
