"""The forms that models, inputs and outputs may take."""

import collections
import dataclasses
import functools
import types

import broken
import pytest
import torch
from old_torch import fails_on_torch_29
from torch import nn, randn
from torch.utils import _pytree as pytree

import onnxconform as oc
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.wrappers import flattened

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: torch.Tensor
    scale: float = 2.0


class Box:
    def __init__(self, content):
        self.content = content


pytree.register_pytree_node(Box, lambda box: ([box.content], None), lambda items, _: Box(*items))
SHARED = nn.Linear(3, 2)


def twice(x):
    return x, x


FORMS = {
    "one tensor": lambda: (torch.tanh, randn(3)),
    "list of arguments": lambda: (torch.sub, [randn(3), randn(3)]),
    "no inputs": lambda: (lambda: torch.arange(3), ()),
    "nested": lambda: (
        lambda a, b: [a[0] - a[1][0], (b["k"],)],
        ((randn(2), [randn(2)]), {"k": randn(1)}),
    ),
    "named tuple": lambda: (lambda p: Pair(p.second, p.first - 1), (Pair(randn(2), randn(3)),)),
    "dataclass": lambda: (lambda b: Batch(b.values * b.scale), (Batch(randn(2), 3.0),)),
    "pytree": lambda: (lambda box: Box(box.content + 1), (Box(randn(2)),)),
    "user dict": lambda: (lambda d: d["a"] * 2, (collections.UserDict(a=randn(2)),)),
    "tensor key": lambda: (lambda d: [k - v for k, v in d.items()], ({randn(2): randn(2)},)),
    "not tensors": lambda: (
        lambda x, n, s, o: x * n if s == "on" and o is None else x,
        (randn(2), 2.5, "on", None),
    ),
    "unused": lambda: (lambda x, y, z: z + y.shape[0], (randn(2), randn(3), randn(4))),
    "one tensor twice": lambda: (lambda a, b: a - b, twice(randn(3))),
    "one output twice": lambda: (lambda x: twice(x + 1), randn(3)),
    "input as output": lambda: (lambda x, y: (y, x + 1), (randn(3), randn(2))),
    "input written to": lambda: (lambda x: x.add_(1) * 2, randn(3)),
    "numbers and None out": lambda: (lambda x: (x + 1, None, x.shape[0], 0.5, True), randn(3)),
    "key like an operator": lambda: (lambda x: {"tanh": x.tanh().tanh()}, randn(3)),
    "parameter like an operator": lambda: (lambda add, mul: (add + mul + 1) * mul, twice(randn(3))),
    "requires grad": lambda: (torch.sin, randn(3, requires_grad=True) * 2),
    "not contiguous": lambda: (torch.sin, randn(3, 4).t()),
    "global module": lambda: (lambda x: SHARED(x), randn(1, 3)),
    "bound method": lambda: (nn.Linear(3, 2).forward, randn(1, 3)),
    "partial": lambda: (functools.partial(lambda m, x: m(x), nn.Linear(3, 2)), randn(1, 3)),
    "float16": lambda: (torch.sigmoid, randn(5).half()),
    "bfloat16": lambda: (lambda x: (x.float() * 3).bfloat16(), randn(5).bfloat16()),
    "float64": lambda: (torch.sqrt, torch.rand(5).double()),
}


@pytest.mark.parametrize("form", FORMS)
def test_form(form, exporter, request):
    if exporter == "dynamo" and form in ("nested", "named tuple", "input as output"):
        request.applymarker(fails_on_torch_29("it renames an input that is also an output"))
    assert oc.run_model_test(*FORMS[form](), exporter=exporter).ok


def test_tensors_hidden_in_an_argument_are_noted():
    cache = types.SimpleNamespace(keys=randn(3))
    result = oc.check(lambda x, cache: x + cache.keys, (randn(3), cache), exporter="torchscript")
    assert result.notes[0].startswith("cache is a SimpleNamespace, whose values are fixed")


def test_complex_inputs_and_outputs():
    assert oc.run_model_test(lambda z: z * z, randn(3, dtype=torch.complex64)).ok


@pytest.mark.parametrize("flatten", [True, False])
def test_keywords_out_of_order(exporter, flatten):
    def model(x, scale=3.0, *, first, second):
        return x * scale + first - 2 * second

    class Model(nn.Module):
        def forward(self, x, scale=3.0, first=None, second=None):
            return model(x, scale, first=first, second=second)

    kwargs = {"second": randn(3), "first": randn(3)}
    result = oc.run_model_test(Model(), randn(3), kwargs, exporter=exporter, flatten=flatten)
    names = [value.name for value in result.model.graph.input]
    assert [name for name in names if name != "scale"] == ["x", "first", "second"]


def test_names_that_list_the_keywords_go_to_those_keywords(exporter):
    kwargs = {"b": randn(2), "a": randn(3)}
    result = oc.run_model_test(
        lambda a, b: torch.cat([a, b]), (), kwargs, input_names=list(kwargs), exporter=exporter
    )
    sizes = {v.name: v.type.tensor_type.shape.dim[0].dim_value for v in result.model.graph.input}
    assert sizes == {"a": 3, "b": 2}


def test_unflattened_call_with_a_number_and_a_trailing_dict(exporter):
    args = (2.0, randn(3), {"k": randn(3)})
    assert oc.run_model_test(
        lambda n, x, d: x * n - d["k"], args, exporter=exporter, flatten=False
    ).ok


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("isolate", [False, True])
def test_scripted_module(isolate):
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.ReLU()))
    assert oc.run_model_test(model, randn(2, 3), exporter="torchscript", isolate=isolate).ok


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(norm, isolate):
    model = norm(nn.Linear(3, 2))
    assert oc.run_model_test(model, randn(2, 3), exporter="torchscript", isolate=isolate).ok


def test_transformer_encoder_is_compared_off_its_fast_path(exporter):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    kwargs = {"src_key_padding_mask": padding}
    assert oc.run_model_test(encoder, randn(2, 3, 4), kwargs, exporter=exporter).ok


def test_modules_in_a_closure_become_initializers(exporter):
    layers = [nn.Linear(3, 4), nn.Linear(4, 5)]
    result = oc.run_model_test(lambda x: layers[1](layers[0](x)), randn(2, 3), exporter=exporter)
    assert len(result.model.graph.initializer) == 4


def test_state_dict_is_loaded_into_the_copy_only():
    model, other = nn.Linear(3, 2), nn.Linear(3, 2)
    result = oc.check(model, randn(1, 3), exporter="torchscript", state_dict=other.state_dict())
    oc.graph.assert_constant(result.model, other.bias.detach().numpy())
    assert not torch.equal(model.bias, other.bias)


def test_a_mismatch_names_the_output_by_its_path():
    def model(x):
        return {"logits": [Pair(x + 1, x)]}

    result = oc.check(model, randn(3), exporter="torchscript", passes=[broken.negate])
    assert result.message.startswith('out["logits"][0].first: 3 of 3 values differ')


@pytest.mark.parametrize(
    "holder",
    [
        pytest.param(lambda x: collections.namedtuple("Held", "values")(x), id="named tuple"),
        pytest.param(Batch, marks=fails_on_torch_29("it cannot trace a dataclass's copy")),
    ],
)
def test_the_wrapper_does_not_stop_the_exporter_from_falling_back_on_strict_tracing(holder):
    class Model(nn.Module):
        def forward(self, pair, batch):
            return {"sum": Pair(pair.first + batch["k"][0].values, None)}

    call = Call.of(Model(), (Pair(randn(2), 1), {"k": [holder(randn(2))]}))
    flat = flattened(Model(), call, ["a", "b"])
    program = torch.export.export(flat, tuple(call.tensors), strict=True)
    assert torch.equal(program.module()(*call.tensors)[0], sum(call.tensors))


def test_further_inputs_may_name_every_argument():
    def model(x, *, mask):
        return x * mask

    example = (model, randn(3), {"mask": randn(3)})
    options = {"exporter": "torchscript", "dynamic_axes": {"x": {0: "n"}, "mask": {0: "n"}}}
    longer = {"mask": randn(9), "x": randn(9)}
    assert oc.check(*example, test_with_inputs=[longer], **options).ok
    with pytest.raises(oc.UsageError, match="as a dict with the keys x, mask"):
        oc.check(*example, test_with_inputs=[(randn(9), {"mask": randn(9)})], **options)


def test_a_further_input_may_be_the_one_dict_that_the_model_takes():
    def model(x):
        return x["x"] * 2

    options = {"exporter": "torchscript", "test_with_inputs": [{"x": randn(3)}]}
    assert oc.check(model, ({"x": randn(3)},), **options).ok


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("method", [torch.Tensor.mul, torch.Tensor.__rmul__])
def test_a_method_of_tensors_is_a_model(exporter, method, isolate):
    inputs = (torch.randn(3), torch.randn(3))
    assert oc.check(method, inputs, exporter=exporter, isolate=isolate).ok
