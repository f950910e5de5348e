"""`conform.verify` and `conform.compare`: files that exist already, gated in CI."""

import json
import shlex

import numpy as np
import onnx
import pytest
from onnx_files import parsed

from onnxconform.cli import main
from onnxconform.results.merged import MergedResults

TESTS = """
import numpy as np, pytest, torch
import onnxconform as oc

pytestmark = oc.min_opset(18)
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)

@pytest.mark.parametrize("name", ["file", "my-file-2"])
def test_file(conform, name):
    assert conform.verify("right.onnx", lambda x: 2 * x, torch.tensor(X)).ok

def test_shipped(conform):
    conform.compare("right.onnx", "shipped.onnx", {"x": X}, accept=oc.Accuracy(max_abs=0.5))
"""
HELPED = """
import pytest, torch

def gate(conform):
    conform.compare("right.onnx", "shipped.onnx")

def test_unmarked(conform):
    gate(conform)

@pytest.mark.onnx_files
def test_marked(conform):
    gate(conform)

@pytest.mark.onnx_files
def test_marked_but_exports(conform):
    conform(torch.tanh, torch.ones(2))

def test_export_and_then_compare(conform):
    model = conform.export(torch.tanh, torch.ones(2))
    conform.compare(model, model)

def test_with_an_option_for_exporting(conform):
    conform.compare("right.onnx", "shipped.onnx", opset_version=17)
"""
PASSES = """
import onnx

def keep(model):
    return model

def coarsen(model):
    [factor] = model.graph.initializer
    factor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(factor) * 1.125, "k"))
    return model
"""


def ship(project, factor, name="shipped.onnx"):
    model = parsed("g (float[n,3] x) => (float[n,3] y) { y = Mul(x, k) }", k=np.float32(factor))
    onnx.save(model, project.path / name)


@pytest.fixture
def mine(project):
    project.makepyfile(test_mine=TESTS, mine=PASSES)
    project.syspathinsert()
    ship(project, 2, "right.onnx")
    ship(project, 2)
    return project


def records(project, name):
    return MergedResults.read([project.path / name]).records


def test_only_backends_and_passes_make_targets_for_a_file(mine):
    axes = ("--onnx-opset=17-19", "--onnx-initializers=both", "--onnx-pass=mine:keep")
    run = mine.runpytest_inprocess(
        *axes, "--onnx-backend=onnxruntime,reference", "--onnx-results=r"
    )
    run.assert_outcomes(passed=6)
    assert {(each.case, str(each.target)) for each in records(mine, "r")} == {
        (f"test_mine::{case}", target)
        for case in ("test_file[file]", "test_file[my-file-2]", "test_shipped")
        for target in ("file+mine:keep", "file+mine:keep@reference")
    }


def test_a_wrong_file_is_bundled_repeated_recorded_and_mended(mine, capsys):
    ship(mine, 3)
    run = mine.runpytest_inprocess("--onnx-results=r", "--onnx-artifacts=bundles")
    run.assert_outcomes(passed=2, failed=1)
    [failed] = (each for each in records(mine, "r") if each.failed)
    [bundle] = (mine.path / "bundles").glob("*test_shipped-file")
    assert main(["replay", str(bundle)]) == 1
    mine.runpytest_inprocess(*shlex.split(failed.repeat)[1:]).assert_outcomes(failed=1)
    capsys.readouterr()
    assert main(["report", "r", "--by=operator", "--html=r.html", "--markdown=r.md"]) == 1
    assert "opset0" not in capsys.readouterr().out
    assert "`test_mine::test_shipped` on `file`" in (mine.path / "r.md").read_text()

    mine.runpytest_inprocess("--onnx-record=known.toml", "-k", "shipped")
    entry = (mine.path / "known.toml").read_text()
    assert 'exporter = "file"' in entry
    assert "opsets" not in entry
    gate = ("--onnx-baseline=known.toml", "-k", "shipped")
    mine.runpytest_inprocess(*gate).assert_outcomes(xfailed=1)
    ship(mine, 2)
    mine.runpytest_inprocess(*gate).stdout.fnmatch_lines(["*this known failure now passes*"])
    mine.runpytest_inprocess("--onnx-record=known.toml", "-k", "shipped")
    assert "[[known]]" not in (mine.path / "known.toml").read_text()


def test_diff_shows_how_the_accuracy_of_a_pass_has_moved(mine, capsys):
    def run(name, *options):
        mine.runpytest_inprocess(f"--onnx-results={name}", "-k", "shipped", *options)
        capsys.readouterr()

    run("exact")
    run("coarse", "--onnx-pass=mine:coarsen")
    ship(mine, 2.5 - 1 / 64)
    run("worse")
    for other, error in (("coarse", "0.25"), ("worse", "0.484")):
        assert main(["diff", "exact", other]) == 0
        heading, case, moved = capsys.readouterr().out.splitlines()
        assert heading == "Accuracy has moved (1)"
        assert case.startswith("  test_mine::test_shipped on file")
        assert "y: sqnr_db inf -> " in moved
        assert moved.endswith(f"max_abs 0 -> {error}")
    line = (mine.path / "exact").read_text().splitlines()[1]
    [check] = json.loads(line, parse_constant=pytest.fail)["checks"]
    assert check["metrics"]["y"]["sqnr_db"] == "inf"
    assert check["coverage"]["inputs"] > 1
    assert 2 in check["coverage"]["sizes"]["n"]


def test_no_check_is_filed_under_the_wrong_kind_of_target(mine):
    mine.makepyfile(test_mine=HELPED)
    run = mine.runpytest_inprocess("--onnx-exporter=torchscript", "--onnx-results=r")
    run.assert_outcomes(passed=2, failed=3)
    assert [(each.case, str(each.target)) for each in records(mine, "r")] == [
        ("test_mine::test_export_and_then_compare", "torchscript-opset20"),
        ("test_mine::test_marked", "file"),
    ]
    for advice in ("mark it with @pytest.mark.onnx_files", "has no exporter", "exported already"):
        assert advice in run.stdout.str()


def test_a_corpus_leaves_files_out(mine):
    run = mine.runpytest_inprocess("--onnx-write-corpus=corpus", "-k", "shipped")
    run.stdout.fnmatch_lines(["*the test exports nothing*"])
