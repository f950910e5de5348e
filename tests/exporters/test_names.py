"""The names in a checked model are those of a plain export, and outputs have their keys'."""

import collections
import copy
import dataclasses
import runpy

import broken
import onnx
import pytest
import torch
from old_torch import fails_on_torch_29
from torch import nn, randn

import onnxconform as oc

METADATA = ("namespace", "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy")


def names_in(model, metadata=METADATA):
    nodes = [
        (n.name, *n.input, *n.output, *(x.value for x in n.metadata_props if x.key in metadata))
        for n in oc.graph.nodes(model)
    ]
    graph = model.graph
    return nodes, [[x.name for x in each] for each in (graph.input, graph.initializer)]


def outputs_of(result):
    assert result.ok, str(result)
    return [value.name for value in result.model.graph.output]


def plain_export(model, args, exporter, result, path, **options):
    weights = {weight.name for weight in result.model.graph.initializer}
    torch.onnx.export(
        model,
        args,
        path,
        dynamo=exporter == "dynamo",
        opset_version=20,
        input_names=[x.name for x in result.model.graph.input if x.name not in weights],
        output_names=outputs_of(result),
        **options,
    )
    return onnx.load(path)


class OwnState(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.example = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.weight = nn.Parameter(randn(4))
        self.register_buffer("kept", randn(4))
        self.register_buffer("unsaved", randn(4), persistent=False)
        self.plain, self.listed = randn(4), [randn(4)]

    def forward(self, x):
        y = self.example(self.model(x)) * self.weight + self.kept
        y = (y * self.unsaved + self.plain) * self.listed[0]
        return {"scores": y.sin() if self.training else y.cos()}


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Recursive(nn.Linear):
    def forward(self, x, *later):
        return x + later[0] if later else self(super().forward(x), x)


class Mutating(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        self.scale = 2.0
        self.last.copy_(x[0, 0])
        return super().forward(x) * self.scale + self.last


class OwnTrain(nn.Linear):
    def train(self, mode=True):
        self.scale = 3.0 if mode else 2.0
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.scale


def hooked():
    model = nn.Sequential(nn.Linear(4, 4))
    model.register_forward_pre_hook(lambda _, args: args[0].sin())
    model.register_forward_hook(lambda _, args, y: {"shifted": y + args[0]})
    return model


MODELS = {
    "sequential": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)),
    "linear": lambda: nn.Linear(4, 2),
    "lstm": lambda: nn.LSTM(4, 3),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    "own state": OwnState,
    "shared": Shared,
    "shared in a sequence": lambda: nn.Sequential(Shared(), same := nn.Tanh(), Shared(), same),
    "recursive": lambda: Recursive(4, 4),
    "mutating": Mutating,
    "own train": lambda: OwnTrain(4, 4),
    "hooked": hooked,
    "graph module": lambda: torch.fx.symbolic_trace(Shared()),
}


BEYOND_DYNAMO_29 = {
    "lstm": "it declares the LSTM's state with an axis too many",
    "mutating": "it refuses an attribute that is set in forward",
}


def expect_old_faults(request, exporter, kind):
    if exporter == "dynamo" and kind in BEYOND_DYNAMO_29:
        request.applymarker(fails_on_torch_29(BEYOND_DYNAMO_29[kind]))


@pytest.mark.parametrize("kind", MODELS)
def test_names_are_those_of_a_plain_export(exporter, kind, tmp_path, request):
    expect_old_faults(request, exporter, kind)
    model, args = MODELS[kind](), (randn(2, 3, 4),)
    result = oc.check(model, args, exporter=exporter, probe=False)
    plain = plain_export(model.eval(), args, exporter, result, tmp_path / "plain.onnx")
    assert names_in(result.model) == names_in(plain)


def test_an_exported_program_keeps_its_names(tmp_path):
    args = (randn(2, 4),)
    program = torch.export.export(MODELS["sequential"](), args)
    result = oc.check(program, args, exporter="dynamo", probe=False)
    plain = plain_export(program, args, "dynamo", result, tmp_path / "plain.onnx")
    assert names_in(result.model) == names_in(plain)


class Untraceable(OwnState):
    def forward(self, x):
        assert torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting()
        return super().forward(x)


def test_names_after_a_fall_back_on_strict_tracing(tmp_path):
    model, args = Untraceable().eval(), (randn(2, 4),)
    result = oc.check(model, args, exporter="dynamo", probe=False)
    plain = plain_export(model, args, "dynamo", result, tmp_path / "plain.onnx")
    assert names_in(result.model) == names_in(plain)


@pytest.mark.parametrize("kind", ["own state", "lstm"])
def test_an_exporter_of_ones_own_gets_them_even_from_a_copy(exporter, kind, tmp_path, request):
    expect_old_faults(request, exporter, kind)

    def export(request):
        path = request.scratch / "model.onnx"
        torch.onnx.export(
            copy.deepcopy(request.model),
            request.args,
            path,
            dynamo=exporter == "dynamo",
            opset_version=request.opset_version,
            input_names=request.input_names,
            output_names=request.output_names,
            keep_initializers_as_inputs=True,
        )
        return path

    model, args, style = (
        MODELS[kind]().eval(),
        (randn(2, 3, 4),),
        {"keep_initializers_as_inputs": True},
    )
    result = oc.check(model, args, exporter=export, probe=False, **style)
    plain = plain_export(model, args, exporter, result, tmp_path / "plain.onnx", **style)
    assert names_in(result.model) == names_in(plain)


def test_a_function_names_its_modules_after_their_variables(exporter):
    head = nn.Linear(4, 2)
    result = oc.check(lambda x: head(x), randn(2, 4), exporter=exporter, probe=False)
    assert {x.name for x in result.model.graph.initializer} == {"head.weight", "head.bias"}


def test_an_error_does_not_mention_the_wrapper(exporter):
    class Branching(nn.Module):
        def forward(self, x):
            return torch.linalg.eig(x)[0].real if x.sum() > 0 else x

    result = oc.check(nn.Sequential(Branching()), torch.ones(2, 2), exporter=exporter)
    assert not result.ok
    for word in ("Flat", "_behind", "model.model", "L['self'].model"):
        assert word not in result.message


class Namesakes(nn.Linear):
    def forward(self, weight, bias):
        return super().forward(oc.as_output("kept", weight * 2)) * bias + self.kept


@pytest.mark.parametrize("folding", [False, True])
@pytest.mark.parametrize("as_inputs", [False, True])
def test_inputs_and_outputs_may_be_called_what_weights_are(exporter, folding, as_inputs):
    model = Namesakes(4, 4)
    model.register_buffer("kept", randn(4))
    result = oc.check(
        model,
        (randn(4, 4), randn(4)),
        exporter=exporter,
        dynamic_axes={"weight": {0: "n"}},
        do_constant_folding=folding,
        keep_initializers_as_inputs=as_inputs,
    )
    assert outputs_of(result) == ["output_0", "kept"]
    assert [x.name for x in result.model.graph.input[:2]] == ["weight", "bias"]


class WithDefault(OwnState):
    def forward(self, x, twice=True):
        return super().forward(x)["scores"] * (2 if twice is True else 1)


def closure():
    head, scale = nn.Linear(4, 2), nn.Parameter(randn(2))
    return lambda x: head(x) * scale


@pytest.mark.parametrize("make", [MODELS["sequential"], WithDefault, closure])
def test_a_bundles_script_exports_the_same_names(exporter, make, tmp_path, monkeypatch):
    real = torch.onnx.export
    exports = []

    def faulty(model, args, destination, **options):
        real(model, args, tmp_path / "right.onnx", **options)
        exports.append(onnx.load(tmp_path / "right.onnx"))
        onnx.save(broken.negate(copy.deepcopy(exports[-1])), destination)

    monkeypatch.setattr(torch.onnx, "export", faulty)
    options = {"exporter": exporter, "artifacts": tmp_path, "isolate": False, "diagnose": False}
    script = oc.check(make(), randn(2, 3, 4), **options).bundle / "repro.py"
    assert "torch.onnx.export(" in script.read_text()
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        runpy.run_path(str(script))
    assert names_in(exports[-1], METADATA[1:2]) == names_in(exports[0], METADATA[1:2])


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Fields:
    logits: torch.Tensor
    hidden: tuple


OUTPUTS = {
    "tuple": (lambda a, b: (a, b), ["output_0", "output_1"]),
    "named tuple": (Pair, ["first", "second"]),
    "dataclass": (lambda a, b: Fields(a, (b,)), ["logits", "hidden.0"]),
    "nested": (lambda a, b: {"left": {"box": a}, "right": {"box": b}}, ["left.box", "right.box"]),
    "mixed": (lambda a, b: (a, {"loss": b}), ["output_0", "1.loss"]),
    "odd": (lambda a, b: {"class scores/é:0": a, "1st": b}, ["class scores/é:0", "1st"]),
    "numbers": (lambda a, b: {7: a, "3": b}, ["output_0", "output_1"]),
    "empty": (lambda a, b: {"": a, "output_0": b}, ["output_0_", "output_0"]),
    "an input's": (lambda a, b: {"x": a, "x_": b}, ["x__", "x_"]),
    "spelt alike": (lambda a, b: {"a.b": a, "a": {"b": b}}, ["a.b", "a.b_"]),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs_are_named_after_keys_and_fields(exporter, kind):
    pack, names = OUTPUTS[kind]
    model, x = lambda x: pack(x.sin(), x.cos()), randn(3)
    result = oc.check(model, x, exporter=exporter, probe=False)
    assert outputs_of(result) == names
    assert oc.verify(result.model, model, x, probe=False).ok


def test_keys_give_way_to_the_callers_names_and_to_weights(exporter):
    class Model(nn.Linear):
        def forward(self, x):
            y = oc.as_output("extra", super().forward(x))
            return {"a": y + 1, "b": y + 2, "extra": y + 3, "weight": y + 4}

    def named(**options):
        return outputs_of(oc.check(Model(2, 2), randn(2), exporter=exporter, **options))

    assert named() == ["a", "b", "extra_", "weight_", "extra"]
    assert named(output_names=["extra_"]) == ["extra_", "b", "extra__", "weight_", "extra"]


@pytest.mark.parametrize("flatten", [True, False])
def test_keys_may_be_the_names_of_operators(exporter, flatten):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            return {"tanh": y + y.mean(), "mean": y.tanh(), "linear": y * 2}

    axes = {"x": {0: "n"}, "linear": {0: "n"}}
    result = oc.check(
        Model(4, 4), randn(2, 4), exporter=exporter, dynamic_axes=axes, flatten=flatten
    )
    assert outputs_of(result) == ["tanh", "mean", "linear"]


@pytest.mark.parametrize(
    "option",
    [
        {"dynamic_axes": {"output_0": [0]}},
        {"outputs": ["output_0"]},
        {"accept": {"output_0": oc.Accuracy(cosine=0.9)}},
    ],
)
def test_a_number_for_an_output_that_has_a_key_is_refused(option):
    with pytest.raises(oc.UsageError, match=r"output_0.*logits"):
        oc.check(lambda x: {"logits": x.sin()}, randn(3), exporter="torchscript", **option)
