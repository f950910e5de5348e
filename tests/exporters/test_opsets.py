"""The ranges of opsets are those of what is installed."""

import configparser
from pathlib import Path

import onnx
import pytest
import torch
from onnxscript.version_converter import _version_converter

import onnxconform as oc
from onnxconform.backends.onnxruntime import newest_opset
from onnxconform.options.matrix import ALL, Matrix


def test_dynamo_goes_as_far_as_onnxscript_converts():
    newest = max(oc.DynamoExporter.opsets)
    assert newest == _version_converter.SUPPORTED_MAX_ONNX_OPSET
    assert oc.check(torch.relu, torch.randn(3), opset_version=newest).ok


def test_all_goes_as_far_as_onnxruntime_runs():
    cells = Matrix(exporters=(lambda request: None,), opsets=ALL).cells()
    newest, node = cells[-1].target.opset, onnx.helper.make_node("Relu", ["x"], ["y"])
    x = oc.random_inputs(2)
    assert oc.run_node(node, x, opset_version=newest)
    with pytest.raises((oc.ConformanceError, oc.UsageError)):
        oc.run_node(node, x, opset_version=newest + 1)


def test_tox_has_an_environment_for_each():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(Path(__file__).parents[2] / "tox.ini")
    environments = f"opset{{7-{newest_opset()}}}"
    assert environments in tox["tox"]["labels"]
    assert (
        f"opset{newest_opset()}: OPSET={newest_opset()}"
        in tox[f"testenv:{environments}"]["set_env"]
    )
