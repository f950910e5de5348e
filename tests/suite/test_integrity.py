import collections
import importlib
import inspect
import pkgutil

from onnxconform import suite
from onnxconform.baselines.entries import FUZZ_CASES, UNEXPLAINED, shipped_baselines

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


def test_the_umbrella_class_hides_no_case():
    assert {*suite.TestAll.__bases__, suite.TestNodes} == set(TOPICS)
    assert {topic.__name__ for topic in TOPICS} == set(suite.__all__) - {"TestAll"}
    names = collections.Counter(
        n for topic in suite.TestAll.__bases__ for n in vars(topic) if n.startswith("test")
    )
    assert [name for name, count in names.items() if count > 1] == []
    assert not hasattr(suite.TestAll, "pytestmark")


def test_the_rnn_matrix_is_whole(shipped_cases):
    assert sum(case.startswith("TestRNN::test_rnn_matrix[") for case in shipped_cases) == 192


def test_every_shipped_entry_names_cases_and_explains_itself(shipped_cases):
    for baseline in shipped_baselines():
        assert [
            (entry.place, written) for entry, written in baseline.unmatched(shipped_cases)
        ] == []
        for entry in baseline.entries:
            assert entry.reason != UNEXPLAINED, entry.place
            is_of_findings = all(case.startswith(FUZZ_CASES) for case in entry.cases)
            assert entry.failure.pattern or is_of_findings, entry.place


def test_transformers_counts_for_the_baseline_of_the_architectures_alone():
    for baseline in shipped_baselines():
        is_theirs = baseline.source[0].endswith("architectures.toml")
        assert {"transformers" in versions for versions in baseline.recorded_with} == {is_theirs}
        for entry in baseline.entries:
            for case in entry.cases:
                assert ("TestArchitectures::" in case) == is_theirs, entry.place
