"""A corpus has no eager run to ask, and yet excuses the rounding that a live run does."""

import json

import numpy as np
import onnx
import pytest
import torch
from planted import assert_mismatch, assert_passes, changing, shifted, traced
from torch import nn, randn, tensor
from torch.nn.functional import interpolate

from onnxconform.api.check import export_task
from onnxconform.corpus.harvest import harvesting
from onnxconform.corpus.running import stored_task
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy
from onnxconform.options.parsed import Options

PLAIN = RunPolicy(diagnose=False)


def store(folder, model, *args, **options):
    task = export_task(model, args, None, Options.parse({"exporter": "torchscript", **options}))
    assert_passes(run_task(harvesting(task, folder), PLAIN))
    return folder


def on(backend, folder, **options):
    return run_task(stored_task(folder, Options.parse({"backend": backend, **options})), PLAIN)


def almost_nothing(x):
    return x * 1.000005 - x


def exact(factor):
    share = factor * (float(np.float32(1.000005)) - 1)
    return lambda request: lambda feeds: [x * np.float32(share) for x in feeds.values()]


@pytest.fixture(scope="module")
def cancelling(tmp_path_factory):
    return store(tmp_path_factory.mktemp("case"), almost_nothing, tensor([0.73, -0.55, -1.44, 9.1]))


@pytest.mark.parametrize("factor", [1, 0, -1, 2])
def test_the_exact_answer_passes_and_no_other(cancelling, factor):
    live = traced(almost_nothing, randn(4), backend=exact(factor), diagnose=False)
    assert on(exact(factor), cancelling).ok == live.ok == (factor == 1)


def test_so_does_openvino(cancelling):
    pytest.importorskip("openvino")
    assert_passes(on("openvino", cancelling))


def test_a_case_without_traits_is_judged_alike(tmp_path):
    meta = store(tmp_path, almost_nothing, randn(4)) / "meta.json"
    meta.write_text(
        json.dumps({k: v for k, v in json.loads(meta.read_text()).items() if k != "traits"})
    )
    assert_passes(on(exact(1), tmp_path))


def test_a_value_that_is_only_moved_keeps_its_ties(tmp_path):
    store(tmp_path, lambda x: x == x.max(), tensor([0.3, 0.71, 0.2]), probe=False)
    assert_mismatch(on(changing(np.zeros_like), tmp_path))


def test_the_error_of_the_runtime_that_measures_excuses_nothing(tmp_path):
    store(tmp_path, torch.tanh, randn(5), probe=False)
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.node[0].op_type = "Sigmoid"  # As if onnxruntime had that kernel wrong.
    onnx.save(model, tmp_path / "model.onnx")
    assert_mismatch(on("onnxruntime", tmp_path))


@pytest.mark.filterwarnings("ignore")  # Of torch's quantization, which is deprecated.
@pytest.mark.parametrize("steps", [1, 2])
def test_a_quantized_value_may_be_one_step_off(tmp_path, steps):
    layer = torch.ao.nn.quantized.Linear(4, 5)
    layer.set_weight_bias(torch.quantize_per_tensor(randn(5, 4), 0.02, 0, torch.qint8), randn(5))
    layer.scale, layer.zero_point = 0.043, 128
    model = nn.Sequential(
        torch.ao.nn.quantized.Quantize(0.031, 128, torch.quint8),
        layer,
        torch.ao.nn.quantized.DeQuantize(),
    )
    x = randn(3, 4)
    store(tmp_path, model, x, probe=False)
    right = model(x).numpy()
    backend = changing(lambda y: shifted(right.copy(), (1, 1), steps * 0.043))
    assert on(backend, tmp_path).ok == (steps == 1)


@pytest.mark.parametrize(("amount", "passes"), [(6, True), (18, False)], ids=["inside", "outside"])
def test_a_sigmoid_may_be_off_by_a_few_units_in_the_last_place_of_1(tmp_path, amount, passes):
    further = {"test_with_inputs": [tensor([-16.0, 1])], "probe": False}
    store(tmp_path, lambda x: x.sigmoid() * 1e4, tensor([0.0, 1]), **further)
    error = amount * 1e4 * float(np.finfo(np.float32).eps)
    assert on(changing(lambda y: shifted(y, 0, error)), tmp_path).ok == passes


@pytest.mark.parametrize("name", ["resize", "float16"])
def test_kernels_that_round_otherwise_inside_pass(tmp_path, name):
    model, x = {
        "resize": (nn.Upsample(scale_factor=3, mode="bicubic"), 100 * randn(2, 3, 5, 7)),
        "float16": (nn.GELU(), torch.linspace(-6, 6, 57).half()),
    }[name]
    result = on("reference", store(tmp_path, model, x))
    assert_passes(result)
    assert result.coverage.rounded
    assert_mismatch(on(changing(lambda y: y * y.dtype.type(1.03)), tmp_path))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 1, 12, 20)])
def test_coordinates_may_be_rounded_where_an_image_is_steep(tmp_path, mode, shape):
    torch.manual_seed(5)
    store(tmp_path, nn.Upsample(scale_factor=3, mode=mode), 100 * randn(shape))
    assert_passes(on("reference", tmp_path))
    a_thousandth_of_a_pixel = changing(lambda y: y + np.gradient(y, axis=3) * np.float32(0.003))
    assert_mismatch(on(a_thousandth_of_a_pixel, tmp_path))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_resized_mask_keeps_its_ties(tmp_path, mode):
    mask = torch.zeros(1, 1, 4, 8)
    mask[..., 3:] = 0.7
    store(tmp_path, lambda x: interpolate(x, scale_factor=3, mode=mode) > 0, mask, probe=False)
    assert_mismatch(on(changing(np.ones_like), tmp_path))
