import json
import shlex
import sys

import pytest
import torch

import onnxconform as oc
from onnxconform.suite.sweep import opinfo
from onnxconform.suite.sweep.specified import (
    Inexpressible,
    Specified,
    what_is_specified,
    with_plain_tensors,
)


def sample(operator, function, *args, **kwargs):
    return opinfo.Sample(operator, "float32", "", function, args, kwargs, False)


def batch_norm(training):
    args = (torch.randn(2, 3), None, None, torch.zeros(3), torch.ones(3), training, 0.1, 1e-5)
    return sample("native_batch_norm", torch.native_batch_norm, *args)


def test_samples_have_distinct_ids_and_a_larger_choice_holds_the_smaller():
    few, more = ([each.id for each in opinfo.samples("float32", most)] for most in (1, 3))
    assert len(set(more)) == len(more) > len(few) > 600
    assert set(few) < set(more)
    assert not torch.backends.flags_frozen()


def test_without_its_needs_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.testing._internal.common_methods_invocations", None)
    with pytest.raises(oc.UsageError, match=r"pip install onnxconform\[sweep\]"):
        opinfo.samples("bool", 1)


TIED, DISTINCT = torch.tensor([2.0, -1.0, 2.0]), torch.tensor([2.0, -1.0, 3.0])


@pytest.mark.parametrize(
    ("given", "specified"),
    [
        (sample("dropout", torch.dropout, TIED, 0.5, True), Specified.SHAPES),
        (sample("dropout", torch.dropout, TIED, 0.5, False), Specified.EVERYTHING),
        (sample("linalg.svd", torch.linalg.svd, torch.eye(2)), Specified.SHAPES),
        (sample("byte", torch.Tensor.byte, TIED), Specified.SHAPES),
        (sample("byte", torch.Tensor.byte, TIED.abs()), Specified.EVERYTHING),
        (sample("sort", torch.sort, TIED), Specified.FIRST_OUTPUT_AND_SHAPES),
        (batch_norm(training=False), Specified.FIRST_OUTPUT),
        (batch_norm(training=True), Specified.EVERYTHING),
        (sample("sort", torch.sort, TIED, stable=True), Specified.EVERYTHING),
        (sample("sort", torch.sort, DISTINCT), Specified.EVERYTHING),
        (sample("argsort", torch.argsort, TIED), Specified.SHAPES),
    ],
    ids=lambda value: getattr(value, "operator", value),
)
def test_only_what_pytorch_specifies_is_compared(given, specified):
    assert what_is_specified(given) is specified


def test_what_onnx_cannot_hold_is_no_verdict():
    with pytest.raises(Inexpressible):
        with_plain_tensors(sample("sum", torch.sum, TIED.to_sparse()))
    with pytest.raises(Inexpressible):
        what_is_specified(sample("to_sparse", torch.Tensor.to_sparse, TIED))


def test_the_sweep_runs_only_when_asked_for(project):
    arguments = ("--pyargs", "onnxconform.suite.sweep", "--collect-only")
    assert project.runpytest_inprocess(*arguments).ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_wrong_operator_is_found_recorded_and_repeated_and_a_random_one_is_not(project):
    options = ["--pyargs", "onnxconform.suite.sweep", "--onnx-sweep", "--onnx-samples=1"]
    options += ["--onnx-exporter=torchscript", "-k", "[exp- or [randn_like- or [empty_like-"]
    project.runpytest_inprocess(*options).assert_outcomes(passed=3)
    options.append("--onnx-pass=broken:negate")
    project.runpytest_inprocess(*options, "--onnx-results=r", "--onnx-record=known.toml")
    _, *lines = map(json.loads, (project.path / "r").read_text().splitlines())
    [wrong] = (line for line in lines if line["verdict"] != "pass")
    assert wrong["case"].startswith("TestSweep::test_operator[exp-float32-")
    assert (wrong["verdict"], wrong["blame"]) == ("mismatch", "optimizer")
    known = project.runpytest_inprocess(*options, "--onnx-baseline=known.toml")
    known.assert_outcomes(passed=2, xfailed=1)
    _, *repeat = shlex.split(wrong["repeat"])
    project.runpytest_inprocess(*repeat).assert_outcomes(failed=1)
