"""Location goes by values, so each model here is stripped of its names."""

import functools

import broken
import pytest
import torch
from onnx_files import anonymous, exported, parsed, with_changed_weight
from torch import nn, randn

import onnxconform as oc


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))
        self.norm = nn.LayerNorm(8)
        nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, x, mask):
        q, k, v = self.query(x), self.key(x), self.value(x)
        scores = (q @ k.transpose(1, 2)).masked_fill(mask, -1e4)
        return self.norm(x + self.out(scores.softmax(-1) @ v))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(16, 8)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x, mask[:, None] == 0)
        return x


def encoder():
    model, args = Encoder(), (torch.randint(20, (2, 5)), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]))
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    return model, args, exported(model, args, input_names=list(axes), dynamic_axes=axes)


@pytest.mark.parametrize(
    "path",
    ["words", "places", "layers.0.query", "layers.1.value", "layers.1.norm", "layers.2.out"],
)
def test_a_changed_weight_is_found_without_names(path):
    model, args, proto = encoder()
    submodule = model.get_submodule(path)
    changed, reader = with_changed_weight(proto, submodule.weight)
    line, place, nodes = oc.verify(changed, model, args).location.splitlines()
    assert f"self.{path.split('.')[-1]}(" in line
    assert place.endswith(f", in submodule {path} ({type(submodule).__name__})")
    assert reader in nodes
    assert oc.compare(proto, changed).location.splitlines()[1] == f"nodes: {reader}"


def test_so_is_one_changed_element():
    def change(values):
        values.flat[abs(values).argmax()] *= 1.05
        return values

    model, args, proto = encoder()
    changed, reader = with_changed_weight(proto, model.layers[1].value.weight, change)
    assert reader in oc.verify(changed, model, args).location
    assert reader in oc.compare(proto, changed).location


@pytest.mark.parametrize("change", [lambda w: w * 1.05, lambda w: -w], ids=["slight", "gross"])
def test_two_files_from_different_exporters(change):
    model, args, proto = encoder()
    other = oc.run_model_test(model, args, exporter="dynamo", probe=False).model
    changed, reader = with_changed_weight(proto, model.layers[1].key.weight, change)
    assert f"nodes: {reader}" in oc.compare(other, changed, [x.numpy() for x in args]).location


def test_layers_that_were_fused_before_the_fault_are_passed_over():
    model = nn.Sequential(
        *(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.Linear(4, 4), nn.Tanh()),
    )
    model[1].running_var.fill_(3)
    x = randn(2, 2, 4)
    changed, _ = with_changed_weight(exported(model, (x,)), model[4].weight)
    assert "in submodule 4 (Linear)" in oc.verify(changed, model, x).location


def test_a_fault_in_a_folded_batch_norm_names_both_layers():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh()), randn(2, 2, 4)
    model[1].running_var.fill_(2)
    proto = anonymous(exported(model, (x,)))
    model[1].running_var.fill_(3)
    _, place, nodes = oc.verify(proto, model, x).location.splitlines()
    assert "in submodule 0 (Conv1d); or submodule 1 (BatchNorm1d), which is folded into it" in place
    assert nodes == "nodes: n0 (Conv)"


class KeepsAFrozenNumberOfRows(nn.Module):
    def forward(self, x):
        return x[:, :, : int(x.shape[2]) // 2] * 2


@pytest.mark.parametrize("passes", [[], [anonymous]], ids=["named", "anonymous"])
@pytest.mark.parametrize(
    "tail",
    [
        lambda: [nn.Linear(6, 2)],
        lambda: [nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)],
    ],
    ids=["other shape out", "pooled to the same shape"],
)
def test_a_submodule_that_returns_another_shape(passes, tail):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), KeepsAFrozenNumberOfRows(), *tail())
    options = {"exporter": "torchscript", "dynamic_axes": {"input": [2]}, "passes": passes}
    result = oc.check(model, randn(1, 1, 6, 6), **options)
    assert "in submodule 1 (KeepsAFrozenNumberOfRows)" in result.location
    assert "int(x.shape[2])" in result.location


def test_a_node_that_gives_another_shape():
    graph = "g (float[4, 6] x) => (float[a, b] y) {{ e = Exp(x) r = {} y = Tanh(r) }}"
    right, wrong = (parsed(graph.format(step)) for step in ("Transpose(e)", "Flatten<axis=0>(e)"))
    assert oc.compare(right, wrong).location.endswith("nodes: r (Flatten)")


def test_a_value_written_through_a_view_is_followed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            y = torch.zeros(4, 3)
            y[:2] = self.first(x)
            y[2:].copy_(x)
            return self.second(y)

    model = Model()
    change = functools.partial(broken.scale_initializer, shape=(3, 3), factor=1.05)
    result = oc.check(model, randn(2, 3), passes=[change, anonymous])
    assert "in submodule first (Linear)" in result.location


def test_an_error_in_the_search_is_a_note():
    def backend(request):
        if len(request.model.graph.output) > 1:
            raise RuntimeError("one output at most")
        return broken.backend_with_sigmoid_for_tanh(request)

    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    options = {"exporter": "torchscript", "passes": [broken.negate], "backend": backend}
    result = oc.check(model, randn(2, 3), **options)
    assert (result.verdict, result.blame, result.location) == ("mismatch", "optimizer", "")
    assert result.notes[0].startswith("the search for the location failed")
    assert "one output at most" in result.notes[0]
