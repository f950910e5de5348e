"""The notes of a pass are seen, and each is told once."""

import warnings

import pytest
import torch
from onnx_files import exported
from torch import nn, randn

import onnxconform as oc


def test_an_ordinary_model_gives_no_warning(exporter):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    with warnings.catch_warnings(action="error"):
        options = {"exporter": exporter, "dynamic_axes": {"input": {0: "batch"}}}
        assert oc.run_model_test(model, randn(2, 3, 5, 5), **options).notes == ()


def test_the_notes_are_one_warning_at_the_callers_line():
    def model(x, first, second):
        return x * 2 if x.isnan().any() & (x > 0).all() else x + (first + second).item()

    arrays = randn(1).numpy(), randn(1).numpy()
    with pytest.warns(oc.ConformanceWarning) as caught:
        result = oc.run_model_test(model, (randn(3), *arrays), exporter="torchscript")
    [warning] = caught
    assert warning.filename == __file__
    assert str(warning.message).splitlines()[1:] == [f"  {note}" for note in result.notes]
    hidden, undecided = result.notes
    assert hidden.startswith("first, second is a ndarray")
    assert "the decision at" in undecided


def test_notes_that_differ_only_in_a_name_are_one():
    graph = exported(nn.Tanh(), x := randn(3), output_names=["y"])
    result = oc.verify(graph, lambda x: {"y": x.tanh(), "a": x, "b": -x}, x)
    assert result.notes == ('the ONNX model has no output for out["a"], out["b"]',)


def test_one_tensor_for_two_inputs():
    [note] = oc.check(lambda a, b: a - 2 * b, (x := randn(3), x)).notes
    assert note.startswith("one tensor is given for a and b")
    assert list(oc.check(torch.sub, (x, x), exporter="torchscript").notes) == []
