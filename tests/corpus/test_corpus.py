"""A small corpus of the shipped suite, written once and then run, damaged and written again."""

import json
import os
import shutil
import unittest

import onnx.backend.test
import onnxruntime.backend
import pytest
from commands import onnxconform, python, results_in, words_of
from onnx.backend.test.loader import load_model_tests

from onnxconform.cli import main

CELU = "TestActivations::test_activation_with_parameters[celu]"
TANH = "TestActivations::test_activation[tanh]"
WRONG = "TestIndexing::test_narrow[negative_start_to_the_end]"
RANDOM = "TestRandom::test_bernoulli_of_number"
OPEN = "TestOrdering::test_bucketize_by_dynamic_boundaries"
TIES = "TestOrdering::test_topk_of_a_long_row_is_sorted"
NODE = "TestNodes::test_log"
WRITTEN = {CELU, TANH, OPEN, TIES, NODE}
KIND = "torchscript-opset20"
GLUE = """
import faulthandler, onnx, onnx.reference, onnxruntime
__version__ = "1.2"

def backend(request):
    model = without_alpha(onnx.load(request.path))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    if any(node.op_type == "Log" for node in request.model.graph.node):
        faulthandler._sigsegv()
    return lambda feeds: session.run(None, feeds)

def without_alpha(model):
    for node in model.graph.node:
        if node.op_type == "Celu":
            del node.attribute[:]
    return model

def last_of_equals(request):
    def run(feeds):
        [x] = feeds.values()
        indices = x.argsort(kind="stable")[::-1][:20]
        return [x[indices], indices]
    return run

def saturating(request):
    session = onnxruntime.InferenceSession(request.path)
    return lambda feeds: session.run(None, {name: x * (abs(x) < 20) for name, x in feeds.items()})
"""


def write(folder, *cases):
    (folder / "cases.txt").write_text("\n".join(cases))
    options = ["--exporter=torchscript", "--cases=cases.txt", "-n1"]
    return onnxconform("corpus", "corpus", *options, cwd=folder)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    done = write(folder, *WRITTEN, WRONG, RANDOM)
    assert done.returncode == 0, done.stdout + done.stderr
    (folder / "glue.py").write_text(GLUE)
    return folder


@pytest.fixture
def home(written, tmp_path):
    shutil.copytree(written, tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def no_torch(tmp_path, monkeypatch):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "blocked"), prepend=os.pathsep)


def index_of(home):
    return json.loads((home / "corpus" / "index.json").read_text())


def folder_of(home, case):
    return home / "corpus" / next(e["folder"] for e in index_of(home)["cases"] if e["case"] == case)


def run(home, *options):
    done = onnxconform("run", "--corpus=corpus", "--results=r.jsonl", "-n1", *options, cwd=home)
    return done, results_in(home / "r.jsonl")


def test_it_holds_the_right_exports_with_their_probes_and_says_why_others_are_left_out(home):
    index = index_of(home)
    assert {entry["case"] for entry in index["cases"]} == WRITTEN
    assert {about["case"]: about["reason"] for about in index["left_out"].values()} == {
        WRONG: "the export fails",
        RANDOM: "the test does more than compare outputs",
    }
    assert len(list(folder_of(home, CELU).glob("test_data_set_*"))) > 3
    assert sorted(path.name for path in (home / "corpus").iterdir()) == [
        "index.json",
        "node-opset20",
        KIND,
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From the making of its own cases.
def test_onnxs_own_runner_passes_it(home):
    runner = onnx.backend.test.BackendTest(onnxruntime.backend)
    for case in load_model_tests(str(home / "corpus"), KIND):
        runner._add_model_test(case, "Corpus")
    tests = runner.exclude("_cuda$").test_cases["OnnxBackendCorpusModelTest"]
    result = unittest.defaultTestLoader.loadTestsFromTestCase(tests).run(unittest.TestResult())
    assert (result.testsRun - len(result.skipped), result.failures, result.errors) == (4, [], [])


@pytest.mark.usefixtures("no_torch")
def test_without_torch_a_backend_is_isolated_blamed_recorded_and_repeated(home):
    done, results = run(home, "--backend=glue:backend", "--artifacts=out")
    assert done.returncode == 1, done.stdout + done.stderr
    verdicts = {case: (line["verdict"], line["blame"]) for case, line in results.items()}
    assert verdicts == {
        CELU: ("mismatch", "runtime"),
        NODE: ("crash", "runtime"),
        TANH: ("pass", None),
        OPEN: ("pass", None),
        TIES: ("pass", None),
    }
    assert "1 x mismatch (blame: runtime): Celu: out: " in done.stdout
    assert results[CELU]["operators"]["aten.celu"] == ["float32"]
    pytest_arguments = words_of(results[CELU]["repeat"])[1:]
    assert "1 failed" in python("pytest", *pytest_arguments, cwd=home).stdout

    assert run(home, "--backend=glue:backend", "--record=known.toml")[0].returncode == 0
    assert 'glue = "1.2"' in (home / "known.toml").read_text()
    assert run(home, "--backend=glue:backend", "--baseline=known.toml")[0].returncode == 0
    versions = json.loads((home / "r.jsonl").read_text().splitlines()[0])["versions"]
    assert {"glue", "torch"} <= versions.keys()


@pytest.mark.usefixtures("no_torch")
def test_a_pass_is_blamed_and_located_and_shards_cover_the_corpus(home):
    results = {}
    for shard in ("1/2", "2/2"):
        results |= run(home, "--pass=glue:without_alpha", f"--shard={shard}")[1]
    assert results.keys() == WRITTEN
    assert [case for case, line in results.items() if line["verdict"] != "pass"] == [CELU]
    assert results[CELU]["blame"] == "optimizer"
    assert "(Celu)" in results[CELU]["message"].partition("location:")[2]


def test_a_fault_that_only_a_probe_shows_is_found(home):
    _, results = run(home, "--backend=glue:saturating", "--uses=Tanh")
    assert results.keys() == {TANH}
    assert "the input was generated" in results[TANH]["message"]


def test_another_order_of_ties_passes_as_it_does_live(home):
    _, results = run(home, "--backend=glue:last_of_equals", "--uses=TopK")
    assert results[TIES]["verdict"] == "pass"
    assert "orders equal values differently" in results[TIES]["message"]


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


def newer(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model.onnx", cut, "is cut short"),
        ("model.onnx", os.remove, "is missing"),
        ("data.json", os.remove, "is missing"),
        ("meta.json", cut, "cannot read"),
        ("meta.json", os.remove, "is missing"),
        ("test_data_set_2/output_0.pb", cut, "is cut short"),
        ("test_data_set_2", shutil.rmtree, "is missing"),
        ("../../index.json", cut, "cannot read"),
        ("../../index.json", newer, "has format 2"),
        ("../../index.json", os.remove, "is missing"),
    ],
)
def test_a_broken_corpus_gets_one_line_that_names_the_file(home, capsys, name, damage, words):
    file = (folder_of(home, CELU) / name).resolve()
    damage(file)
    assert main(["run", f"--corpus={home / 'corpus'}", "-n1"]) == 2
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert (out, words in line, str(file) in line) == ("", True, True)


def test_nobody_is_blamed_for_a_file_that_has_gone_bad(home):
    file = folder_of(home, CELU) / "test_data_set_0" / "output_0.pb"
    file.write_bytes(file.read_bytes()[:-8] + b"\x7f" * 8)
    done, results = run(home)
    assert (done.returncode, CELU in results) == (1, False)
    assert f"{file} has been changed since it was written" in done.stdout


def test_writing_again_keeps_other_cases_and_touches_no_file_of_the_users(home):
    mine = [home / "corpus" / "README", folder_of(home, CELU) / "notes.txt"]
    for file in mine:
        file.write_text("mine")
    shutil.rmtree(folder_of(home, TANH) / "test_data_set_1")
    done = write(home, CELU, TANH)
    assert done.returncode == 2
    assert f"{mine[1]} is not as onnxconform wrote it" in done.stdout
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    assert (folder_of(home, TANH) / "test_data_set_1").is_dir()
    assert {entry["case"] for entry in index_of(home)["cases"]} == WRITTEN


def test_an_export_that_passed_where_it_was_written_outdates_no_shipped_entry(home):
    index = index_of(home)
    next(entry for entry in index["cases"] if entry["case"] == CELU)["case"] = WRONG
    (home / "corpus" / "index.json").write_text(json.dumps(index))
    done, results = run(home)
    assert (done.returncode, WRONG in results) == (0, True)


def test_no_stored_case_goes_before_another_can_take_its_place(home):
    (home / "slow.py").write_text(
        "import time\ndef load(request): time.sleep(600 * has_tanh(request))\n"
        "def has_tanh(request): return request.model.graph.node[0].op_type == 'Tanh'"
    )
    before = index_of(home)["cases"]
    options = ("--exporter=torchscript", "--backend=slow:load", "--timeout=1", "-n1", "-k", TANH)
    done = onnxconform("corpus", "corpus", *options, cwd=home)
    assert done.returncode == 2
    assert "was not written: no answer after 1 s" in done.stdout
    assert index_of(home)["cases"] == before
    assert (folder_of(home, TANH) / "model.onnx").exists()


def test_somebody_elses_index_is_not_written_over(tmp_path, capsys):
    (tmp_path / "index.json").write_text('{"cases": []}')
    assert main(["corpus", str(tmp_path), "-n1"]) == 2
    assert "is not the index of a corpus" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"cases": []}']
