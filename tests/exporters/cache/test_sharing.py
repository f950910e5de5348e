import importlib
import textwrap

import pytest
import torch

import onnxconform as oc
from onnxconform.exporters.cache import sharing

MATRIX = ("--onnx-exporter=dynamo", "--onnx-opset=18,20,23", "--onnx-initializers=both")


@pytest.fixture
def captured(monkeypatch):
    """Grows whenever torch decomposes a program."""
    # What a process's first export imports looks like a patch, and costs one more capture.
    oc.check(torch.exp, torch.ones(1), exporter="dynamo", probe=False)
    core, calls = importlib.import_module(sharing._CORE), []
    real = core._fx_passes.decompose_with_registry
    monkeypatch.setattr(
        core._fx_passes, "decompose_with_registry", lambda *a: (calls.append(1), real(*a))[1]
    )
    return calls


def run(project, body, *options):
    project.makepyfile(
        "import torch, onnxconform as oc\nfrom torch import nn, randn\nSLOPE = []\n"
        "def leaky(x): return torch.where(x > 0, x, x * SLOPE[0])\n"
        "def test_a(conform, request):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    )
    return project.runpytest_inprocess(*MATRIX, "--onnx-no-isolation", *options)


def test_each_model_of_a_case_is_captured_once(project, captured):
    body = "conform(nn.RNNCell(2, 3), randn(1, 2)); conform(torch.exp, randn(2))"
    run(project, body).assert_outcomes(passed=6)
    assert len(captured) == 2


def test_cold_shares_none(project, captured):
    run(project, "conform(torch.exp, randn(2))", "--onnx-cold", "-k20").assert_outcomes(passed=2)
    assert len(captured) == 2


def test_an_operator_that_only_one_opset_translates_is_decomposed_for_the_others(project, captured):
    body = """
        model = conform(nn.RMSNorm(4), randn(2, 4)).model
        assert ("RMSNormalization" in oc.graph.operators(model)) == ("23" in request.node.name)
    """
    run(project, body).assert_outcomes(passed=6)
    assert len(captured) == 2


def test_a_test_that_looks_at_its_target_shares_none(project, captured):
    body = "SLOPE[:] = [conform.target.opset]; conform(leaky, torch.ones(3))"
    result = run(project, body)
    result.assert_outcomes(passed=6)
    assert len(captured) == 6


def test_a_failure_of_a_shared_capture_alone_is_not_reported(project, monkeypatch):
    real = sharing.SharingCapture._decompose
    monkeypatch.setattr(
        sharing.SharingCapture,
        "_decompose",
        lambda self, *args, **kwargs: 1 / 0 if self.used else real(self, *args, **kwargs),
    )
    result = run(project, "conform(torch.exp, randn(2))", "-k", "not inputs and not 18")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*a shared capture gave export_error*"])


def test_each_target_gets_the_labels_of_a_block(project):
    body = """
        def model(x):
            with oc.annotate(part="head"):
                return x.exp()
        assert "head" in str(conform(model, randn(2)).model)
    """
    run(project, body).assert_outcomes(passed=6)


def test_it_switches_itself_off_on_a_torch_that_it_does_not_know(project, captured, monkeypatch):
    monkeypatch.setattr(sharing, "_DECOMPOSE", "renamed")
    monkeypatch.setattr(sharing, "_core", sharing._core.__wrapped__)
    result = run(project, "conform(torch.exp, randn(2))")
    result.assert_outcomes(passed=6)
    result.stdout.fnmatch_lines(["*no capture is shared, since it does not recognise torch*"])
    assert len(captured) == 6
