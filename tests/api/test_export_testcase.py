import subprocess
import sys
from pathlib import Path

import broken
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn, randn

import onnxconform as oc
from onnxconform.cli import main

PLAIN_READER = """
import pathlib, sys, numpy, onnx, onnxruntime

folder = pathlib.Path(sys.argv[1])
session = onnxruntime.InferenceSession(onnx.load(folder / "model.onnx").SerializeToString())
for data in sorted(folder.glob("test_data_set_*")):
    inputs, outputs = (
        [onnx.load_tensor(file) for file in sorted(data.glob(f"{kind}_*.pb"))]
        for kind in ("input", "output")
    )
    assert [t.name for t in inputs] == [value.name for value in session.get_inputs()]
    assert [t.name for t in outputs] == [value.name for value in session.get_outputs()]
    actual = session.run(None, {t.name: onnx.numpy_helper.to_array(t) for t in inputs})
    for got, stored in zip(actual, outputs, strict=True):
        stored = onnx.numpy_helper.to_array(stored)
        numpy.testing.assert_allclose(got, stored, rtol=1e-4, atol=1e-6, strict=True)
    print(data.name)
assert "torch" not in sys.modules and "onnxconform" not in sys.modules
"""


def write(folder, model=torch.sin, **options):
    return oc.export_testcase(model, randn(3), folder, exporter="torchscript", **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored(file):
    return numpy_helper.to_array(onnx.load_tensor(file))


@pytest.mark.parametrize("isolate", [False, True])
def test_plain_onnxruntime_gives_the_stored_outputs(exporter, isolate, tmp_path):
    layer = nn.Linear(3, 2)

    def model(unused, x, y):
        return {"product": layer(x) * y, "rows": x.shape[0]}

    example, other = (randn(5), randn(4, 3), randn(2)), (randn(5), randn(7, 3), randn(2))
    options = {"test_with_inputs": [other], "dynamic_axes": {"x": [0]}, "isolate": isolate}
    folder = tmp_path / "new" / "case"
    assert oc.export_testcase(model, example, folder, exporter=exporter, **options).ok
    read = subprocess.check_output([sys.executable, "-c", PLAIN_READER, folder], text=True)
    assert read.split() == ["test_data_set_0", "test_data_set_1"]
    eager = model(*other)["product"].detach().numpy()
    assert np.array_equal(stored(folder / "test_data_set_1" / "output_0.pb"), eager)
    assert main(["replay", str(folder)]) == 0


def test_an_input_that_the_exporter_drops_is_not_stored(tmp_path):
    first, second = randn(3), randn(3)
    oc.export_testcase(lambda a, b: -b, (first, second), tmp_path, exporter="torchscript")
    [file] = tmp_path.glob("test_data_set_0/input_*")
    assert file.name == "input_0.pb"
    assert np.array_equal(stored(file), second.numpy())


def test_complex_numbers_are_stored_as_the_graph_has_them(tmp_path):
    oc.export_testcase(lambda z: z + z, randn(3, dtype=torch.complex64), tmp_path)
    subprocess.run([sys.executable, "-c", PLAIN_READER, tmp_path], check=True)


def test_ties_are_stored_in_onnxs_order(tmp_path):
    x = torch.zeros(40)
    assert x.topk(5).indices.tolist() != list(range(5))
    result = oc.export_testcase(lambda x: x.topk(5).indices, x, tmp_path, exporter="torchscript")
    assert "for the example, the outputs of onnxruntime are stored" in result.notes
    assert stored(tmp_path / "test_data_set_0" / "output_0.pb").tolist() == list(range(5))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script")
def test_a_list_is_stored_as_a_sequence(tmp_path):
    def pieces(x: torch.Tensor):
        return x.split(2)

    write(tmp_path, torch.jit.script(pieces), dynamic_axes={"x": [0]})
    file = tmp_path / "test_data_set_0" / "output_0.pb"
    assert len(onnx.SequenceProto.FromString(file.read_bytes()).tensor_values) == 2
    assert main(["replay", str(tmp_path)]) == 0


def test_an_earlier_case_is_replaced_whole(tmp_path):
    write(tmp_path / "case", test_with_inputs=[randn(3)])
    write(tmp_path / "case", torch.cos)
    assert [path.name for path in tmp_path.iterdir()] == ["case"]
    assert not (tmp_path / "case" / "test_data_set_1").exists()
    oc.graph.assert_has(onnx.load(tmp_path / "case" / "model.onnx"), "Cos")


@pytest.mark.parametrize("existed", [False, True])
def test_a_failure_changes_nothing(tmp_path, existed, monkeypatch):
    if existed:
        write(tmp_path / "case")
    before = contents(tmp_path)
    with pytest.raises(oc.ConformanceError, match="mismatch"):
        write(tmp_path / "case", passes=[broken.negate])

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(oc.UsageError, match="No space left"):
        write(tmp_path / "case")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("written_before", [False, True])
@pytest.mark.parametrize("name", ["model.onnx", "meta.json", "test_data_set_0/notes.txt"])
def test_the_users_files_are_never_overwritten(tmp_path, name, written_before):
    if written_before:
        write(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(oc.UsageError, match=f"holds {name}"):
        write(tmp_path)
    assert contents(tmp_path) == before


def test_places_that_cannot_hold_a_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(oc.UsageError, match="current folder"):
        write(".")
    Path("file").touch()
    with pytest.raises(oc.UsageError, match="not a folder"):
        write("file")
    with pytest.raises(oc.UsageError, match="cannot write"):
        write("file/case")
