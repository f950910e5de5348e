"""Exit status 0 means that what was asked for was run, and held."""

import json

import pytest
from commands import results_in
from runs import record, write

from onnxconform.baselines.entries import Baseline
from onnxconform.cli import main
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.isolation import supervisor

TS = "--onnx-exporter=torchscript"
TESTS = """
import pytest, torch

@pytest.mark.parametrize("n", range(2))
def test_tanh(conform, n):
    conform(torch.tanh, torch.ones(2), probe=False)
"""
BACKEND = """
import os, time
import onnxconform as oc

__version__ = "2"
loaded = 0

def sound(request):
    import own_kernels
    return own_kernels.load(request)

def every_second(request):
    global loaded
    loaded += any(node.op_type == "Tanh" for node in request.model.graph.node)
    return os.abort() if loaded == 2 else sound(request)

def aborts(request):
    return os.abort() if request.model.graph.node[0].op_type == "Tanh" else sound(request)

def hangs(request):
    return time.sleep(600) if request.model.graph.node[0].op_type == "Tanh" else sound(request)

def takes_nothing(request):
    raise oc.Unsupported("it takes none of the nodes: 1 Log")

class Late(oc.TorchScriptExporter):
    opsets = range(17, 21)
"""
KERNELS = "import onnxconform as oc\nload = oc.OnnxRuntime()\n"
ENTRY = """format = 1
{}
[[known]]
cases = ["test_mine::test_tanh[*]"]
verdict = "no_kernel"
reason = "Tanh is still to be written."
"""


@pytest.fixture
def mine(project):
    project.makepyfile(test_mine=TESTS, mine=BACKEND, own_kernels=KERNELS)
    project.syspathinsert()
    return project


def test_a_crash_that_does_not_recur_is_a_failure(mine):
    options = ("--onnx-backend=mine:every_second", "--onnx-results=r", "--junitxml=junit.xml")
    mine.runpytest_inprocess(TS, *options).assert_outcomes(passed=1, failed=1)
    assert "again, in a fresh process: right" in (mine.path / "junit.xml").read_text()
    assert main(["report", "r"]) == 1


def test_a_known_error_may_not_become_a_crash_on_other_versions(mine):
    mine.makefile(".toml", known=ENTRY.format('recorded_with = [{ mine = "1" }]'))
    options = (TS, "--onnx-baseline=known.toml", "-k", "0]")
    assert mine.runpytest_inprocess(*options, "--onnx-backend=mine:sound").ret == 0
    assert mine.runpytest_inprocess(*options, "--onnx-backend=mine:aborts").ret == 1


@pytest.mark.parametrize("file", ["mine.py", "own_kernels.py", "test_mine.py"])
def test_stored_verdicts_count_only_for_the_same_code(mine, file):
    options = (TS, "--onnx-backend=mine:sound", "--onnx-results=r", "--onnx-resume")
    options += ("--onnx-no-isolation",)
    mine.runpytest_inprocess(*options).assert_outcomes(passed=2)
    stored = (mine.path / "r").read_bytes()
    mine.makepyfile(unrelated="")
    mine.runpytest_inprocess(*options).assert_outcomes(passed=2)
    with (mine.path / file).open("a") as source:
        source.write("\nbroken = True\n")
    result = mine.runpytest_inprocess(*options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"{file[:-3]} changed since it was written" in result.stdout.str()
    assert (mine.path / "r").read_bytes() == stored


def test_uses_does_not_hide_a_test_that_fails_on_its_way(project):
    project.makepyfile(
        test_mine="""
        import torch
        def test_fails_first(conform):
            conform(lambda x: x.roll(7, 0), torch.randn(3), isolate=False)
            conform(torch.tanh, torch.ones(1), isolate=False)
        def test_other(conform):
            conform(torch.sin, torch.ones(1), isolate=False)
        """
    )
    project.runpytest_inprocess(TS, "--onnx-uses=Tanh").assert_outcomes(failed=1, skipped=1)


def test_a_test_that_never_calls_conform_is_no_pass(mine):
    mine.makepyfile(test_idle="def test_idle(conform): pass")
    result = mine.runpytest_inprocess(TS, "--onnx-results=r", "--onnx-no-isolation")
    result.assert_outcomes(passed=2, skipped=1)
    assert results_in(mine.path / "r")["test_idle::test_idle"]["verdict"] == "skipped"


def test_an_exporter_whose_cases_are_all_left_out(mine):
    mine.makepyfile(test_late="class TestLate:\n exporter = 'mine:Late'\n def test(s, conform): 1")
    result = mine.runpytest_inprocess(TS, "--onnx-opset=13", "--onnx-no-isolation")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*every case of exporter Late was skipped*"])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("@oc.min_opset(21)\ndef test(conform): 1", pytest.ExitCode.USAGE_ERROR),
        ("def test(conform): pytest.skip('no weights here')", pytest.ExitCode.OK),
    ],
)
def test_only_a_test_itself_may_leave_nothing_to_check(project, body, status):
    project.makepyfile(f"import pytest, onnxconform as oc\n{body}\ndef test_plain(): pass")
    assert project.runpytest_inprocess(TS).ret == status


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run --exporter=torchscript --opset=7 -n1 -k test_scatter_reduce", "every case was skip"),
        ("run --backend=mine:takes_nothing -n1 -k TestNodes::test_log", "took no node of any"),
        ("corpus c --exporter=torchscript -n1 -k test_bernoulli_of_number", "no case was written"),
        ("fuzz --exporter=torchscript --programs=1 --shard=2/2", "no program could be run"),
    ],
)
def test_a_run_of_nothing(mine, capsys, command, cause):
    assert main(command.split()) == 2
    assert cause in "".join(capsys.readouterr())


def test_a_difference_from_a_run_that_was_cut_off(tmp_path, capsys):
    whole = write(tmp_path / "whole", record("a"), record("b"))
    cut = write(tmp_path / "cut", record("a"), planned=2)
    assert main(["diff", whole, whole]) == 0
    assert main(["diff", whole, cut]) == main(["diff", cut, whole]) == 1
    assert "the run was cut short" in capsys.readouterr().out
    assert main(["report", write(tmp_path / "skipped", record("a", "skipped"))]) == 1


def test_a_selection_of_nothing_leaves_the_results_as_they_were(mine):
    before = (results := mine.path / write(mine.path / "r", record("a"))).read_bytes()
    assert mine.runpytest_inprocess(TS, "--onnx-results=r", "-k", "typo").ret != 0
    assert results.read_bytes() == before


def test_a_worker_that_does_not_start_in_time_is_not_recorded(mine, monkeypatch):
    mine.makefile(".toml", known=ENTRY.format(""))
    monkeypatch.setattr(supervisor, "STARTUP_SECONDS", 0.001)
    result = mine.runpytest_inprocess(TS, "--onnx-record=known.toml", "-k", "0]")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*the check could not start: no answer after*"])
    assert (mine.path / "known.toml").read_text() == ENTRY.format("").strip()


def test_a_timeout_does_not_displace_an_explained_entry(mine):
    mine.makefile(".toml", known=ENTRY.format(""))
    options = ("--onnx-backend=mine:hangs", "--onnx-timeout=1", "-k", "0]")
    mine.runpytest_inprocess(TS, "--onnx-record=known.toml", *options)
    entries = Baseline.read(mine.path / "known.toml").entries_for("test_mine::test_tanh[0]")
    assert [entry.failure.verdict for entry in entries] == ["no_kernel", "timeout"]


def test_a_case_id_with_a_star_stands_for_itself(project):
    project.makepyfile(
        test_mine=r"""
        import pathlib, pytest, torch
        @pytest.mark.parametrize("op", ["*", "**", "+", r"\*"])
        def test_op(conform, op):
            shift = 7 if op in pathlib.Path("wrong").read_text().split() else 1
            conform(lambda x: x.roll(shift, 0), torch.randn(3), isolate=False, diagnose=False)
        """
    )
    for wrong, count in ((r"* \*", 2), ("**", 1)):
        (project.path / "wrong").write_text(wrong)
        project.runpytest_inprocess(TS, "--onnx-record=known.toml")
        result = project.runpytest_inprocess(TS, "--onnx-baseline=known.toml")
        result.assert_outcomes(xfailed=count, passed=4 - count)


def test_a_shipped_entry_that_passes_fails_only_a_strict_run(project, monkeypatch, capsys):
    monkeypatch.setattr("onnxconform.plugin.check_runner.run_task", lambda *_: Result(Verdict.PASS))
    monkeypatch.setattr(Baseline, "is_current", property(lambda _: True))  # Over a cached one.
    case = "test_narrow and negative_start_to_the_end"
    command = ["run", "--exporter=torchscript", "-n1", "--results=r", "-k", case]
    assert main(command) == 0
    assert "fixed: TestIndexing::test_narrow" in capsys.readouterr().out
    assert "stale" not in json.loads((project.path / "r").read_text().splitlines()[1])
    assert main([*command, "--strict"]) == 1
