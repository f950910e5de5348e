import json
import shlex
import sys

import onnx
import pytest
from wording import without_coverage

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.cli.builders import build

MINE = """
import faulthandler, os, time
import torch

def export(request):
    case = os.environ["PYTEST_CURRENT_TEST"]
    if "open_start" in case:
        faulthandler._sigsegv()
    if "open_stop" in case:
        time.sleep(3600)
    path = request.scratch / "model.onnx"
    torch.onnx.export(request.model, request.args, path, dynamo=False,
                      opset_version=request.opset_version, input_names=request.input_names)
    return path
"""
MODELS = """
import torch

def sound():
    return torch.nn.Linear(3, 2), torch.randn(2, 3)

def rolled():
    return {"model": lambda x: x.roll(7, 0), "args": torch.randn(3), "isolate": False}

def with_axes():
    model, x = sound()
    return {"model": model, "args": x, "dynamic_axes": {"input": [0]}, "isolate": False}

def nothing():
    pass
"""
NAMED = """
import onnxconform as oc

class Edge(oc.TorchScriptExporter):
    name = "edge"
"""
TALKATIVE = """
import onnx.reference

def load(request):
    operator = request.model.graph.node[0].op_type
    if operator == "Log":
        print("loading", operator)
        breakpoint()
    return lambda feeds: onnx.reference.ReferenceEvaluator(request.model).run(None, feeds)
"""
NODES = """
import broken
from onnxconform import suite

class TestMine(suite.TestNodes):
    backend = broken.backend_with_sigmoid_for_tanh
    opsets = (11,)
"""


def onnxconform(pytester, *arguments):
    # -P keeps the current folder off the path, as it is for the installed command.
    return pytester.run(sys.executable, "-P", "-m", "onnxconform", *arguments)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_users_function_runs_the_suite_through_a_crash_and_a_hang(pytester, workers):
    pytester.makepyfile(mine=MINE)
    options = ["--exporter", "mine:export", "-n", workers]
    options += ["-k", "TestIndexing and test_slice", "--timeout", "8"]
    result = onnxconform(pytester, "run", *options, "--results", "r.jsonl")
    assert result.ret == 1
    _, *lines = map(json.loads, (pytester.path / "r.jsonl").read_text().splitlines())
    assert len(lines) == 18
    assert {line["case"]: line["verdict"] for line in lines if line["verdict"] != "pass"} == {
        "TestIndexing::test_slice[open_start]": "crash",
        "TestIndexing::test_slice[open_stop]": "timeout",
    }


def test_pytests_own_options_reach_it(pytester):
    options = ["run", "--exporter=torchscript", "--opset=17", "--no-baseline", "-k", "test_narrow"]
    first = onnxconform(pytester, *options, "-p", "no:xdist", "-W", "error").parseoutcomes()
    again = onnxconform(pytester, *options, "--lf", "-n1").parseoutcomes()
    assert first["passed"]
    assert first["failed"] == again["failed"] == 1
    assert "passed" not in again


def test_the_command_in_a_bundle_repeats_the_failure(pytester):
    options = ["--exporter=torchscript", "--opset=17", "--no-baseline", "--artifacts=out", "-n1"]
    assert onnxconform(pytester, "run", *options, "-k", "test_narrow and to_the_end").ret == 1
    [meta] = pytester.path.glob("out/*/meta.json")
    command = shlex.split(json.loads(meta.read_text())["command"])
    pytester.run(sys.executable, "-m", *command).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --exporter dynamic", "did you mean 'dynamo'"),
        ("run --exporter nowhere:export", "No module named 'nowhere'"),
        ("run --backend referee", "did you mean 'reference'"),
        ("run --provider cudo", "did you mean 'cuda'"),
        ("run --opset 99", "the nearest that onnx defines"),
        ("run --opset new", "unknown opset 'new'"),
        ("run --exporter dynamo --opset 9", "dynamo has 17-25"),
        ("run --initializers input", "did you mean 'inputs'"),
        ("run --timeout soon", "timeout must be"),
        ("run --baseline missing.toml", "does not exist; to write it"),
        ("run --baseline broken.toml", "line 2"),
        ("run --record broken.toml", "line 2"),
        ("run --results broken.toml", "is not a results file"),
        ("run --exportr dynamo", "did you mean '--exporter'"),
        ("run -n many", "-n"),
        ("check models.py:soud", "did you mean 'sound'"),
        ("check missing.py:build", "cannot import"),
        ("check models.py:nothing", "must return (model, args)"),
        ("check models.py:sound --opsett 9", "did you mean '--opset'"),
        ("check model.onnx", "use `onnxconform verify MODEL.onnx models.py:build`"),
        ("verify models.py:sound model.onnx", "model.onnx is an ONNX file, where a function"),
        ("verify broken.toml models.py:sound", "broken.toml is not an ONNX model"),
        ("verify missing.onnx models.py:sound", "No such file"),
        ("verify model.onnx models.py:sound --opset 17", "--opset is for exporting"),
        ("compare broken.toml broken.toml", "broken.toml is not an ONNX model"),
        ("compare . .", "is a folder"),
        ("compare a.onnx b.onnx --rtol -1", "rtol must be"),
        ("compare a.onnx b.onnx --input x.npz", "did you mean '--inputs'"),
        ("replay missing", "not a folder"),
        ("replay .", "has no model.onnx"),
        ("rum", "invalid choice"),
    ],
)
def test_bad_input_is_one_line_and_status_2(project, capfd, arguments, words):
    project.makepyfile(models=MODELS)
    broken = project.makefile(".toml", broken="format = 1\nknown = ")
    assert main(arguments.split()) == 2
    output = capfd.readouterr()
    [line] = (output.out + output.err).strip().splitlines()
    assert words in line
    assert broken.read_text() == "format = 1\nknown ="


def test_a_selection_of_nothing_is_a_usage_error_whatever_the_folder_holds(pytester):
    pytester.makepyfile(**{"conftest": "raise SystemExit(9)", "tests/conftest": "import nowhere"})
    result = onnxconform(pytester, "run", "--exporter=torchscript", "-n1", "-k", "no_such_case")
    assert result.ret == 2
    assert result.errlines == ["onnxconform: the selection leaves no case to run"]


def test_check_prints_a_row_for_each_target(project, capsys):
    project.makepyfile(models=MODELS)
    assert main(["check", "models.py:sound", "--exporter=torchscript", "--opset=9,17"]) == 0
    assert main(["check", "models.py:rolled", "--opset=18", "--artifacts=out"]) == 1
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "torchscript-opset9 *| pass*",
            "torchscript-opset17 *| pass*",
            "torchscript-opset18 *| mismatch *| exporter *| out: 3 of 3 values differ",
            "dynamo-opset18 *| *",
        ]
    )
    assert list(project.path.glob("out/*torchscript-opset18/model.onnx"))


def test_verify_takes_the_builder_that_check_does(project, capsys):
    project.makepyfile(models=MODELS)
    model, args, _, options = build("models.py:with_axes")
    onnx.save(oc.run_model_test(model, args, exporter="torchscript", **options).model, "m.onnx")
    assert main(["verify", "m.onnx", "models.py:with_axes", "--backend=onnxruntime,reference"]) == 0
    assert without_coverage(capsys.readouterr().out).splitlines() == [
        *("== onnxruntime", "pass", "== reference", "pass"),
        "note: the builder's dynamic_axes cannot apply to a file, and went unused",
    ]
    other_weights = ["verify", "m.onnx", "models.py:sound", "--artifacts=out"]
    assert main(other_weights) == 1
    assert capsys.readouterr().out.startswith("mismatch (blame: exporter): out: ")
    meta = json.loads((project.path / "out" / "m" / "meta.json").read_text())
    assert shlex.split(meta["command"]) == ["onnxconform", *other_weights]


def test_a_run_ends_with_case_ids_that_select_those_cases(pytester):
    pytester.makepyfile(mine=NAMED)
    case = "TestIndexing::test_narrow[negative_start_to_the_end]"
    result = onnxconform(
        pytester, "run", "--exporter=mine:Edge", "--no-baseline", "-n1", "-k", case
    )
    result.stdout.fnmatch_lines(["* / 1 selected", "New failures:"])
    [line] = (line for line in result.outlines if " 1 x mismatch (blame: exporter): " in line)
    assert line.endswith(f"; as in {case} on edge-opset20")
    [repeat] = (line for line in result.outlines if line.startswith("repeat: "))
    pytester.run(sys.executable, "-m", *shlex.split(repeat)[1:]).assert_outcomes(failed=1)


def test_without_isolation_a_backend_can_print_and_stop_in_the_debugger(pytester):
    pytester.makepyfile(mine=TALKATIVE)
    command = ["run", "--backend=mine:load", "--no-isolation", "-s", "-k", "TestNodes::test_log"]
    result = pytester.run(sys.executable, "-m", "onnxconform", *command, stdin=b"p 6 * 7\nc\n")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*loading Log", "*(Pdb) 42"])


def test_a_wrong_single_node_is_the_runtimes_fault_though_the_reference_errs_alike(project):
    project.makepyfile(test_mine=NODES)
    result = project.runpytest_inprocess("-k", "TestNodes::test_softmax[first]")
    result.stdout.fnmatch_lines(["mismatch (blame: runtime)*", "*reference: wrong in the same way"])


def test_check_takes_a_file_in_a_package_and_keyword_arguments(project):
    project.makepyfile(
        **{
            "zoo/__init__": "",
            "zoo/nets": "def scaled(x, *, by): return x * by",
            "zoo/builds": """
                import torch
                from .nets import scaled
                def build(): return scaled, torch.ones(2), {"by": torch.ones(2)}
            """,
        }
    )
    assert main(["check", "zoo/builds.py:build", "--exporter=torchscript"]) == 0


SCALED = """
import onnx, torch

def build():
    return {"model": lambda x, mask: x * 2 + mask, "args": (torch.ones(4), torch.ones(4))}

def off_by_a_hundredth(model):
    [two] = (node for node in model.graph.node if node.op_type == "Constant")
    two.attribute[0].t.CopyFrom(onnx.helper.make_tensor("", 1, [], [2.02]))
    return model
"""


@pytest.mark.parametrize(
    ("flags", "status", "shown"),
    [
        ([], 1, "evidence:"),
        (["--no-diagnose"], 1, "blame: unknown"),
        (["--rtol=0.05", "--no-probe"], 0, "pass"),
        (["--atol=0.05", "--no-probe"], 0, "pass"),
        (["--accept=sqnr_db=30", "--no-probe"], 0, "pass"),
        (["--accept=sqnr_db=60"], 1, "sqnr_db"),
        (["--where=maks"], 2, "did you mean 'mask'"),
        (["--rtol=tight"], 2, "cannot read --rtol 'tight'; write it as a number"),
    ],
)
def test_check_takes_the_flags_of_verify(project, capsys, flags, status, shown):
    project.makepyfile(scaled=SCALED)
    target = ["--exporter=torchscript", "--pass=scaled.py:off_by_a_hundredth", "--no-isolation"]
    assert main(["check", "scaled.py:build", *target, *flags]) == status
    assert shown in "".join(capsys.readouterr())


def test_an_empty_folder_or_limit_is_none(project):
    project.makepyfile(scaled=SCALED)
    target = ["--exporter=torchscript", "--pass=scaled.py:off_by_a_hundredth", "--no-isolation"]
    assert main(["check", "scaled.py:build", *target, "--artifacts=", "--timeout="]) == 1
    assert not list(project.path.rglob("meta.json"))
