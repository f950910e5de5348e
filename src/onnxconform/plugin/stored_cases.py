"""The one test that a run of a corpus collects. It is parametrized with the corpus's cases."""

from __future__ import annotations

import functools

import pytest

from onnxconform.corpus.running import stored_task
from onnxconform.plugin.check_runner import CheckRunner


def test(conform: CheckRunner, request: pytest.FixtureRequest) -> None:
    __tracebackhide__ = True
    folder = request.node.callspec.params["conform"].stored.folder
    conform.run(functools.partial(stored_task, folder), {})
