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
from onnxconform.core.result import LayerError
from onnxconform.diagnosis.ranking import describe_ranking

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
    assert printed == [
        [f"{float(r['sqnr_db']):.1f}", "dB", f"{r['layer']}  {r['node']}"] for r in rows[:5]
    ]


def excluding(quantizer, x, nodes):
    feeds = [{"input": x.numpy()}]
    if quantizer == "dynamic":
        return functools.partial(lossy.to_int8, nodes_to_exclude=nodes)
    if quantizer == "float16":
        return functools.partial(lossy.to_float16, node_block_list=nodes)
    return lossy.calibrated_on(
        feeds,
        quant_format=QuantFormat[quantizer],
        activation_type=QuantType.QUInt8,
        nodes_to_exclude=nodes,
    )


def float_weights(model):
    """By their largest values."""
    read = {name for node in model.graph.node for name in node.input}
    weights = (numpy_helper.to_array(x) for x in model.graph.initializer if x.name in read)
    return [x.max() for x in weights if x.dtype == np.float32 and x.ndim > 1]


@pytest.mark.parametrize("quantizer", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("kind", ["Gemm", "MatMul", "Conv"])
def test_excluding_the_named_node_keeps_the_layer_in_float(exporter, quantizer, kind):
    model, x = with_outlier("second")
    if kind == "Conv":
        for name in LAYERS:
            setattr(model, name, nn.Conv1d(16, 16, 3))
        model.second.weight.data[3, 5, 0] = 30
    x = x if kind == "Gemm" else x[None]
    options = {"exporter": exporter, "accept": TIGHT}
    first = check(model, x, passes=[excluding(quantizer, x, [])], **options)
    worst = first.layers[0]
    assert "submodule second" in worst.layer
    assert f"nodes: {worst.node}\n" in first.location
    assert float_weights(first.model) == []
    second = check(
        model, x, passes=[excluding(quantizer, x, [worst.node])], diagnose=False, **options
    )
    assert float_weights(second.model) == [30]


def test_blocking_the_named_node_keeps_it_in_float32(exporter):
    model, x = with_outlier("second", size=9000)
    x = x[None] * 100
    first = check(model, x, passes=[lossy.to_float16], exporter=exporter, accept=TIGHT)
    blocked = excluding("float16", x, [first.layers[0].node])
    second = check(model, x, passes=[blocked], exporter=exporter, diagnose=False)
    assert float_weights(second.model) == [9000]


@pytest.mark.parametrize("quantizer", ["dynamic", "QDQ", "QOperator"])
def test_files_are_ranked_with_the_nodes_before_the_quantizer(quantizer):
    model, x = with_outlier("second")
    x = x[None]
    wide = exported(model, x, input_names=["input"])
    narrow = check(model, x, passes=[excluding(quantizer, x, [])], diagnose=False).model
    assert oc.verify(narrow, model, x, accept=TIGHT).layers[0].node == "/second/MatMul"
    compared = oc.compare(wide, narrow, {"input": x.numpy()}, accept=TIGHT)
    assert compared.layers[0].node == "/second/MatMul"


def test_long_names_are_listed_whole_and_fewer():
    path = "model.vision_tower.vision_model.encoder.layers.{}.self_attn.out_proj"
    layers = [
        LayerError(f"submodule {path.format(n)} (Linear)", n, 1, f"/{path.format(n)}/MatMul")
        for n in range(9)
    ]
    text = describe_ranking(layers)
    assert len(text) <= 900
    assert "the worst 3 of 9" in text
    assert text.endswith(layers[2].node)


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
    assert result.location.startswith("node /MatMul_1 (MatMul)"), str(result)


def test_an_overflow_of_float16_is_ranked_where_it_happens():
    model, x = with_outlier("second", size=9000)
    result = check(model, x * 100, passes=[lossy.to_float16], accept=oc.Accuracy(cosine=0.9))
    assert result.location.startswith("submodule second (Linear) adds"), str(result)
