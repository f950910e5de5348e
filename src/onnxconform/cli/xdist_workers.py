"""The command's xdist workers: no more than the selection can use, and forked where possible."""

from __future__ import annotations

import subprocess
import types
from collections.abc import Sequence
from typing import Any

import pytest
from execnet.gateway_base import MainThreadOnlyExecModel

from onnxconform.exporters.interface import DYNAMO_PRELOAD
from onnxconform.isolation.processes import Process, preload, start_python
from onnxconform.plugin.case_ids import case_id, with_cells

_XDIST = "dsession"


class WorkerPlanner:
    """A plugin that holds xdist back until this process has collected the tests itself."""

    def __init__(self) -> None:
        self._xdist: Any = None

    def pytest_plugin_registered(
        self, plugin: Any, plugin_name: str, manager: pytest.PytestPluginManager
    ) -> None:
        if plugin_name == _XDIST and self._xdist is None and plugin.config.option.numprocesses:
            self._xdist = manager.unregister(plugin)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config, tests = session.config, list(with_cells(session.items))
        if config.option.collectonly or config.option.onnx_list or session.testsfailed:
            return
        if any(cell.family == "dynamo" and not cell.stored for _, cell in tests):
            preload([DYNAMO_PRELOAD])
        # The targets of a case are best run by one worker, which shares work among them.
        cases = len({case_id(*test) for test in tests}) + len(session.items) - len(tests)
        if self._xdist is None:
            return
        config.option.tx = config.option.tx[:cases] if cases > 1 else []
        config.option.numprocesses = len(config.option.tx)
        if config.option.tx:
            config.pluginmanager.register(self._xdist, _XDIST)
            self._xdist.pytest_sessionstart(session)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        if self._xdist:
            self._xdist.nodemanager.group.set_execmodel(_Forking())


class _Forking(MainThreadOnlyExecModel):
    """execnet starts a local worker through its execution model, as `python -u -c CODE`."""

    @property
    def subprocess(self) -> Any:
        def popen(command: Sequence[str], **_: object) -> Process:
            return start_python(command[-1])

        return types.SimpleNamespace(PIPE=subprocess.PIPE, Popen=popen)
