"""What each release offered and wrote. Its folder here is never edited; a new one is added."""

import dataclasses
import inspect
import json
import re
import unittest
from pathlib import Path

import onnx
import pytest
from commands import onnxconform, python

import onnxconform as oc
from onnxconform.api.testcase import PortedOptions
from onnxconform.baselines.entries import Baseline
from onnxconform.cli import _parser, main
from onnxconform.core.accuracy import Metrics
from onnxconform.core.result import Coverage
from onnxconform.core.target import Target
from onnxconform.options.keywords import OPTIONS, PYTEST_FLAGS
from onnxconform.results.journal import ResultsFile

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
RESULTS_AND_SETTINGS = (oc.Result, Coverage, Metrics, oc.Accuracy, oc.OnnxRuntime, oc.ExportRequest)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=RELEASES[1:], ids=lambda folder: folder.name)
def since_0_2(request):
    return request.param


@pytest.fixture(params=RELEASES[2:], ids=lambda folder: folder.name)
def since_0_3(request):
    return request.param


def public_names():
    for module in (oc, oc.graph, oc.suite, oc.model_defs):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    yield from (f"Options.{name}" for name in OPTIONS)
    for cls in (oc.Result, oc.ExportRequest, oc.BackendRequest, Target):
        yield from (f"{cls.__name__}.{field.name}" for field in dataclasses.fields(cls))
    yield from (f"{cls.__name__}.{member}" for cls in (oc.Verdict, oc.Blame) for member in cls)
    yield from (f"--onnx-{flag.name}" for flag in PYTEST_FLAGS)
    for cls in (*RESULTS_AND_SETTINGS, oc.Conform, oc.Exporter, oc.TestCase):
        own = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())} - {*dir(unittest.TestCase)}
        yield from (f"{cls.__name__}.{name}" for name in own if not name.startswith("_"))
    functions = (getattr(oc, name) for name in oc.__all__)
    for function in (*filter(inspect.isfunction, functions), oc.TestCase.run_test):
        parameters = inspect.signature(function).parameters
        yield from (f"{function.__name__}({name})" for name in parameters if name != "self")
    yield from (f"run_test({name})" for name in PortedOptions.__optional_keys__)
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        yield from (f"onnxconform {command} {flag}" for flag in parser._option_string_actions)


def test_its_names_remain(release):
    assert set((release / "names.txt").read_text().splitlines()) <= set(public_names())


def test_its_case_ids_remain(release, shipped_cases):
    assert set((release / "cases.txt").read_text().splitlines()) <= shipped_cases


def test_its_results_open_whole(release):
    _, *lines = map(json.loads, (release / "results.jsonl").read_text().splitlines())
    read = ResultsFile.read_all(release / "results.jsonl")[0]
    assert [record.to_json() for record in read.records] == lines
    assert read.plan.results == len(lines)


def test_its_baseline_means_what_it_did(release):
    recorded, written, *_ = Baseline.read(release / "known.toml").entries
    [failure] = (r for r in ResultsFile.read_all(release / "results.jsonl")[0].records if r.failed)
    assert recorded.applies_to(failure.case, failure.target)
    assert recorded.failure.matches(failure.verdict, failure.message)
    target = Target("dynamo", 18, ("onnxslim:slim",))
    assert written.applies_to("TestOrdering::test_unique[rows]", target)
    assert not written.applies_to("TestOrdering::test_unique[consecutive]", target)
    assert (recorded.strict, written.strict) == (True, False)


def test_its_fingerprint_still_fits_and_its_pass_entry_still_cancels(since_0_3, tmp_path):
    recorded, *_ = Baseline.read(since_0_3 / "known.toml").entries
    [case] = recorded.cases
    assert recorded.fingerprint(case, Target("torchscript", 9)) is not None
    options = ("--exporter=torchscript", "--opset=9,19,20", "-k", case, "--results=run.jsonl")
    onnxconform("run", *options, f"--baseline={since_0_3 / 'known.toml'}", "-n1", cwd=tmp_path)
    records = ResultsFile.read_all(tmp_path / "run.jsonl")[0].records
    assert {r.target.opset: r.known for r in records} == {9: True, 19: True, 20: False}


def test_its_bundle_and_test_case_replay(release, capsys):
    assert main(["replay", str(release / "testcase")]) == 0
    assert main(["replay", str(release / "bundle")]) == 1
    assert "got 0.0, expected 2.0" in capsys.readouterr().out


def test_the_script_of_its_bundle_shows_the_fault(since_0_2, tmp_path):
    done = python(since_0_2 / "bundle" / "repro.py", cwd=tmp_path, without="torch")
    assert done.returncode == 1
    assert re.search(r"got 0.0, expected 2.0|0.0 \(ACTUAL\), 2.0", done.stdout + done.stderr)


def test_its_bundle_keeps_its_limit_on_accuracy(since_0_2, capsys):
    assert main(["replay", str(since_0_2 / "accuracy_bundle")]) == 1
    assert "sqnr_db" in capsys.readouterr().out


def test_its_corpus_runs_with_its_list_of_cases(since_0_2, tmp_path):
    files = (f"--corpus={since_0_2 / 'corpus'}", f"--cases={since_0_2 / 'pinned.txt'}")
    done = onnxconform("run", *files, "-n1", cwd=tmp_path, without="torch")
    assert (done.returncode, " 3 passed" in done.stdout) == (0, True)


def test_its_golden_text_is_the_same(since_0_2):
    model = onnx.load(since_0_2 / "testcase" / "model.onnx")
    assert oc.graph.canonical(model) == (since_0_2 / "golden.txt").read_text("utf-8")
