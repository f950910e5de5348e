"""A pytest plugin that keeps the tests in the file CHOSEN_TESTS. It works with any release."""

import os
from pathlib import Path

import pytest


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    chosen = set(Path(os.environ["CHOSEN_TESTS"]).read_text().splitlines())
    items[:] = [item for item in items if item.nodeid in chosen]
