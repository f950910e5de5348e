"""A check runs copies of the model, which must behave as the model does."""

import types

import pytest
import torch
from torch import nn, randn

import onnxconform as oc

needs_scripting = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="cannot script")
ACTIVATIONS = {}
RECORD = types.SimpleNamespace()
latest = None


def keeping(name):
    def hook(module, args, output):
        ACTIVATIONS[name] = output

    return hook


def assigning():
    def hook(module, args, output):
        global latest
        latest = output

    return hook


class Hooked(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.first.register_forward_hook(hook)

    def forward(self, x):
        return self.second(self.first(x).relu()) + self.skipped()


class ByDict(Hooked):
    def skipped(self):
        return ACTIVATIONS["first"]


class ByAttribute(Hooked):
    def __init__(self, hook):
        super().__init__(hook)
        self.activations = ACTIVATIONS

    def skipped(self):
        return self.activations["first"]


class ByObject(Hooked):
    def skipped(self):
        return RECORD.value


class ByGlobal(Hooked):
    def skipped(self):
        return latest


def by_closure():
    seen = []

    class ByList(Hooked):
        def skipped(self):
            return seen[-1]

    return ByList(lambda module, args, output: seen.append(output))


def by_nonlocal():
    value = None

    def hook(module, args, output):
        nonlocal value
        value = output

    class ByCell(Hooked):
        def skipped(self):
            return value

    return ByCell(hook)


HOOKED = {
    "dict": lambda: ByDict(keeping("first")),
    "attribute": lambda: ByAttribute(keeping("first")),
    "object": lambda: ByObject(lambda module, args, output: setattr(RECORD, "value", output)),
    "global": lambda: ByGlobal(assigning()),
    "closure": by_closure,
    "nonlocal": by_nonlocal,
}


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("kind", HOOKED)
def test_an_activation_that_a_hook_hands_to_forward(kind, called_before, isolate):
    ACTIVATIONS.clear()
    model, x, other = HOOKED[kind](), randn(2, 3), randn(2, 3)
    if called_before:
        model(x)
    before = dict(ACTIVATIONS)
    options = {"exporter": "torchscript", "isolate": isolate}
    graph = oc.run_model_test(model, x, **options).model
    assert list(map(id, ACTIVATIONS.values())) == list(map(id, before.values()))
    [actual] = oc.compare(graph, graph, other.numpy()).outputs
    torch.testing.assert_close(torch.from_numpy(actual), model(other))


def test_no_fake_tensor_is_left_in_the_users_dict():
    ACTIVATIONS.clear()
    oc.run_model_test(ByDict(keeping("first")), randn(2, 3), exporter="dynamo")
    assert ACTIVATIONS == {}


@needs_scripting
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("isolate", [False, True])
def test_defaults_and_keywords_of_a_scripted_module(isolate):
    class Model(nn.Module):
        def forward(self, x, y: torch.Tensor | None = torch.ones(2, 3), times: int = 2):  # noqa: B008
            return x * times if y is None else (x - y) * times

    model, x = torch.jit.script(Model()), randn(2, 3)
    for kwargs in (None, {"times": 5}):
        options = {"exporter": "torchscript", "isolate": isolate, "test_with_inputs": [-x]}
        result = oc.run_model_test(model, x, kwargs, **options)
        torch.testing.assert_close(torch.from_numpy(result.outputs[0]), model(x, **kwargs or {}))


def test_a_tensor_as_the_default_of_an_unflattened_module():
    class Model(nn.Module):
        def forward(self, x, shift=torch.ones(3), y=None):  # noqa: B008
            return (x + shift) * y

    options = {"exporter": "torchscript", "flatten": False}
    assert oc.run_model_test(Model(), randn(3), {"y": randn(3)}, **options).ok


@pytest.mark.parametrize("isolate", [False, True])
def test_lazy_buffers(exporter, isolate):
    norm = nn.LazyBatchNorm1d(affine=False)
    assert oc.run_model_test(norm, randn(2, 3), exporter=exporter, isolate=isolate).ok
    assert oc.run_model_test(lambda x: norm(x) + 1, randn(2, 3), exporter=exporter).ok
    assert norm.has_uninitialized_params()
