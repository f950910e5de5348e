"""A check leaves the caller's things as they were, and says nothing."""

import copy
import logging
import random
import subprocess
import sys
import tempfile
import threading
import warnings

import numpy as np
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


def test_the_callers_grad_mode_makes_no_difference(exporter):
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
    oc.run_model_test(torch.nn.LSTM(2, 3), torch.randn(2, 2, 2), exporter=exporter)
    oc.run_model_test(lambda x: x[::2] * len(x), torch.randn(4), exporter=exporter)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
