"""The pytest plugin.

Every pytest run in the environment loads this module, so it imports next to nothing. The rest is
brought in by the first `--onnx-*` option, test that asks for `conform`, or result from a worker.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from onnxconform.options import flags
from onnxconform.plugin.tiers import TIERS

if TYPE_CHECKING:
    from onnxconform.plugin.check_runner import CheckRunner
    from onnxconform.plugin.executor import Executor
    from onnxconform.plugin.reporter import Reporter

_MARKS = (
    "onnx_min_opset(opset): skip below this opset",
    "onnx_max_opset(opset): skip above this opset",
    "onnx_needs(feature): skip for exporters that do not declare this feature",
    *(f"{tier.key}: collect only with {tier.flag}" for tier in TIERS),
)
_TIERS_BY_FOLDER = {tier.folder: tier for tier in TIERS}
_EXECUTING = "onnxconform-executing"
_REPORTING = "onnxconform-reporting"


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.register(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    if not config.getoption("onnx_list") or config.option.help:
        return (yield)
    from onnxconform.plugin.collector import list_cases

    return (yield from list_cases(config))


def pytest_configure(config: pytest.Config) -> None:
    for mark in _MARKS:
        config.addinivalue_line("markers", mark)
    is_for_one_case = all(each.startswith(flags.STORED_CASES) for each in config.args or [""])
    if flags.is_given(config, flags.CORPUS) and not is_for_one_case:
        config.option.pyargs, config.args = True, [flags.STORED_CASES]
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Lookout(config))


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """A tier that is collected and then dropped would put pytest's counts out by one."""
    tier = _TIERS_BY_FOLDER.get(collection_path)
    return True if tier and not tier.is_asked_for(config) else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conform" in metafunc.fixturenames:
        _executing(metafunc.config).collecting.parametrize(metafunc)


@pytest.fixture
def conform(request: pytest.FixtureRequest) -> Iterator[CheckRunner]:
    """`run_model_test` for one target. A test that asks for it runs once for each."""
    yield from _executing(request.config).fixture(request)


def _executing(config: pytest.Config) -> Executor:
    from onnxconform.plugin.executor import Executor

    if not config.pluginmanager.has_plugin(_EXECUTING):
        config.pluginmanager.register(Executor(config), _EXECUTING)
    executing = config.pluginmanager.get_plugin(_EXECUTING)
    assert isinstance(executing, Executor)
    return executing


class _Lookout:
    """Starts the reporting, in the process that reports, at the first sign that it is wanted."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if flags.any_given(self._config) or flags.names_the_suite(self._config):
            self._start()

    def pytest_collection_finish(self) -> None:
        if self._config.pluginmanager.has_plugin(_EXECUTING):
            self._start()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_ours = hasattr(report, "onnxconform") or hasattr(report, "onnxconform_fatal")
        if is_ours and (reporting := self._start()):
            reporting.pytest_runtest_logreport(report)

    def _start(self) -> Reporter | None:
        """The reporting, if it is new."""
        from onnxconform.plugin.reporter import Reporter

        if self._config.pluginmanager.has_plugin(_REPORTING):
            return None
        reporting = Reporter(self._config)
        self._config.pluginmanager.register(reporting, _REPORTING)
        return reporting
