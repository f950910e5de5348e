"""Real faults of OpenVINO, each with the blame that it should get."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxconform as oc
from onnxconform.core.packages import version_of

pytestmark = pytest.mark.skipif(not version_of("openvino"), reason="needs onnxconform[openvino]")
as_recorded = pytest.mark.skipif(version_of("openvino") != "2026.5.1", reason="it may be fixed")


def check(model, *args, **options):
    return oc.check(model, args, exporter="torchscript", backend="openvino", **options)


def test_it_computes_in_float32_and_passes_bfloat16_through():
    a, b = oc.random_inputs((8, 64), (64, 8))
    product = oc.run_node(make_node("MatMul", ["a", "b"], ["c"]), [a, b], "openvino")["c"]
    assert product == pytest.approx(a @ b, abs=1e-4)
    halves = np.array([1, 2], ml_dtypes.bfloat16)
    negated = oc.run_node(make_node("Neg", ["a"], ["b"]), [halves], "openvino")["b"]
    assert (negated.dtype, negated.tolist()) == (halves.dtype, [-1, -2])


def test_it_runs_without_its_telemetry_and_without_torch():
    code = """if True:
        import sys, numpy, onnx, onnxconform as oc
        sys.modules["openvino_telemetry"] = trap = type(sys)("openvino_telemetry")
        trap.__getattr__ = lambda name: sys.exit("telemetry is used")
        oc.run_node(onnx.helper.make_node("Neg", ["a"], ["b"]), [numpy.ones(2)], "openvino")
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@as_recorded
def test_a_fault_that_the_reference_shares_is_still_the_runtimes():
    rnn = torch.nn.GRU(2, 3)

    def model(x, lengths):
        return pad_packed_sequence(rnn(pack_padded_sequence(x, lengths))[0])[0]

    axes = {"x": {1: "batch"}, "lengths": {0: "batch"}}
    result = check(model, torch.randn(3, 2, 2), torch.tensor([3, 1]), dynamic_axes=axes)
    assert (result.verdict, result.blame) == ("mismatch", "runtime")
    assert result.evidence == (
        "reference is not asked, since it ignores the sequence_lens of GRU",
        "on onnxruntime: right",
    )


@as_recorded
def test_a_habit_with_nan_that_onnxruntime_shares_is_not_the_exporters_fault():
    result = check(torch.nn.MaxPool1d(2), torch.tensor([[[torch.nan, 1.0, 2.0, torch.nan]]]))
    assert (result.verdict, result.blame) == ("mismatch", "unknown")
    assert "on onnxruntime: wrong in the same way" in result.evidence


@as_recorded
def test_a_missing_kernel_is_the_runtimes_unless_onnx_has_none_either():
    missing = check(torch.linalg.det, torch.eye(2))
    assert (missing.verdict, missing.blame) == ("no_kernel", "runtime")
    invalid = check(lambda a, b: a + b, torch.tensor([True]), torch.tensor([False]))
    assert (invalid.verdict, invalid.blame) == ("invalid_model", "exporter")


def test_a_known_invalid_model_is_not_new_where_it_runs_and_is_wrong(project):
    project.makepyfile("from onnxconform.suite import TestSmallGraphs")
    options = ("--onnx-exporter=torchscript", "--onnx-backend=openvino", "-k", "chain")
    project.runpytest_inprocess(*options).assert_outcomes(passed=2, xfailed=1)
