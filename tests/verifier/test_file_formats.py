"""Whatever onnxruntime loads can be checked, and nothing outside a model's folder is read."""

import codecs
import io
import os
import sys
import zipfile

import broken
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from commands import python
from onnx import numpy_helper
from onnx_files import exported, parsed
from planted import assert_mismatch, assert_passes, traced
from torch import nn, randn

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.graph import storage

X = np.float32([[1, -2]])
NORM = "g (float[n, 2] x) => (float[n, 2] y) {{ y = {}(x, w) }}"
RMS = """g (float[n, 2] x) => (float[n, 2] y) {
    squares = Mul(x, x)  mean = ReduceMean<axes = [-1]>(squares)  shifted = Add(mean, epsilon)
    root = Sqrt(shifted)  normal = Div(x, root)  y = Mul(normal, w)
}"""
RELU = parsed("g (float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(20, 30), nn.ReLU())


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(storage, "LARGEST_INLINE_BYTES", 1000)


def in_the_cache(proto, root):
    """The Hugging Face cache has each file of a snapshot as a link to a blob."""
    (blobs := root / "blobs").mkdir()
    (snapshot := root / "snapshots" / "0123" / "onnx").mkdir(parents=True)
    onnx.save(proto, blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, blob in (("model.onnx", "a1"), ("model.onnx_data", "b2")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(os.path.relpath(blobs / blob, snapshot))
    return snapshot / "model.onnx"


@pytest.mark.usefixtures("size", "links")
def test_the_links_of_the_hugging_face_cache(model, tmp_path):
    x = randn(2, 20)
    path = in_the_cache(exported(model, x), tmp_path)
    files = sorted(tmp_path.rglob("*"))
    assert_passes(result := oc.verify(path, model, x))
    assert sorted(tmp_path.rglob("*")) == files
    result.save(tmp_path / "saved.onnx")
    assert_passes(oc.compare(path, tmp_path / "saved.onnx"))
    model[0].weight.data *= 2
    assert_mismatch(wrong := oc.verify(path, model, x, artifacts=tmp_path / "bundles"))
    assert main(["replay", "--no-isolation", str(wrong.bundle)]) == 1


def test_external_data_with_a_second_hard_link(model, tmp_path):
    x, path = randn(2, 20), tmp_path / "model.onnx"
    onnx.save(exported(model, x), path, save_as_external_data=True, location="data")
    (tmp_path / "backup").hardlink_to(tmp_path / "data")
    assert_passes(oc.verify(path, model, x))


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("way", ["link", "linked folder", "relative", "absolute"])
def test_data_outside_its_folder_is_refused(model, tmp_path, capsys, request, way):
    x, case = randn(2, 20), tmp_path / "corpus" / "case"
    oc.export_testcase(model, x, case, exporter="torchscript")
    proto = onnx.load(case / "model.onnx")
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="secret")
    locations = {"link": "link", "linked folder": "up/secret", "relative": "../../secret"}
    proto.graph.initializer[0].external_data[0].value = locations.get(way, f"{tmp_path}/secret")
    (case / "model.onnx").write_bytes(proto.SerializeToString())
    if "link" in way:
        request.getfixturevalue("links")
        (case / "link").symlink_to(tmp_path / "secret")
        (case / "up").symlink_to(tmp_path, target_is_directory=True)
    with pytest.raises(oc.UsageError, match="leads outside the model's folder"):
        oc.verify(case / "model.onnx", model, x)
    assert main(["replay", str(case)]) == main(["run", f"--corpus={case.parent}", "-n1"]) == 2
    assert capsys.readouterr().err.count("model.onnx") >= 2


def saved_by_onnxruntime(proto, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    ort.InferenceSession(proto.SerializeToString(), options)
    return path


def test_an_ort_file(model, tmp_path):
    x = randn(2, 20)
    path = saved_by_onnxruntime(exported(model, x), tmp_path / "model.ort")
    assert_passes(oc.verify(path, model, x))
    assert_mismatch(oc.verify(path.read_bytes(), model[0], x))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(oc.UsageError, match=r"model\.ort as an \.ort file"):
        oc.verify(path, model, x)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".txtpb", ".json"])
def test_the_text_formats(tmp_path, suffix):
    onnx.save(RELU, path := tmp_path / f"model{suffix}")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_passes(oc.verify(path, torch.relu, torch.tensor(X)))
    assert_mismatch(oc.verify(path, torch.abs, torch.tensor(X)))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(oc.UsageError, match=rf"cannot read .*model\{suffix} as "):
        oc.compare(RELU, path)
    path.write_bytes(RELU.SerializeToString())
    assert_passes(oc.compare(RELU, path))


@pytest.mark.usefixtures("size")
def test_onnxruntimes_own_operators(tmp_path):
    weights = {"w": np.float32([2, 3]), "unused": np.zeros(500, np.float32)}
    plain = parsed(RMS, **weights, epsilon=np.float32(1e-5))
    fused = parsed(NORM.format("SimplifiedLayerNormalization"), **weights)
    assert_passes(result := oc.compare(plain, fused))
    assert "ONNX does not define SimplifiedLayerNormalization" in result.notes[0]
    assert_mismatch(oc.compare(plain, parsed(NORM.format("SimplifiedLayerNormalization"), w=X[0])))
    assert oc.compare(plain, parsed(NORM.format("Invented"), **weights)).verdict == "invalid_model"
    fused.graph.node.insert(0, onnx.helper.make_node("Relu", ["x"], ["z"], invented=1))
    assert oc.compare(plain, fused).verdict == "invalid_model"


def test_a_model_that_onnxruntime_has_optimized(tmp_path):
    plain = parsed(RMS.replace("Mul(x, x)", "Pow(x, two)"), w=X[0], epsilon=X[0, 0], two=-X[0, 1])
    path = saved_by_onnxruntime(plain, tmp_path / "optimized.onnx")
    assert oc.graph.operators(onnx.load(path)) == ["SimplifiedLayerNormalization"]
    assert_passes(oc.compare(plain, path))


@pytest.mark.parametrize("passes", [[], [broken.keep]])
def test_an_exporter_is_still_held_to_the_checker(passes):
    fused = parsed(NORM.format("SimplifiedLayerNormalization"), w=np.ones(2, np.float32))
    options = {"exporter": lambda _: fused, "opset_version": 17, "input_names": ["x"]}
    result = oc.check(
        lambda x: torch.rms_norm(x, (2,), eps=1e-5), randn(1, 2), passes=passes, **options
    )
    assert result.verdict == "invalid_model"


def test_the_one_input_in_a_file_of_its_own(tmp_path):
    np.save(tmp_path / "x.npy", X)
    onnx.save_tensor(numpy_helper.from_array(X), tmp_path / "input_0.pb")
    for file in tmp_path.iterdir():
        assert oc.compare(RELU, RELU, file, probe=False).outputs[0].tolist() == [[1, 0]]


def test_a_pass_that_returns_its_own_verdict_too():
    x = randn(3)
    assert_passes(traced(torch.tanh, x, passes=lambda model: (model, True)))
    assert_mismatch(traced(torch.tanh, x, passes=lambda model: (broken.negate(model), True)))
    assert "its own check failed" in traced(torch.tanh, x, passes=lambda m: (m, False)).message


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from onnxconform.cli import main
for arguments in sys.argv[1:]:
    assert main(["compare", *arguments.split()]) == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_an_input_that_would_not_fit_into_memory(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(claim := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", claim.getvalue())
    for name, n in (("small", 2), ("large", 20_000), ("huge", 100_000)):
        model = parsed(f"g (float[{n}, {n}] x) => (float[{n}, {n}] y) {{ y = Relu(x) }}")
        onnx.save(model, tmp_path / name)
    (tmp_path / "capped.py").write_text(CAPPED)
    done = python(
        "capped.py", "small small --inputs=huge.npz", "large large", "huge huge", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    claimed, large, huge = done.stderr.splitlines()
    assert "cannot read huge.npz" in claimed
    assert "not enough memory" in large
    assert "10,000,000,000 values are over the limit" in huge
