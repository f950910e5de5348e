"""A check that has compared nothing of an output is no pass."""

import numpy as np
import pytest
import torch
from onnx_files import parsed
from planted import assert_passes, then, traced
from torch import nn, randn

import onnxconform as oc

DETECTOR = """g (float[n, 5] x) => (float[kept, 5] boxes) {
    first = Gather<axis=1>(x, zero) score = Sigmoid(first) keep = Greater(score, threshold)
    all = %s(x) boxes = Compress<axis=0>(all, keep) }"""


def detectors(threshold, other="Neg"):
    stored = {"zero": np.int64(0), "threshold": np.float32(threshold)}
    return (parsed(DETECTOR % operator, **stored) for operator in ("Identity", other))


def test_two_detectors_that_find_nothing():
    result = oc.compare(*detectors(1.5))
    assert (result.verdict, result.ok) == (oc.Verdict.INCONCLUSIVE, False)
    assert result.message.startswith("boxes was empty on every input")
    assert "passes the model's threshold" in result.message
    assert oc.compare(*detectors(0.5)).verdict == "mismatch"
    assert_passes(oc.compare(*detectors(0.5, "Identity")))


def test_a_model_that_selects_nothing(exporter):
    result = oc.check(lambda x: (x[x.sigmoid() > 2], x * 2), randn(5), exporter=exporter)
    assert (result.verdict, result.message[:16]) == ("inconclusive", "out[0] was empty")


def test_an_output_that_is_empty_or_zero_by_design_is_in_no_doubt():
    assert_passes(traced(lambda x: (x[:0], x * 0, x[x > 0]), randn(5)))
    assert_passes(traced(lambda x: x[x > 0], randn(0)))


def test_nan_weights(tmp_path):
    model = nn.Linear(3, 2)
    assert_passes(traced(model, randn(4, 3)))
    nn.init.constant_(model.weight, torch.nan)
    with pytest.raises(oc.ConformanceError, match=r"^inconclusive .* out was NaN on every input"):
        oc.run_model_test(model, randn(4, 3), exporter="torchscript", artifacts=tmp_path)
    assert not any(tmp_path.iterdir())


def test_it_can_be_left_out_or_meant():
    def model(x):
        return x * 2, x * torch.nan

    assert traced(model, randn(3)).verdict == "inconclusive"
    assert_passes(traced(model, randn(3), outputs=[0]))
    assert_passes(traced(model, randn(3), probe=False))


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def test_an_output_that_is_all_rounding():
    x, zeros = 3000 + randn(4, 64), [then("Mul", np.float32(0))]
    assert traced(variance, x, passes=zeros).verdict == "mismatch"
    assert_passes(traced(variance, x))
    for narrowed in ({"probe": False}, {"values": {"x": "fixed"}}):
        result = traced(variance, x, passes=zeros, **narrowed)
        assert result.verdict == "inconclusive"
        assert "zeros would have passed too" in result.message


def test_a_result_is_true_only_if_it_is_a_pass():
    assert traced(torch.relu, randn(3))
    assert not traced(torch.relu, randn(3), passes=[then("Add", np.float32(1))])
    assert not oc.compare(*detectors(1.5))
