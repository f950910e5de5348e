"""`--precision float16`, from the command to the results file, the bundle and the corpus."""

import json
import shutil

import halves
import pytest
from commands import results_in, words_of

from onnxconform.cli import main

TESTS = """
import torch

def test_own(conform):
    conform(lambda x: (x + 100).sin(), torch.randn(9))

def test_out_of_range(conform):
    conform(lambda x: x * 1e-9, torch.randn(9), probe=False)
"""
NODE, LOST = (
    "TestNodes::test_softmax[last]",
    "TestOptimizerTraps::test_neutral_constant[times_almost_one]",
)
OPTIONS = ["--onnx-exporter=torchscript", "--onnx-no-isolation", "--onnx-results=r.jsonl"]
RIGHT, WRONG = "--onnx-backend=runtimes:between_nodes", "--onnx-backend=runtimes:off"
FLOAT16 = "--onnx-precision=float16"


@pytest.fixture
def home(project):
    shutil.copy(halves.__file__, project.path / "runtimes.py")
    with (project.path / "runtimes.py").open("a") as file:
        file.write("off = with_fault('5% off')")
    project.syspathinsert()
    project.makepyfile(test_mine=TESTS)
    (project.path / "cases.txt").write_text(f"{NODE}\n{LOST}")
    return project


def verdicts(home):
    return [line["verdict"] for line in results_in(home.path / "r.jsonl").values()]


def test_own_tests_are_judged_so_and_the_run_says_it(home, capsys):
    home.runpytest(*OPTIONS, RIGHT)
    assert verdicts(home) == ["mismatch", "mismatch"]
    done = home.runpytest(*OPTIONS, RIGHT, FLOAT16)
    assert verdicts(home) == ["pass", "inconclusive"]
    done.stdout.fnmatch_lines(["onnxconform: *judged as computing in float16*"])
    assert json.loads((home.path / "r.jsonl").read_text().splitlines()[0])["precision"] == "float16"
    main(["report", "r.jsonl"])
    assert "judged as computing in float16" in "".join(capsys.readouterr())
    refused = home.runpytest(*OPTIONS, RIGHT, "--onnx-resume")
    assert (refused.ret, "judged at precision float16" in refused.stderr.str()) == (4, True)
    resumed = home.runpytest(*OPTIONS, RIGHT, FLOAT16, "--onnx-resume")
    resumed.stdout.fnmatch_lines(["*going on from 2 results*"])


def test_the_repeat_command_and_the_bundle_keep_it(home, capsys):
    home.runpytest(*OPTIONS, WRONG, FLOAT16, "--onnx-artifacts=out", "-k", "test_own")
    [line] = results_in(home.path / "r.jsonl").values()
    assert (line["verdict"], line["blame"]) == ("mismatch", "runtime")
    assert FLOAT16 in words_of(line["repeat"])
    [bundle] = (path for path in (home.path / "out").iterdir() if path.is_dir())
    replay = ["replay", str(bundle), "--no-isolation"]
    assert main([*replay, "--backend=runtimes:off"]) == 1
    assert main([*replay, "--backend=runtimes:between_nodes"]) == 0
    assert "judged as computing in float16" in capsys.readouterr().out


def test_in_the_suite_and_its_corpus_a_case_that_needs_float32_is_skipped(home):
    suite = ["--pyargs", "onnxconform.suite.test_nodes", "onnxconform.suite.test_optimizer_traps"]
    suite += ["--onnx-cases=cases.txt", *OPTIONS]
    assert home.runpytest(*suite, "--onnx-write-corpus=corpus").ret == 0
    for cases in (suite, [*OPTIONS, "--onnx-corpus=corpus"]):
        assert home.runpytest(*cases, RIGHT, FLOAT16).ret == 0
        assert sorted(verdicts(home)) == ["pass", "skipped"]
        assert home.runpytest(*cases, WRONG, FLOAT16).ret == 1


def test_bad_uses_get_one_line(home, capsys):
    assert main(["run", "--precision=half", "-n1"]) == 2
    assert (
        capsys.readouterr().err
        == "onnxconform: unknown precision 'half'; it is float32 or float16\n"
    )
    done = home.runpytest(FLOAT16, "--onnx-write-corpus=corpus")
    assert "a corpus is written in float32" in done.stderr.str()
