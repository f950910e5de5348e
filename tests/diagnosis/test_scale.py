"""What is done otherwise for large outputs and long graphs, with the limits set low."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxconform as oc
from onnxconform.backends import reference
from onnxconform.core import spilling
from onnxconform.core.compare import Output, compare
from onnxconform.core.tolerance import BLOCK, Tolerance
from onnxconform.diagnosis import counterparts, ranking
from onnxconform.verifier import node_by_node, trace


def test_misses_in_several_blocks_are_told_as_one():
    expected = np.ones((3, BLOCK), np.float32)
    actual = expected.copy()
    actual[0, 5], actual[1, 7], actual[2, 9] = 1.5, 9, 3
    mask = np.array([True, False, True])
    outputs = [Output("first", expected, mask=mask), Output("second", expected)]
    difference = compare(outputs, [actual, actual], Tolerance())
    assert difference.message.split("\n  ") == [
        f"first: 2 of {3 * BLOCK} values differ",
        "worst at [2, 9]: got 3.0, expected 1.0",
        "tolerance is rtol=0.001, atol=1e-05; it would pass with atol=2.01 or rtol=2.01",
        "also differing: second",
    ]


@pytest.mark.parametrize(("error", "verdict"), [(0, "pass"), (0.5, "mismatch")])
def test_one_wrong_value_in_the_last_block_does_not_hide_among_rounding(error, verdict):
    def backend(request):
        def run(feeds):
            [x] = feeds.values()
            y = x.copy()  # It is more exact than eager.
            y[-1] += error
            return [y]

        return run

    options = {"exporter": "torchscript", "backend": backend, "probe": False, "diagnose": False}
    result = oc.check(lambda x: (x + 1e4) - 1e4, torch.rand(2 * BLOCK + 3), **options)
    assert result.verdict == verdict
    assert ("1 of" in result.message) if error else result.coverage.rounded


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 4


def with_a_sigmoid(model):
    [node for node in model.graph.node if node.op_type == "Tanh"][7].op_type = "Sigmoid"
    return model


@pytest.fixture(params=["on disk", "shortlisted"])
def low_limits(request, monkeypatch):
    if request.param == "shortlisted":
        monkeypatch.setattr(counterparts, "_REACH", 2)
        return
    for module in (spilling, trace, node_by_node, reference):
        monkeypatch.setattr(module, "LARGEST_IN_MEMORY", 64)
    monkeypatch.setattr(trace, "_MOST_BYTES_AT_ONCE", 2000)
    monkeypatch.setattr(ranking, "_MOST_MEASURED", 32)


@pytest.mark.usefixtures("low_limits")
def test_the_wrong_layer_is_found_all_the_same():
    model, x = nn.Sequential(*(Block(8, 8) for _ in range(12))), torch.randn(8, 8)
    right = oc.check(model, x, exporter="torchscript", input_names=["x"]).model
    wrong = with_a_sigmoid(type(right).FromString(right.SerializeToString()))
    result = oc.verify(wrong, model, x)
    assert "on reference: wrong in the same way" in result.evidence
    assert "in submodule 7 (Block)" in result.location
    assert "/7/Tanh" in oc.compare(right, wrong, {"x": x.numpy()}).location
    ranked = oc.compare(right, wrong, {"x": x.numpy()}, accept=oc.Accuracy(sqnr_db=60))
    assert ranked.layers[0].layer.endswith("of 7")
