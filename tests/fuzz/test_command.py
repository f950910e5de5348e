import itertools
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from onnxconform.cli import main
from onnxconform.results.journal import ResultsFile

PLANTED = Path(__file__).parents[2] / "benchmarks" / "planted.py"
MINE = """
import faulthandler, onnx, os
import onnxconform as oc

def is_mended():
    return os.path.exists(os.path.join(os.path.dirname(__file__), "mended"))

def has(model, operator):
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.value_info, *graph.output)
    floats = {x.name for x in values if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    nodes = [x for x in model.graph.node if x.op_type == operator and x.output[0] in floats]
    return [] if is_mended() else nodes

def optimize(model):
    for node in has(model, "Sub"):
        node.op_type = "Add"
    return model

def crash(model):
    return faulthandler._sigsegv() if has(model, "MatMul") else model

def crash_once(model):
    if not os.path.exists("crashed"):
        open("crashed", "w").close()
        faulthandler._sigsegv()
    raise ValueError("no")

def hang(model):
    while has(model, "Sub"):
        pass
    return model

def decline(request):
    raise oc.Unsupported("not today")

class Late(oc.TorchScriptExporter):
    def __call__(self, request):
        return super().__call__(request.replace(opset_version=20 if is_mended() else 19))
"""
FUZZ = ["fuzz", "--exporter=torchscript", "--programs=60", "-n=1", "--results=results.jsonl"]
WRONG_SUB = "Fuzz::values[Sub]"


@pytest.fixture(autouse=True)
def mine(project):
    project.makepyfile(mine=MINE)
    return project.path


def findings(path="results.jsonl"):
    return {r.case: r for r in ResultsFile.read_all(Path(path))[0].records if r.failed}


def script_status(script, cwd):
    return subprocess.run([sys.executable, script], cwd=cwd, capture_output=True).returncode


def test_planted_pairs_are_found_once_each_and_shrunk(monkeypatch):
    planted = runpy.run_path(str(PLANTED))
    common = ["Div", "MatMul", "Reshape", "Transpose", "Clip"]
    pairs = [pair for pair in itertools.product(common, repeat=2) if pair[0] != pair[1]]
    pairs += [("Div", "Div"), ("MatMul", "MatMul")]
    monkeypatch.setenv(planted["PAIRS"], planted["written"](pairs))
    assert main([*FUZZ, "--programs=400", "-n=2", f"--pass={PLANTED}:plant"]) == 1
    # One statement may have several pairs, but its smallest graph has one.
    scripts = Path("onnxconform-findings").glob("*/graph.py")
    texts = [re.search(r'GRAPH = """(.*?)"""', x.read_text(), re.S)[1] for x in scripts]
    models = map(planted["plant"], map(onnx.parser.parse_model, texts))
    found = list(map(planted["planted_in"], models))
    assert len(found) == len(findings())
    assert all(len(faults) == 1 for faults in found)
    assert len(set.union(*found)) == len(found) >= len(pairs) // 4
    lengths = sorted(
        r.message.partition("program is\n")[2].count(" = ") for r in findings().values()
    )
    assert lengths[len(lengths) // 2] <= 3


def test_a_finding_from_its_discovery_to_its_end(mine, project, capsys, tmp_path):
    fuzz = [*FUZZ, "--uses=aten.sub", "--programs=10", "--pass=mine:optimize"]
    assert main(fuzz) == 1
    assert list(findings()) == [WRONG_SUB]
    record = findings()[WRONG_SUB]
    assert (record.blame, record.known) == ("optimizer", False)
    assert f"found {WRONG_SUB}" in capsys.readouterr().out
    assert main(["report", "results.jsonl", "--markdown=report.md"]) == 1
    assert WRONG_SUB in Path("report.md").read_text()

    [bundle] = Path("onnxconform-findings").resolve().iterdir()
    script = bundle / "repro.py"
    assert "onnxconform" not in re.sub("sys.path.*", "", script.read_text())
    assert script_status(script, tmp_path) == 1
    assert main(["replay", str(bundle)]) == 1
    [test] = re.findall(r"```python\n(.*?)```", (bundle / "report.md").read_text(), re.S)
    pasted = project.makepyfile(test_pasted=test)
    project.runpytest_inprocess(pasted).assert_outcomes(failed=1)

    assert main([*fuzz, "--record=known.toml"]) == 0
    assert main([*fuzz, "--baseline=known.toml", "--seed=5", "--artifacts=later"]) == 0
    assert findings()[WRONG_SUB].known
    assert "0 new findings; 1 known fault" in capsys.readouterr().out
    assert not Path("later").exists()
    assert main(["report", "results.jsonl"]) == 0

    (mine / "mended").touch()
    assert script_status(script, tmp_path) == 0
    project.runpytest_inprocess(pasted).assert_outcomes(passed=1)


def test_the_findings_do_not_depend_on_the_workers_or_on_a_baseline(capsys):
    def scripts(*options):
        folder = Path("".join(options))
        assert main([*FUZZ, "--no-baseline", f"--artifacts={folder}", *options]) == 1
        return {path.parent.name: path.read_text() for path in folder.glob("*/repro.py")}

    assert scripts("-n=1") == scripts("-n=3") != {}
    listed = re.findall(r"^== Fuzz::(\w+)", capsys.readouterr().out.split("seed 0")[1], re.M)
    is_silent = [symptom in ("values", "shape", "dtype") for symptom in listed]
    assert is_silent == sorted(is_silent, reverse=True)


def test_shards_run_other_programs_and_report_misses_one(capsys):
    for shard in (1, 2):
        main([*FUZZ, "--programs=21", f"--shard={shard}/2", f"--results=all/{shard}.jsonl"])
    counts = re.findall(r"(\d+) programs and .*\n.*\n.* (\d+) pairs", capsys.readouterr().out)
    assert [programs for programs, _ in counts] == ["11", "10"]
    assert counts[0][1] != counts[1][1]
    main(["report", "all"])
    assert "missing" not in capsys.readouterr().out
    assert main(["report", "all/1.jsonl"]) == 1
    assert "shard 2/2 is missing" in capsys.readouterr().out


def test_a_crash_is_shrunk_and_the_run_goes_on(mine, capsys):
    assert main([*FUZZ, "--uses=aten.bmm", "--programs=3", "--pass=mine:crash"]) == 1
    assert list(findings()) == ["Fuzz::crash[MatMul]"]
    assert "3 programs" in capsys.readouterr().out
    [script] = Path("onnxconform-findings").glob("*/repro.py")
    assert script_status(script, mine) == 1
    (mine / "mended").touch()
    assert script_status(script, mine) == 0


def test_a_crash_that_does_not_recur_is_a_failure_beside_other_findings(capsys):
    assert main([*FUZZ, "--programs=4", "--pass=mine:crash_once"]) == 1
    assert [record.verdict for record in findings().values()] == ["export_error", "crash"]
    assert "did not happen again: the process was killed by SIGSEGV" in capsys.readouterr().out


def test_a_hang_is_a_finding_and_the_run_goes_on(capsys):
    assert main([*FUZZ, "--programs=6", "--uses=aten.sub", "--pass=mine:hang", "--timeout=2"]) == 1
    assert list(findings()) == ["Fuzz::timeout[Sub]"]
    assert "6 programs" in capsys.readouterr().out


def test_an_exporter_of_ones_own_has_a_script_too(mine, tmp_path):
    assert (
        main(["fuzz", "--exporter=mine.py:Late", "--programs=6", "-n=1", "--results=results.jsonl"])
        == 1
    )
    ignored = [case for case in findings() if "ignored_request" in case]
    assert ignored == ["Fuzz::ignored_request[<any>]"]
    [script] = Path("onnxconform-findings").resolve().glob("*ignored*/repro.py")
    assert script_status(script, tmp_path) == 1
    (mine / "mended").touch()
    assert script_status(script, tmp_path) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_an_interrupt_loses_no_finding(ending):
    options = ["--exporter=torchscript", "--minutes=5", "-n=1", "--pass=mine:optimize"]
    options += ["--results=results.jsonl", "--record=known.toml"]
    command = [sys.executable, "-m", "onnxconform", "fuzz", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith(f"found {WRONG_SUB}") for line in process.stdout)
        os.kill(process.pid, getattr(signal, ending))
        rest = process.stdout.read()
    assert WRONG_SUB in findings()
    [meta] = Path("onnxconform-findings").glob("*Sub*/meta.json")
    assert "repro.py" in json.loads(meta.read_text())["files"]
    if ending == "SIGINT":
        assert process.returncode == 130
        assert f"== {WRONG_SUB}" in rest
        assert WRONG_SUB in Path("known.toml").read_text()


def test_a_target_that_runs_nothing_is_no_success(capsys):
    assert main(["fuzz", "--exporter=mine:decline", "--programs=5", "-n=1"]) == 2
    assert "no program could be run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--programs=0"], "--programs takes a whole number"),
        (["--minutes=nan"], "--minutes takes a number"),
        (["--minutes=1", "--programs=1"], "not allowed with"),
        (["--sed=1"], "did you mean '--seed'"),
        (["-n=many"], "-n takes a number"),
        (["--shard=3/2"], "unknown shard"),
        (["--artifacts=mine.py"], "is not a folder"),
        (["--results=mine.py"], "is not a results file"),
        (["--baseline=absent.toml"], "absent.toml does not exist"),
        (["--pass=mine:absent"], "cannot import"),
    ],
)
def test_a_mistake_is_one_line(capsys, options, words):
    assert main(["fuzz", *options]) == 2
    assert words in capsys.readouterr().err
    assert Path("mine.py").read_text().strip() == MINE.strip()
