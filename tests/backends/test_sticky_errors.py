"""CUDA fails for good once it has failed. These stand-ins do the same on the CPU."""

import contextlib
import sys

import pytest
import torch
from planted import assert_mismatch, assert_passes, traced, without
from torch import nn

import onnxconform as oc
from onnxconform.core import machine
from onnxconform.pytorch.modes import gpu_guard
from onnxconform.pytorch.modes.watcher import OperatorWatcher


class Gpu(OperatorWatcher):
    """An index that is out of range is a device-side assert."""

    has_asserted = False

    def call(self, name, func, args, kwargs):
        if not self.has_asserted:
            try:
                return func(*args, **kwargs)
            except (IndexError, RuntimeError) as error:
                if not any(words in str(error) for words in ("out of", "smaller than")):
                    raise
                self.has_asserted = True
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


class Lookup(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Parameter(torch.randn(4, 4))

    def forward(self, ids):
        return self.function(self.table, ids).relu()


LOOKUPS = {
    "embedding": lambda table, ids: nn.functional.embedding(ids + 1, table),
    "index": lambda table, ids: table[:, ids + 1],
    "gather": lambda table, ids: table.gather(1, ids[None] + 1),
    "scatter": lambda table, ids: table.scatter(1, ids[None] + 1, 1.0),
    "loss": lambda table, ids: nn.functional.cross_entropy(table[:3], ids + 1),
}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(gpu_guard, "is_on_a_gpu", lambda tensor: not tensor.is_meta)
    monkeypatch.setattr(gpu_guard, "uses_a_gpu", lambda: True)
    monkeypatch.setattr(machine, "device_has_failed", False)
    return Gpu()


def checked_on(gpu, function, **options):
    model, ids = Lookup(function), torch.tensor([2, 0, 2])
    graph = traced(model, ids, probe=False).model
    with gpu:
        return oc.verify(graph, model, ids, diagnose=False, **options)


@pytest.mark.parametrize("function", LOOKUPS.values(), ids=LOOKUPS)
def test_no_probe_gives_a_gpu_an_index_that_is_out_of_range(gpu, function):
    assert_passes(result := checked_on(gpu, function))
    assert result.coverage.dropped
    assert result.coverage.inputs > 1
    assert not gpu.has_asserted


def test_a_wrong_graph_is_still_found_there(gpu):
    assert_mismatch(checked_on(gpu, LOOKUPS["embedding"], passes=without("Relu")))


def test_without_the_guard_a_probe_would_end_the_use_of_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(gpu_guard, "uses_a_gpu", lambda: False)
    with contextlib.suppress(torch.AcceleratorError):
        checked_on(gpu, LOOKUPS["embedding"])
    assert gpu.has_asserted
    assert machine.device_has_failed


def cuda_provider(request):
    run = oc.OnnxRuntime()(
        oc.BackendRequest(request.model, request.path, (("CPUExecutionProvider", {}),))
    )

    def run_on_the_gpu(feeds):
        if "Sin" in oc.graph.operators(request.model) or "CUDA" in vars(sys):
            vars(sys)["CUDA"] = "has failed"
            raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
        return run(feeds)

    return run_on_the_gpu


def test_a_worker_is_replaced_after_its_provider_has_raised():
    options = {"backend": cuda_provider, "providers": "cuda", "isolate": True}
    assert traced(torch.sin, torch.ones(2), **options).verdict == "runtime_error"
    assert_passes(traced(torch.cos, torch.ones(2), **options))
