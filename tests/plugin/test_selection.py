"""Listing cases, pinning them, and choosing them by operator."""

import codecs

import pytest
import torch
from commands import onnxconform, results_in

from onnxconform.results.operator_index import indexed_operators

TS = "--onnx-exporter=torchscript"
TESTS = """
import torch
from torch.nn import functional as F

def test_where(conform): conform(lambda x: torch.where(x > 0, x, 1.0), torch.randn(3))
def test_masked(conform): conform(lambda x: x.masked_fill(x > 0, 2), torch.arange(3))
def test_linear(conform): conform(torch.nn.Linear(2, 3), torch.randn(4, 2))
def test_refused(conform): conform(torch.digamma, torch.rand(3))
def test_plain(): pass
"""


@pytest.fixture
def mine(project):
    project.makepyfile(test_mine=TESTS)
    return project


def listed(project, *options):
    result = project.runpytest_inprocess(TS, "--onnx-list", *options)
    return [line.removeprefix("test_mine::test_") for line in result.outlines]


def test_results_have_operators_with_dtypes_also_where_the_export_fails(mine):
    mine.runpytest_inprocess(TS, "--onnx-results=r")
    used = {c[16:]: line["operators"] for c, line in results_in(mine.path / "r").items()}
    assert (used["where"]["aten.where"], used["where"]["Where"]) == (["float32"], ["float32"])
    assert (used["masked"]["aten.masked_fill"], used["masked"]["Where"]) == (["int64"], ["int64"])
    assert (used["linear"]["aten.linear"], used["linear"]["aten.addmm"]) == (["float32"], [])
    assert used["refused"] == {"aten.digamma": ["float32"]}


def test_a_listing_is_ids_alone_and_writes_no_file(mine):
    assert listed(mine, "--onnx-results=r") == ["where", "masked", "linear", "refused"]
    assert listed(mine, "-k", "linear", "--onnx-opset=17,18", "-n2") == ["linear"]
    assert not (mine.path / "r").exists()


@pytest.mark.parametrize(
    ("operators", "cases"),
    [
        ("Where", ["where", "masked"]),
        ("aten::where", ["where"]),
        ("aten.addmm.default,aten.digamma", ["linear", "refused"]),
    ],
)
def test_a_users_own_cases_are_chosen_by_operator_too(mine, operators, cases):
    assert listed(mine, f"--onnx-uses={operators}") == cases


def test_a_case_without_a_graph_is_not_passed_over_for_an_onnx_operator(mine):
    result = mine.runpytest_inprocess(TS, "--onnx-uses=Gemm")
    result.assert_outcomes(passed=2, skipped=2, failed=1)
    mine.runpytest_inprocess(TS, "--onnx-uses=aten.linear").assert_outcomes(passed=2, skipped=3)


@pytest.mark.parametrize(("slip", "meant"), [("Resise", "Resize"), ("aten.wher", "aten.where")])
def test_a_misspelt_operator_is_refused(mine, slip, meant):
    result = mine.runpytest_inprocess(TS, f"--onnx-uses=Gemm,{slip}")
    assert f"did you mean {meant!r}" in result.stderr.str()


def test_pinned_cases_alone_run_and_a_lost_id_is_reported(mine):
    text = "# ours\r\n\r\n test_mine::test_linear \r\ntest_mine::test_gone\r\n"
    (mine.path / "cases.txt").write_bytes(codecs.BOM_UTF8 + text.encode())
    result = mine.runpytest_inprocess(TS, "--onnx-cases=cases.txt")
    result.assert_outcomes(passed=2, deselected=3)
    lost = "*cases.txt, line 4: 'test_mine::test_gone' matches no case*"
    result.stdout.fnmatch_lines([lost])
    listing = mine.runpytest_inprocess(TS, "--onnx-cases=cases.txt", "--onnx-list")
    assert listing.outlines == ["test_mine::test_linear"]
    listing.stderr.fnmatch_lines([lost])


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"# none\n", "names no case"), ("a".encode("utf-16"), "not UTF-8"), (None, "cannot read")],
)
def test_a_bad_list_of_cases_is_refused(mine, content, words):
    if content is not None:
        (mine.path / "cases.txt").write_bytes(content)
    assert words in mine.runpytest_inprocess(TS, "--onnx-cases=cases.txt").stderr.str()


def test_every_shipped_case_is_in_the_index(shipped_cases):
    tiers = ("TestArchitectures", "TestNodeCases")
    cases = (case for case in shipped_cases if not case.startswith(tiers))
    assert [case for case in cases if indexed_operators(case, None, 20) is None] == []


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it is that of torch 2.13")
def test_the_index_is_in_step_with_what_the_cases_use(tmp_path):
    options = ["--exporter=torchscript", "--uses=aten.where"]
    cases = onnxconform("list", *options, cwd=tmp_path).stdout.splitlines()
    assert any("where" not in case for case in cases)
    onnxconform("run", *options, "-n1", "--results=r", cwd=tmp_path)
    results = results_in(tmp_path / "r")
    assert list(results) == cases
    for case, line in results.items():
        if line["verdict"] != "skipped":
            assert line["operators"].keys() == indexed_operators(case, "torchscript", 20), case
