"""Most of these need another build of onnxruntime: see `tox -e ort-gpu,ort-openvino`."""

import os

import onnxruntime
import pytest
import torch
from commands import onnxconform, python
from torch import nn, randn

import onnxconform as oc
from onnxconform.backends.request import CPU, CUDA, OPENVINO, parse_providers

AVAILABLE = onnxruntime.get_available_providers()
HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))) or torch.cuda.is_available()
with_openvino = pytest.mark.skipif(OPENVINO not in AVAILABLE, reason="needs onnxruntime-openvino")
with_cuda = pytest.mark.skipif(CUDA not in AVAILABLE or not HAS_GPU, reason="needs a GPU")
with_idle_cuda = pytest.mark.skipif(
    CUDA not in AVAILABLE or HAS_GPU, reason="needs onnxruntime-gpu and no GPU"
)
ASKING = """
import onnx, onnxconform as oc
from onnxconform.core.packages import version_of
print(version_of("onnxruntime"))
try:
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    oc.run_node(node, [1.0], providers="CANNExecutionProvider")
except oc.UsageError as error:
    print(error)
"""


def check(model, x, providers, **options):
    options |= {"exporter": "torchscript", "opset_version": 17}
    return oc.check(model, x, providers=providers, **options)


def test_the_environment_has_the_build_that_it_is_for():
    assert os.environ.get("EXPECTED_PROVIDER", CPU) in AVAILABLE


def test_tf32_is_off_unless_asked_for():
    assert parse_providers(["CUDA", "cpu"]) == ((CUDA, {"use_tf32": "0"}), (CPU, {}))
    assert parse_providers(("cuda", {"use_tf32": "1"})) == ((CUDA, {"use_tf32": "1"}),)


@with_idle_cuda
@pytest.mark.parametrize("providers", ["cuda", ["cuda", "cpu"]])
def test_a_provider_that_falls_back_is_a_usage_error(providers):
    with pytest.raises(oc.UsageError, match="CUDAExecutionProvider is installed but did not start"):
        check(torch.relu, randn(3), providers)


@with_idle_cuda
def test_so_it_is_through_the_onnx_backend_api():
    with pytest.raises(oc.UsageError, match="did not start"):
        check(torch.relu, randn(3), "cuda", backend="onnxruntime.backend")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_pytest_run_refuses_it_once_before_any_test(pytester):
    pytester.makepyfile("def test_a(conform): pass\ndef test_b(conform): pass")
    result = pytester.runpytest_subprocess("--onnx-provider=cuda", "-n2")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert (result.stdout.str() + result.stderr.str()).count(f"provider {CUDA}") == 1
    result.stdout.no_fnmatch_line("*passed*")


def test_use_gpu_runs_wherever_it_can():
    case = oc.TestCase()
    assert case.run_test(torch.relu, randn(3), use_gpu=True, exporter="torchscript").ok


@with_openvino
def test_a_second_provider_really_runs():
    result = check(nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU()), randn(1, 2, 5, 5), "openvino")
    assert (result.verdict, result.notes) == ("pass", ())


@with_openvino
def test_nodes_left_to_the_cpu_are_noted():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU())
    result = check(lambda x: model(x).det(), randn(1, 2, 5, 5), "openvino")
    assert result.ok
    assert result.notes == (f"nodes that fell back from {OPENVINO} to the CPU: 1 Det",)


@with_openvino
def test_a_model_left_wholly_to_the_cpu_is_no_pass():
    assert check(torch.det, randn(3, 3), "openvino").verdict == "no_kernel"
    assert check(torch.det, randn(3, 3), ["openvino", "cpu"]).ok


@with_openvino
def test_a_case_left_wholly_to_the_cpu_is_not_tested(tmp_path):
    options = ["--exporter=torchscript", "--provider=openvino", "-k", "test_square_matrix[det]"]
    done = onnxconform("run", *options, cwd=tmp_path)
    assert done.returncode == 0
    assert "cases were not tested on openvino" in done.stdout


@pytest.mark.parametrize("live", ["onnxruntime", "onnxruntime-gpu"])
def test_builds_that_have_overwritten_each_other(tmp_path, live):
    versions = {"onnxruntime": "1.30.0", "onnxruntime-gpu": "1.29.0"}
    for name, version in versions.items():
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "onnxruntime" / "capi").mkdir(parents=True)
    (tmp_path / "onnxruntime/capi/build_and_package_info.py").write_text(f"package_name = {live!r}")
    (tmp_path / "ask.py").write_text(ASKING)
    version, message = python("ask.py", cwd=tmp_path).stdout.splitlines()
    assert version == versions[live]
    assert f"{live} {version} has overwritten" in message
    assert "pip uninstall -y onnxruntime-gpu " in message
    assert message.endswith(" onnxruntime && pip install onnxruntime-gpu==1.29.0")


@with_cuda
def test_eager_on_a_gpu_is_as_exact_as_float32():
    model, x = nn.Conv2d(64, 64, 3).cuda(), randn(8, 64, 32, 32).cuda()
    assert check(model, x, "cpu", rtol=1e-4, atol=1e-4).ok


@with_cuda
def test_cuda_is_as_exact_as_float32():
    result = check(nn.Linear(1024, 1024), randn(64, 1024), "cuda")
    assert result.ok
    assert not any("fell back" in note for note in result.notes)
