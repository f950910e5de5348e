"""Real plugin providers and a real library of custom operators: see `tox -e plugins`."""

import importlib
import json

import numpy as np
import onnx
import pytest
import torch
from commands import onnxconform, python, results_in
from torch import nn, randn

import onnxconform as oc
from onnxconform.backends.request import OPENVINO

pytestmark = pytest.mark.extended

QNN = "QNNExecutionProvider"
BACKEND = """
import onnxconform as oc, onnxruntime_qnn
qnn = oc.OnnxRuntime(provider_options={"%s": {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}})
"""
QUICK = {"exporter": "torchscript", "probe": False}


@pytest.fixture(params=[QNN, OPENVINO])
def provider(request):
    if request.param == QNN:
        return QNN, {"backend_path": importlib.import_module("onnxruntime_qnn").get_qnn_htp_path()}
    try:
        oc.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [randn(2)], providers="openvino")
    except oc.UsageError as error:
        if "supports no device" not in str(error):
            raise
        pytest.skip("the OpenVINO plugin needs an Intel processor")
    return OPENVINO, {"device_type": "CPU"}


def test_a_plugin_runs_the_model(provider):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU())
    result = oc.check(model, randn(1, 2, 5, 5), providers=provider, **QUICK)
    assert (result.verdict, result.notes) == ("pass", ())
    mixed = oc.check(lambda x: model(x).det(), randn(1, 2, 4, 4), providers=provider, **QUICK)
    assert mixed.notes == (f"nodes that fell back from {provider[0]} to the CPU: 1 Det",)


def test_a_model_left_wholly_to_the_cpu_is_no_pass(provider):
    assert oc.check(torch.det, randn(3, 3), providers=provider, **QUICK).verdict == "no_kernel"
    assert oc.check(torch.det, randn(3, 3), providers=[provider, "cpu"], **QUICK).ok


def test_a_device_that_is_not_there(provider):
    name, options = provider
    with pytest.raises(oc.UsageError, match="has no NPU 0; it has CPU"):
        oc.check(nn.ReLU(), randn(3), providers=(name, options | {"device_type": "NPU"}), **QUICK)


def test_a_plugin_that_does_not_start():
    with pytest.raises(oc.UsageError, match=r"did not start.*backend path"):
        oc.check(nn.ReLU(), randn(3), providers=QNN, **QUICK)


def test_a_plugin_by_its_library():
    package = importlib.import_module("onnxruntime_qnn")
    backend = oc.OnnxRuntime(provider_libraries={"Mine": package.get_library_path()})
    provider = "Mine", {"backend_path": package.get_qnn_htp_path()}
    assert oc.check(
        nn.ReLU(), randn(3), backend=backend, providers=provider, isolate=True, **QUICK
    ).ok


def test_the_script_of_a_bundle_runs_on_the_plugin(tmp_path):
    options = {"backend_path": importlib.import_module("onnxruntime_qnn").get_qnn_htp_path()}
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (float[3] y) { y = %s(x) }'
    models = (onnx.parser.parse_model(text % operator) for operator in ("Relu", "Abs"))
    result = oc.compare(
        *models, np.float32([1, -2, 3]), providers=(QNN, options), artifacts=tmp_path
    )
    done = python(result.bundle / "repro.py", cwd=tmp_path, without="onnxconform torch")
    assert "Not equal to tolerance" in done.stderr


def test_cases_that_never_reach_the_provider_are_not_tested(tmp_path):
    (tmp_path / "mine.py").write_text(BACKEND % QNN)
    target = ["--exporter=torchscript", "--backend=mine:qnn", f"--provider={QNN}"]
    cases = ["-k", "test_square_matrix[det] or test_greater_of_equal_values"]
    done = onnxconform("run", *target, *cases, "--results=r", "--artifacts=a", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    untested = [x for x in results_in(tmp_path / "r").values() if x["verdict"] == "skipped"]
    assert f"not tested: {QNN} takes none of the nodes: 1 Det" in json.dumps(untested)
    assert f"{len(untested)} cases were not tested on {QNN}" in done.stdout
    assert not (tmp_path / "a").exists()
    report = onnxconform("report", "r", cwd=tmp_path)
    assert (report.returncode, f"{len(untested)} not tested" in report.stdout) == (0, True)

    test = "import torch\ndef test_mine(conform): conform(torch.det, torch.eye(2))"
    (tmp_path / "test_mine.py").write_text(test)
    own = python("pytest", *(flag.replace("--", "--onnx-") for flag in target), cwd=tmp_path)
    assert (own.returncode, "no_kernel" in own.stdout) == (1, True)


def test_a_library_of_custom_operators():
    library = importlib.import_module("onnxruntime_extensions").get_library_path()
    header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.contrib": 1]>'
    text = header + "g (float[3] x) => (float[3] neg, float[3] pos) { %s }"
    custom = onnx.parser.parse_model(text % "neg, pos = ai.onnx.contrib.NegPos(x)")
    plain = onnx.parser.parse_model(text % "pos = Relu(x)  neg = Sub(x, pos)")
    inputs = {"x": np.float32([1, -2, 3])}
    assert oc.compare(plain, custom, inputs).verdict == "no_kernel"
    assert oc.compare(
        plain, custom, inputs, backend=oc.OnnxRuntime(custom_op_libraries=[library])
    ).ok
