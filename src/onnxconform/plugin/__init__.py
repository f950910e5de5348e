"""The pytest plugin.

Every pytest run in the environment loads this module, so it imports next to nothing. The rest is
brought in by the first `--onnx-*` option, test that asks for `conform`, or result from a worker.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from onnxconform.options.flags import CORPUS, Flag
from onnxconform.options.keywords import PYTEST_FLAGS
from onnxconform.plugin.tiers import (
    NODES,
    STORED_CASES,
    TIERS,
    add_the_node_cases,
    names_only,
    names_the_suite,
)

if TYPE_CHECKING:
    from onnxconform.plugin.check_runner import CheckRunner
    from onnxconform.plugin.executor import Executor
    from onnxconform.plugin.reporter import Reporter

_MARKS = (
    "onnx_min_opset(opset): skip below this opset",
    "onnx_max_opset(opset): skip above this opset",
    "onnx_needs(feature): skip for exporters that do not declare this feature",
    "onnx_files: the test checks ONNX files and exports none, so it has no exporter or opset",
    *(f"{tier.key}: collect only with {tier.flag}" for tier in TIERS),
)
_TIERS_BY_PATH = {tier.path: tier for tier in TIERS}
_EXECUTOR = "onnxconform-executor"
_REPORTER = "onnxconform-reporter"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("onnxconform", "ONNX conformance")
    for flag in PYTEST_FLAGS:
        group.addoption(f"--onnx-{flag.name}", **flag.argparse_settings)
        if flag.is_repeated:
            parser.addini(flag.key, flag.help, type="linelist")
        elif flag.metavar:
            parser.addini(flag.key, flag.help)
        else:
            parser.addini(flag.key, flag.help, type="bool")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    if not config.getoption("onnx_list") or config.option.help:
        return (yield)
    from onnxconform.plugin.collector import list_cases

    return (yield from list_cases(config))


def pytest_configure(config: pytest.Config) -> None:
    for mark in _MARKS:
        config.addinivalue_line("markers", mark)
    if _is_given(config, CORPUS) and not names_only(config, STORED_CASES):
        config.option.pyargs, config.args = True, [STORED_CASES]
    if NODES.is_asked_for(config):
        add_the_node_cases(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Lookout(config))


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """A tier that is collected and then dropped would put pytest's counts out by one."""
    tier = _TIERS_BY_PATH.get(collection_path)
    return True if tier and not tier.is_asked_for(config) else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conform" in metafunc.fixturenames:
        _executor(metafunc.config).collector.parametrize(metafunc)


@pytest.fixture
def conform(request: pytest.FixtureRequest) -> Iterator[CheckRunner]:
    """`run_model_test` for one target. A test that asks for it runs once for each."""
    yield from _executor(request.config).fixture(request)


def _is_given(config: pytest.Config, flag: Flag) -> bool:
    return bool(config.getoption(flag.key) or config.getini(flag.key))


def _executor(config: pytest.Config) -> Executor:
    from onnxconform.plugin.executor import Executor

    if not config.pluginmanager.has_plugin(_EXECUTOR):
        config.pluginmanager.register(Executor(config), _EXECUTOR)
    executor = config.pluginmanager.get_plugin(_EXECUTOR)
    assert isinstance(executor, Executor)
    return executor


class _Lookout:
    """Starts the reporter, in the process that reports, at the first sign that it is wanted."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self._config
        if names_the_suite(config) or any(_is_given(config, flag) for flag in PYTEST_FLAGS):
            self._start()

    def pytest_collection_finish(self) -> None:
        if self._config.pluginmanager.has_plugin(_EXECUTOR):
            self._start()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_ours = hasattr(report, "onnxconform") or hasattr(report, "onnxconform_fatal")
        if is_ours and (reporter := self._start()):
            reporter.pytest_runtest_logreport(report)

    def _start(self) -> Reporter | None:
        """The reporter, if it is new."""
        from onnxconform.plugin.reporter import Reporter

        if self._config.pluginmanager.has_plugin(_REPORTER):
            return None
        reporter = Reporter(self._config)
        self._config.pluginmanager.register(reporter, _REPORTER)
        return reporter
