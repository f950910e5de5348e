"""Which layer adds the most error."""

import csv
import functools
from collections import OrderedDict

import lossy
import numpy as np
import pytest
import torch
from onnx import numpy_helper
from onnx_files import anonymous, exported, with_changed_weight
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

import onnxconform as oc

check = functools.partial(oc.check, exporter="torchscript", probe=False)
TIGHT = oc.Accuracy(sqnr_db=80)
LAYERS = ["first", "second", "third"]


def with_outlier(layer, size=30):
    parts = OrderedDict()
    for name in LAYERS:
        parts |= {name: nn.Linear(32, 32), f"after_{name}": nn.ReLU()}
    parts.popitem()
    parts[layer].weight.data[3, 5] = size
    return nn.Sequential(parts), torch.randn(16, 32)


def weights_rounded(model):
    """int8 as a user may try it out, with no operator that gives it away."""
    for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 2):
        values = numpy_helper.to_array(tensor)
        step = np.abs(values).max() / 127
        tensor.CopyFrom(numpy_helper.from_array(np.round(values / step) * step, tensor.name))
    return model


QUANTIZERS = {
    "dynamic": lambda x: lossy.to_int8,
    "qdq": lambda x: lossy.calibrated_on([{"input": x.numpy()}]),
    "integer operators": lambda x: lossy.calibrated_on(
        [{"input": x.numpy()}], quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8
    ),
    "weights alone": lambda x: weights_rounded,
}


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("size", [5, 1000])
def test_the_layer_with_the_outlier_comes_first(quantizer, layer, size):
    model, x = with_outlier(layer, size)
    result = check(model, x, passes=[QUANTIZERS[quantizer](x)])
    assert result.location.startswith(f"submodule {layer} (Linear) adds the most error\n"), result


def test_the_worst_few_are_printed_and_the_bundle_has_them_all(tmp_path):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(9)))
    result = check(model, torch.randn(4, 8), passes=[lossy.to_int8], artifacts=tmp_path)
    with (result.bundle / "layers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["layer"] for row in rows} >= {f"submodule {n} (Linear)" for n in range(9)}
    decibels = [float(row["sqnr_db"]) for row in rows]
    assert decibels == sorted(decibels)
    printed = [line.split(maxsplit=2) for line in result.location.splitlines()[3:]]
    assert printed == [[f"{float(r['sqnr_db']):.1f}", "dB", r["layer"]] for r in rows[:5]]


def test_a_layers_figure_is_its_error_on_the_same_input():
    model, x = with_outlier("first", size=2)
    result = check(model, x, passes=[weights_rounded], accept=TIGHT)
    step = model.third.weight.abs().max() / 127
    hidden = model[:-1](x)
    rounded = nn.functional.linear(
        hidden, (model.third.weight / step).round() * step, model.third.bias
    )
    by_hand = lossy.metrics_by_hand([model(x).detach()], [rounded.detach()])
    [third] = (row for row in result.layers if "third" in row.layer)
    assert third.sqnr_db == pytest.approx(by_hand["sqnr_db"], abs=0.5)


def test_a_convolution_folded_with_its_batch_norm_is_not_taken_for_a_loss():
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))))
    for norm in model[1::2]:
        norm.running_var.uniform_(0.3, 3)
        norm.running_mean.normal_()
    model[2].weight.data[0, 0, 0, 0] = 9
    x = torch.randn(2, 4, 12, 12)
    result = check(model, x, passes=[lossy.calibrated_on([{"input": x.numpy()}])], accept=TIGHT)
    assert result.location.startswith("submodule 2 (Conv2d) adds"), str(result)
    assert not any("BatchNorm" in row.layer for row in result.layers)
    assert result.layers[1].sqnr_db > 25


def test_files_are_ranked_without_names(tmp_path):
    model, x = with_outlier("second")
    wide = exported(model, x, input_names=["input"])
    narrow = anonymous(check(model, x, passes=[lossy.to_int8], diagnose=False).model)
    verified = oc.verify(narrow, model, x, accept=TIGHT)
    assert verified.location.startswith("submodule second (Linear) adds")
    compared = oc.compare(wide, narrow, {"input": x.numpy()}, accept=TIGHT)
    assert compared.location.startswith("node /second/Gemm (Gemm) of second adds")


def test_layers_with_small_biases_are_not_charged_with_an_earlier_error():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))), torch.randn(2, 3, 8)
    for layer in model:
        nn.init.orthogonal_(layer.weight)
        nn.init.normal_(layer.bias, std=1e-3)
    x += 10  # So that the changed weight moves each channel one way, as a bias does.
    changed, _ = with_changed_weight(exported(model, x), model[0].weight)
    layers = oc.verify(changed, model, x, accept=TIGHT).layers
    assert [row.layer for row in layers if row.sqnr_db < 100] == ["submodule 0 (Linear)"]


def test_a_function_is_ranked_by_the_nodes_of_its_export():
    first, second, third = (nn.Parameter(torch.randn(16, 16)) for _ in range(3))
    second.data[0, 0] = 500
    result = check(lambda x: x @ first @ second @ third, torch.randn(4, 16), passes=[lossy.to_int8])
    assert result.location.startswith("node /model/MatMul_1 (MatMul)"), str(result)


def test_an_overflow_of_float16_is_ranked_where_it_happens():
    model, x = with_outlier("second", size=9000)
    result = check(model, x * 100, passes=[lossy.to_float16], accept=oc.Accuracy(cosine=0.9))
    assert result.location.startswith("submodule second (Linear) adds"), str(result)
