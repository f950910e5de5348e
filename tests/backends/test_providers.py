"""Most of these need another build of onnxruntime: see `tox -e ort-gpu,ort-openvino`."""

import os

import onnxruntime
import pytest
import torch
from torch import nn, randn

import onnxconform as oc
from onnxconform.backends.providers import CPU, CUDA, OPENVINO, parse_providers

AVAILABLE = onnxruntime.get_available_providers()
HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))) or torch.cuda.is_available()
with_openvino = pytest.mark.skipif(OPENVINO not in AVAILABLE, reason="needs onnxruntime-openvino")
with_cuda = pytest.mark.skipif(CUDA not in AVAILABLE or not HAS_GPU, reason="needs a GPU")
with_idle_cuda = pytest.mark.skipif(
    CUDA not in AVAILABLE or HAS_GPU, reason="needs onnxruntime-gpu and no GPU"
)


def check(model, x, providers):
    return oc.check(model, x, exporter="torchscript", opset_version=17, providers=providers)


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


@with_cuda
def test_cuda_is_as_exact_as_float32():
    result = check(nn.Linear(1024, 1024), randn(64, 1024), "cuda")
    assert result.ok
    assert not any("fell back" in note for note in result.notes)
