"""Models past 2 GB, with that limit lowered. benchmarks/big_model.py runs a real one."""

import functools
import tempfile

import broken
import onnx
import onnxruntime.backend
import pytest
from onnx import numpy_helper
from onnx_files import exported
from torch import nn, randn

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.graph import storage
from onnxconform.isolation.supervisor import stop_worker


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_INLINE_BYTES", 1000)


def network():
    return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 40))


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_the_model_of_a_result_has_its_weights(backend):
    options = {"exporter": "torchscript", "passes": [broken.keep], "backend": backend}
    result = oc.run_model_test(network(), randn(2, 20), **options)
    weights = [numpy_helper.to_array(tensor) for tensor in result.model.graph.initializer]
    assert sum(weight.size for weight in weights) == 21 * 30 + 31 * 40


@pytest.mark.parametrize("limit", [1000, 10**9])
def test_what_is_saved_has_its_weights(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(storage, "LARGEST_INLINE_BYTES", limit)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    model, x = network(), randn(2, 20)
    result = oc.run_model_test(model, x, exporter="torchscript")
    for _ in range(2):
        result.save(tmp_path / "new" / "model.onnx")
    onnx.save(result.model, tmp_path / "by_hand.onnx")
    del result
    assert list(scratch.iterdir()) == []
    assert len(list((tmp_path / "new").iterdir())) == (2 if limit == 1000 else 1)
    assert oc.verify(tmp_path / "new" / "model.onnx", model, x).ok
    assert oc.verify(tmp_path / "by_hand.onnx", model, x).ok


def test_weights_in_several_files_are_saved_as_one_while_they_are_unchanged(tmp_path):
    model, x, path = network(), randn(2, 20), tmp_path / "model.onnx"
    onnx.save(exported(model, x), path, save_as_external_data=True, all_tensors_to_one_file=False)
    (result := oc.verify(path, model, x)).save(tmp_path / "joined.onnx")
    assert oc.verify(tmp_path / "joined.onnx", model, x).ok
    (tmp_path / "2.weight").write_bytes(b"other")
    with pytest.raises(oc.UsageError, match="the weights that were tested are no longer in"):
        result.save(tmp_path / "joined.onnx")
    assert oc.verify(tmp_path / "joined.onnx", model, x).ok


def test_the_weights_outlast_an_isolated_check(tmp_path):
    def export(request):
        storage.LARGEST_INLINE_BYTES = 1000
        return broken.sound(request)

    model, x = network(), randn(2, 20)
    result = oc.run_model_test(model, x, exporter=export, isolate=True)
    stop_worker()
    result.save(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").exists()
    assert oc.verify(tmp_path / "model.onnx", model, x).ok


def test_a_backend_gets_the_weights():
    def in_memory(request):
        session = onnxruntime.InferenceSession(request.model.SerializeToString())
        return lambda feeds: session.run(None, feeds)

    for backend in (onnxruntime.backend, in_memory):
        assert oc.check(network(), randn(2, 20), exporter="torchscript", backend=backend).ok


def test_there_is_nothing_to_save_of_an_export_that_failed(tmp_path):
    with pytest.raises(oc.UsageError, match="no model to save: the verdict is unsupported"):
        oc.check(network(), randn(2, 20), exporter=broken.declines).save(tmp_path / "model.onnx")


def test_a_failure_is_diagnosed_and_bundled(tmp_path):
    change = functools.partial(broken.scale_initializer, shape=(40, 30), factor=2)
    result = oc.check(
        network(), randn(2, 20), exporter="torchscript", passes=[change], artifacts=tmp_path
    )
    assert result.blame == "optimizer"
    assert "in submodule 2 (Linear)" in result.location
    assert main(["replay", str(result.bundle)]) == 1
