"""How the node cases are selected, run, recorded and stored."""

import re

import pytest
from commands import onnxconform, results_in, words_of

from onnxconform.cli import main

ABS = "TestNodeCases::test_abs"
RUN = ("run", "--nodes", "--no-isolation", "--results=r")
BROKEN = """
import numpy as np

def load(request):
    return lambda feeds: [np.array(x) for x in feeds.values()]

def without_abs(model):
    model.graph.node[0].op_type = "Identity"
    return model
"""


@pytest.fixture
def broken(project):
    project.makepyfile(broken_nodes=BROKEN)
    project.syspathinsert()
    return project


def test_workers_run_them_without_torch_and_onnxruntimes_faults_are_known(tmp_path):
    options = ("--nodes", "--strict", "--uses=MaxUnpool", "-n2", "--results=r")
    done = onnxconform("run", *options, cwd=tmp_path, without="torch")
    assert done.returncode == 0, done.stdout + done.stderr
    results = results_in(tmp_path / "r")
    assert results["TestNodeCases::test_maxunpool_export_without_output_shape"]["verdict"] == "pass"
    assert all(x["known"] == (x["verdict"] != "pass") for x in results.values())
    assert {name for x in results.values() for name in x["operators"]} == {"MaxUnpool"}


def test_an_opset_stamps_the_cases_and_skips_those_that_need_another(project):
    assert main([*RUN, "--opset=13", "-k", "test_sin- or test_gelu_default_1-"]) == 0
    sin, gelu = (
        results_in(project.path / "r")[f"TestNodeCases::test_{x}"]
        for x in ("sin", "gelu_default_1")
    )
    assert (sin["verdict"], sin["opset"], sin["exporter"]) == ("pass", 13, "node")
    assert gelu["verdict"] == "skipped"
    assert "there is no Gelu at opset 13" in gelu["message"]


def test_a_wrong_backend_fails_is_repeated_and_is_recorded(broken):
    run = [*RUN, "--backend=broken_nodes:load", "-k", ABS]
    assert main(run) == 1
    failure = results_in(broken.path / "r")[ABS]
    assert (failure["verdict"], failure["blame"], failure["located"]) == (
        "mismatch",
        "runtime",
        ["Abs"],
    )
    again = broken.runpytest_inprocess(*words_of(failure["repeat"])[1:], "--onnx-no-isolation")
    again.assert_outcomes(failed=1)
    assert main([*run, "--record=known.toml"]) == 0
    assert main([*run, "--baseline=known.toml"]) == 0


def test_a_wrong_pass_is_blamed(broken):
    assert main([*RUN, "--pass=broken_nodes:without_abs", "-k", ABS]) == 1
    assert results_in(broken.path / "r")[ABS]["blame"] == "optimizer"


def test_a_corpus_has_the_ids_and_targets_of_a_live_run(project):
    assert main(["corpus", "c", *RUN[1:], "--uses=OptionalGetElement"]) == 0
    assert main(["run", "--corpus=c", "--no-isolation", "--results=stored"]) == 0
    live, stored = (
        {case: (x["verdict"], x["opset"]) for case, x in results_in(project.path / name).items()}
        for name in ("r", "stored")
    )
    assert stored == live
    assert len(live) > 3


def test_pytests_option_adds_them_to_a_projects_own_tests(project):
    project.makepyfile("def test_abs(): pass")
    chosen = ("-k", "test_abs", "--onnx-no-isolation")
    project.runpytest_inprocess(*chosen).assert_outcomes(passed=1)
    project.runpytest_inprocess(*chosen, "--onnx-nodes").assert_outcomes(passed=2)


def test_shards_share_out_the_cases_that_use_an_operator(project, capsys):
    def listed(*options):
        assert main(["list", "--nodes", "--uses=Resize", *options]) == 0
        return capsys.readouterr().out.split()

    whole = listed()
    assert len(whole) > 30
    assert all(re.fullmatch(r"TestNodeCases::test_resize_\w+", case) for case in whole)
    assert sorted(listed("--shard=1/2") + listed("--shard=2/2")) == sorted(whole)
