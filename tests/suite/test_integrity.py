import collections
import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

from onnxconform import suite
from onnxconform.results.baseline import shipped_baselines
from onnxconform.results.recording import UNEXPLAINED

MODULES = [
    importlib.import_module(f"{suite.__name__}.{module.name}")
    for module in pkgutil.iter_modules(suite.__path__)
    if module.name.startswith("test_")
]
TOPICS = [
    cls
    for module in MODULES
    for name, cls in inspect.getmembers(module, inspect.isclass)
    if name.startswith("Test") and cls.__module__ == module.__name__
]
LIST_CASES = """
import sys, pytest, torch

def refuse(*args, **kwargs):
    raise AssertionError("a model is built during collection")

class Lister:
    def pytest_collection_finish(self, session):
        from onnxconform.plugin.collecting import COLLECTED_CASES
        print("", *(f"case {case}" for case in session.config.stash[COLLECTED_CASES]), sep="\\n")

torch.nn.Module.__init__ = refuse
sys.exit(pytest.main(["--collect-only", "-qq", "--pyargs", "onnxconform.suite"], [Lister()]))
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    command = [sys.executable, "-c", LIST_CASES]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path_factory.mktemp("cwd")
    )
    assert done.returncode == 0, done.stdout
    return {line[5:] for line in done.stdout.splitlines() if line.startswith("case ")}


def test_the_umbrella_class_hides_no_case():
    assert {*suite.TestAll.__bases__, suite.TestNodes} == set(TOPICS)
    assert {topic.__name__ for topic in TOPICS} == set(suite.__all__) - {"TestAll"}
    names = collections.Counter(
        n for topic in suite.TestAll.__bases__ for n in vars(topic) if n.startswith("test")
    )
    assert [name for name, count in names.items() if count > 1] == []
    assert not hasattr(suite.TestAll, "pytestmark")


def test_the_rnn_matrix_is_whole(cases):
    assert sum(case.startswith("TestRNN::test_rnn_matrix[") for case in cases) == 192


def test_every_shipped_entry_names_cases_and_explains_itself(cases):
    for baseline in shipped_baselines():
        assert [(entry.place, written) for entry, written in baseline.unmatched(cases)] == []
        for entry in baseline.entries:
            assert entry.reason != UNEXPLAINED, entry.place
            assert entry.symptom.pattern, entry.place
