"""A bundle's script and its replay fail while the fault is there, and pass once it is mended."""

import json
import pkgutil
import sys

import pytest
import torch
from commands import onnxconform, python, words_of
from torch import randn

import onnxconform as oc

GLUE = """
import faulthandler, onnx, onnxruntime
BROKEN = {}

def negate(model):
    for node in model.graph.node:
        node.op_type = "Neg" if BROKEN and node.op_type == "Tanh" else node.op_type
    return model

def by_files(source, destination): onnx.save(negate(onnx.load(source)), destination)

def raises(model):
    assert not BROKEN
    return model

def crashes(model):
    BROKEN and faulthandler._sigsegv()
    return model

def drops_an_input(model):
    if BROKEN:
        model.graph.node[0].input[1] = model.graph.input[0].name
        del model.graph.input[1]
    return model

def other_opset(model):
    model.opset_import[0].version -= BROKEN
    return model

def backend(request):
    session = onnxruntime.InferenceSession(negate(onnx.load(request.path)).SerializeToString())
    return lambda feeds: session.run(None, feeds)

def exporter(request):
    import onnxconform
    return negate(onnxconform.TorchScriptExporter()(request))
"""


@pytest.fixture
def mend(tmp_path, monkeypatch):
    """Writes the module `glue`, broken, in a folder whose name a script has to quote."""
    folder = tmp_path / ("my code's" if sys.platform == "win32" else "my \"code's")
    folder.mkdir()
    (folder / "glue.py").write_text(GLUE.format(True))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(folder)
    yield lambda: (folder / "glue.py").write_text(GLUE.format(False))
    sys.modules.pop("glue", None)


def bundle_of(folder, **options):
    options = {"exporter": "torchscript", "artifacts": folder / "out"} | options
    return oc.check(lambda a, b: (a - b).tanh(), (randn(3), randn(3)), **options).bundle


def script(bundle, without=""):
    done = python(bundle / "repro.py", cwd=bundle.parent, without=without)
    assert "ModuleNotFoundError" not in done.stderr
    return done.returncode


@pytest.mark.parametrize("name", ["negate", "by_files", "raises", "drops_an_input", "other_opset"])
def test_a_pass(tmp_path, mend, name):
    bundle = bundle_of(tmp_path, passes=[f"glue:{name}"])
    replay = words_of(json.loads((bundle / "meta.json").read_text())["command"])[1:]
    without = "torch" if name == "other_opset" else "torch onnxconform"
    for status in (1, 0):
        assert script(bundle, without) == status
        assert onnxconform(*replay, cwd=".", without="torch").returncode == status
        mend()


def test_a_crash_of_a_pass(tmp_path, mend):
    bundle = bundle_of(tmp_path, passes=["glue:crashes"], isolate=True)
    for status in (1, 0):
        assert script(bundle) == status
        mend()


def test_replay_runs_no_pass_on_a_bundles_word(tmp_path, mend):
    bundle = bundle_of(tmp_path, passes=["glue:negate"])
    mend()
    done = onnxconform("replay", bundle, cwd=".")
    assert (done.returncode, "name it with --pass" in done.stdout) == (1, True)


@pytest.mark.parametrize("part", ["backend", "exporter", "lambda"])
def test_a_backend_an_exporter_and_a_pass_that_cannot_be_imported(tmp_path, mend, part):
    import glue

    negate = glue.negate
    options = (
        {"passes": lambda model: negate(model)} if part == "lambda" else {part: f"glue:{part}"}
    )
    bundle = bundle_of(tmp_path, **options)
    for status in (1, 0):
        assert script(bundle, "" if part == "exporter" else "torch onnxconform") == status
        mend()


def test_a_fault_of_torchs_exporter_needs_torch_alone(tmp_path):
    model = torch.nn.Linear(2, 2)
    branching = lambda x: model(x) if x.sum() > 0 else x  # noqa: E731
    bundle = oc.check(branching, torch.ones(2), exporter="torchscript", artifacts=tmp_path).bundle
    done = python(bundle / "repro.py", cwd=tmp_path, without="onnxconform")
    assert (done.returncode, "Mismatched elements: 2 / 2" in done.stderr) == (1, True)
    # With the failing input as the example, the export is right.
    text = (bundle / "repro.py").read_text().replace("    example,", "    failing,")
    (bundle / "repro.py").write_text(text)
    assert script(bundle, "onnxconform") == 0


def test_an_export_that_raises_has_a_script_though_it_has_no_graph(tmp_path):
    bundle = oc.check(
        torch.digamma, torch.rand(2), exporter="torchscript", artifacts=tmp_path
    ).bundle
    done = python(bundle / "repro.py", cwd=tmp_path, without="onnxconform")
    assert (done.returncode, "aten::digamma" in done.stderr) == (1, True)


TESTS = """
import pathlib, pytest, torch, onnxconform as oc

def test_random(conform):
    [values] = conform.draw(torch.rand_like, torch.zeros(1000))
    assert values.mean() > float(pathlib.Path("least").read_text())

def test_expected_failure(conform):
    with pytest.raises(oc.ConformanceError):
        conform(torch.digamma, torch.rand(3))
"""


def test_a_failed_assertion_leaves_a_bundle_and_a_passing_test_none(project):
    project.makepyfile(test_mine=TESTS)
    (project.path / "least").write_text("0.9")
    result = project.runpytest_inprocess("--onnx-exporter=torchscript", "--onnx-artifacts=out")
    result.assert_outcomes(passed=1, failed=1)
    [bundle] = (project.path / "out").iterdir()
    assert f"bundle: {bundle}" in result.outlines
    assert (bundle / "model.onnx").exists()
    assert "run " in onnxconform("replay", bundle, cwd=project.path).stderr
    assert script(bundle) == 1
    (project.path / "least").write_text("0.1")
    assert script(bundle) == 0


@pytest.mark.parametrize("backend", ["reference", "openvino", "onnxruntime.backend"])
def test_each_kind_of_backend(tmp_path, mend, backend):
    if backend == "openvino":
        pytest.importorskip("openvino")
    bundle = bundle_of(tmp_path, passes=["glue:negate"], backend=backend)
    for status in (1, 0):
        assert script(bundle, "torch onnxconform") == status
        mend()


@pytest.mark.parametrize(
    "name",
    [
        *(f"pytorch.pickling:{name}" for name in ("_operator", "_load_scripted", "_load_function")),
        *(f"pytorch.pickling:{name}" for name in ("_empty_module", "_transformers_model")),
        "pytorch.annotations:annotate",
        "exporters.dynamo:DynamoExporter",
        "exporters.torchscript:TorchScriptExporter",
        "backends.onnxruntime:OnnxRuntime",
        "core.accuracy:Accuracy",
    ],
)
def test_what_the_pickles_in_stored_bundles_name_is_still_there(name):
    assert callable(pkgutil.resolve_name(f"onnxconform.{name}"))
