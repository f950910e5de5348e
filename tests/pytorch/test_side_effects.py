"""A check leaves the caller's things as they were, and says nothing."""

import copy
import logging
import random
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, randn

import onnxconform as oc


class Meddler(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.frozen = nn.Dropout().eval()
        self.calls = []
        self.lock = threading.Lock()
        self.through_lambda = lambda x: self.norm(x)

    def forward(self, x, log):
        self.calls.append(1)
        log.append(1)
        return self.through_lambda(x.mul_(2))


def test_model_and_inputs_are_as_before(exporter):
    model, x, log = Meddler(), randn(4, 3), []
    weights, x_before = copy.deepcopy(model.state_dict()), x.clone()
    result = oc.check(model, (x, log), exporter=exporter, training=True)
    assert result.model is not None
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(x, x_before)
    assert model.calls == log == []
    assert (model.training, model.frozen.training) == (True, False)


def test_a_module_in_a_closure_or_an_object_is_as_before():
    class Holder:
        def __init__(self):
            self.norm = nn.BatchNorm1d(3)

    holder, norm = Holder(), nn.BatchNorm1d(3)
    oc.run_model_test(lambda x: holder.norm(norm(x)), randn(4, 3), exporter="torchscript")
    assert (norm.training, holder.norm.training) == (True, True)
    assert norm.num_batches_tracked == holder.norm.num_batches_tracked == 0


def process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        list(warnings.filters),
        logging.root.manager.disable,
        [(log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "torch.onnx"))],
        torch.backends.mha.get_fastpath_enabled(),
        torch.get_default_dtype(),
    )


def test_process_state_is_as_before(exporter):
    x = randn(3)
    before = process_state()
    result = oc.check(lambda x: x + torch.rand(3) * random.random(), x, exporter=exporter)
    assert result.blame == "model"
    assert process_state() == before


def test_a_check_in_inference_mode(exporter):
    with torch.inference_mode():
        assert oc.run_model_test(nn.Linear(3, 2), randn(1, 3), exporter=exporter).ok
        assert torch.is_inference_mode_enabled()


def test_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert not oc.check(lambda x: x.roll(7, 0), randn(3), exporter="torchscript").ok
    assert list(tmp_path.iterdir()) == []


def test_a_passing_check_prints_nothing_in_a_fresh_process():
    program = """
import torch, onnxconform as oc
for exporter in ("torchscript", "dynamo"):
    oc.run_model_test(torch.nn.GRU(2, 3), torch.randn(2, 2, 2), exporter=exporter)
    oc.run_model_test(lambda x: x[::2] * len(x), torch.randn(4), exporter=exporter)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


NORM = nn.BatchNorm1d(3, affine=False)
CALLS = {"count": torch.zeros(())}


class Outsourcing(nn.Module):
    def forward(self, x):
        CALLS["count"] += 1
        return NORM(x)


def test_what_forward_finds_in_its_module_is_as_before(exporter):
    before = copy.deepcopy(NORM.state_dict())
    oc.check(Outsourcing(), randn(4, 3), exporter=exporter)
    torch.testing.assert_close(NORM.state_dict(), before, rtol=0, atol=0)
    assert CALLS["count"] == 0


@pytest.mark.parametrize("isolate", [False, True])
def test_an_attribute_of_a_parameter_is_part_of_the_model(isolate):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * getattr(self.weight, "scale", 1)

    model, x = Scaled(3, 2), randn(1, 3)
    model.weight.scale = torch.tensor(5.0)
    result = oc.run_model_test(model, x, exporter="torchscript", isolate=isolate)
    torch.testing.assert_close(torch.tensor(result.outputs[0]), model(x))


def test_another_thread_is_heard_and_draws_on(capfd):
    log, draws = logging.Logger("mine"), []
    log.addHandler(logging.StreamHandler(sys.stderr))

    def meanwhile():
        log.warning("logged")
        print("printed")
        warnings.warn("warned", stacklevel=1)
        draws.extend([random.random(), np.random.random(), torch.rand(()).item()])

    def backend(request):
        log.warning("the backend's noise")
        run = oc.OnnxRuntime()(request)
        return lambda feeds: (thread.submit(meanwhile).result(), run(feeds))[1]

    with (
        ThreadPoolExecutor(1) as thread,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        thread.submit(meanwhile).result()
        assert oc.check(torch.tanh, torch.ones(3), exporter="torchscript", backend=backend).ok
        thread.submit(meanwhile).result()
    printed, logged = capfd.readouterr()
    assert logged.split() == ["logged"] * len(caught)
    assert printed.split() == ["printed"] * len(caught)
    assert len(set(draws)) == 3 * len(caught) > 6


def test_a_random_model_beside_another_thread_is_still_seeded():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        test_process_state_is_as_before("torchscript")
