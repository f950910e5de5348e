"""Models past 2 GB, with that limit lowered. benchmarks/big_model.py runs a real one."""

import functools

import broken
import pytest
from torch import nn, randn

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.graph import storage


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_INLINE_BYTES", 1000)


def network():
    return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 40))


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_weights_stay_on_disk(backend):
    options = {"exporter": "torchscript", "passes": [broken.keep], "backend": backend}
    result = oc.run_model_test(network(), randn(2, 20), **options)
    assert result.model.graph.initializer[0].external_data


def test_a_failure_is_diagnosed_and_bundled(tmp_path):
    change = functools.partial(broken.scale_initializer, shape=(40, 30), factor=2)
    result = oc.check(
        network(), randn(2, 20), exporter="torchscript", passes=[change], artifacts=tmp_path
    )
    assert result.blame == "optimizer"
    assert result.location.startswith("submodule 2 (Linear)")
    assert main(["replay", str(result.bundle)]) == 1
