"""Models whose weights a check keeps in files, with that limit lowered.

benchmarks/memory.py measures what it saves.
"""

import copy
import functools
import gc
import pickle
import shutil

import broken
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnx_files import exported, parsed, with_changed_weight
from torch import nn, randn

import onnxconform as oc
from onnxconform.backends.interface import Backend
from onnxconform.cli import main
from onnxconform.graph import storage, weights
from onnxconform.graph.editing import in_order
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.float16_range import Float16Range
from onnxconform.verifier.node_by_node import NodeByNode

EXPORTERS = ["torchscript", "dynamo"]
MATRIX = np.arange(1024, dtype=np.float32).reshape(32, 32)


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_LIGHT_BYTES", 1000)


@pytest.fixture
def read_whole(monkeypatch):
    """The names of the weights that are read into a proto."""
    names, load = [], weights.load_external_data_for_tensor

    def counted(tensor, folder):
        names.extend([tensor.name] if weights.is_weight(tensor) else [])
        load(tensor, folder)

    monkeypatch.setattr(weights, "load_external_data_for_tensor", counted)
    return names


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 160), nn.Tanh(), nn.Linear(160, 130))


def product(matrix=MATRIX):
    return parsed("g (float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=matrix)


def contents(model):
    return {x.name: (x.dims, x.data_type, x.raw_data) for x in model.graph.initializer}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("as_inputs", [False, True])
def test_the_export_is_the_usual_one_and_no_proto_holds_its_weights(
    monkeypatch, read_whole, exporter, as_inputs
):
    options = {"exporter": exporter, "keep_initializers_as_inputs": as_inputs}
    model, x = network(), randn(2, 3, 128)
    light = oc.run_model_test(model, x, **options)
    assert read_whole == []
    monkeypatch.setattr(storage, "LARGEST_LIGHT_BYTES", 10**9)
    usual = oc.run_model_test(model, x, **options).model
    assert contents(light.model) == contents(usual)
    assert light.model.graph.input == usual.graph.input
    assert [(n.op_type, n.input) for n in light.model.graph.node] == [
        (n.op_type, n.input) for n in usual.graph.node
    ]
    assert len(read_whole) == 2


def test_a_wrong_weight_is_located_without_reading_all_of_them(read_whole):
    model, x = network(), randn(2, 128)
    wrong, node = with_changed_weight(exported(model, x), model[2].weight)
    before = wrong.SerializeToString()
    result = oc.verify(wrong, model, x)
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "on reference: wrong in the same way" in result.evidence
    assert node in result.location
    assert read_whole == []
    assert wrong.SerializeToString() == before


def test_the_rule_of_the_optimizer_is_found_without_reading_them(read_whole):
    class Norm(nn.Module):
        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-8)

    result = oc.check(nn.Sequential(Norm(), network()), randn(2, 128) * 1e-4, exporter="dynamo")
    assert result.blame == "optimizer"
    assert result.guilty_step.startswith("the rule")
    assert read_whole == []


def test_graphs_are_sorted_and_taken_apart_without_reading_them(tmp_path, read_whole):
    graph = "g (float16[1,32] x) => (float16[1,32] y) { y = Neg(h) h = MatMul(x, w) }"
    model = StoredModel.of(parsed(graph, w=np.eye(32, dtype=np.float16)), tmp_path)
    backend, feeds, seen = Backend.resolve("onnxruntime"), {"x": np.ones((1, 32), "f2")}, []
    assert in_order(model, tmp_path).proto.graph.node[0].op_type == "MatMul"
    NodeByNode(model, backend, tmp_path).run(feeds, lambda _, x: seen.append(x.sum()))
    assert seen == [32, 32, -32]
    assert Float16Range(model, backend, tmp_path).overflow("ones", feeds, [], []) is None
    assert read_whole == []


def test_passes_backends_and_bundles_get_one_file(tmp_path):
    def from_the_file(request):
        session = onnxruntime.InferenceSession(request.path.read_bytes())
        return lambda feeds: session.run(None, feeds)

    def copy_the_file(source, destination):
        assert not storage.data_files_of(onnx.load(source, load_external_data=False))
        shutil.copyfile(source, destination)

    change = functools.partial(broken.scale_initializer, shape=(130, 160), factor=2)
    options = {"exporter": "torchscript", "backend": from_the_file, "artifacts": tmp_path}
    assert oc.check(network(), randn(2, 128), passes=[copy_the_file], **options).ok
    result = oc.check(network(), randn(2, 128), passes=[change], **options)
    assert result.blame == "optimizer"
    assert not list(result.bundle.rglob("*.data"))
    assert main(["replay", str(result.bundle), "--backend=onnxruntime"]) == 1


def test_a_result_is_saved_as_one_file_and_its_copies_outlast_it(tmp_path):
    model, x = network(), randn(2, 128)
    result = oc.run_model_test(model, x, exporter="torchscript")
    copies = [pickle.loads(pickle.dumps(result)), copy.deepcopy(result)]
    result.save(tmp_path / "model.onnx")
    del result
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert all(each.model == onnx.load(tmp_path / "model.onnx") for each in copies)
    assert oc.verify(tmp_path / "model.onnx", model, x).ok


@pytest.mark.parametrize("is_external", [False, True])
def test_an_opened_file_may_be_deleted(tmp_path, is_external):
    (home := tmp_path / "home").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    onnx.save(product(), path := home / "model.onnx", save_as_external_data=is_external)
    stored = StoredModel.opened(onnx.load(path, load_external_data=False), path, scratch)
    shutil.rmtree(home)
    assert stored.proto.ByteSize() < 500
    assert stored.whole == product()


def test_weights_that_are_cut_short_are_refused(tmp_path):
    onnx.save(product(), path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").write_bytes(bytes(100))
    with pytest.raises(ValueError, match="data is cut short"):
        StoredModel.of(path, tmp_path)


def test_models_are_the_same_only_if_their_weights_are(tmp_path):
    one, same, other = (StoredModel.of(product(x), tmp_path) for x in (MATRIX, MATRIX, -MATRIX))
    assert one.is_same_as(same)
    assert not one.is_same_as(other)


def test_sizes_stay_where_shape_inference_reads_them():
    def model():
        parts = ", ".join(f"p{n}" for n in range(200))
        graph = f"g (float[200] x) => (float[1] p7) {{ {parts} = Split(x, sizes) }}"
        return parsed(graph, sizes=np.ones(200, np.int64))

    assert oc.compare(model(), model(), {"x": np.arange(200, dtype=np.float32)}).ok


def test_the_weights_of_a_subgraph_are_found():
    model = parsed("""g (float[1,32] x) => (float[1,32] y) {
        c = Constant<value = bool {1}>()
        y = If(c) <then_branch = a () => (float[1,32] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[1,32] q) { q = Neg(x) }> }""")
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(MATRIX, "w"))
    for backend in ("onnxruntime", "reference"):
        assert oc.compare(product(), model, backend=backend, probe=False).ok


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
)
def test_a_weight_is_read_in_its_own_type(tmp_path, dtype):
    matrix = (MATRIX % 5).astype(dtype)
    stored = StoredModel.of(product(matrix), tmp_path)
    [tensor] = weights.external_tensors(stored.proto)
    values = stored.values_of(tensor)
    assert (values.dtype, values.tolist()) == (matrix.dtype, matrix.tolist())
