"""Each kind of failure names its line, which here is the one that ends in `# Here.`."""

import functools
import inspect
import math
import random

import broken
import numpy as np
import onnx
import pytest
import torch
from onnx_files import anonymous, exported
from planted import traced
from torch import nn, randn
from torch.nn import functional as F

import onnxconform as oc
from onnxconform.pytorch.wrappers import as_module

ROWS = {"dynamic_axes": {"x": {0: "rows"}}}


def assert_at(code, result, *words):
    lines, first = inspect.getsourcelines(code)
    [(number, line)] = (each for each in enumerate(lines, first) if "# Here." in each[1])
    assert result.location.startswith(f"{__file__}:{number}: {line.strip()}\n"), str(result)
    assert all(word in str(result) for word in words), str(result)


def normalized(x):
    power = x.pow(2).mean(1, keepdim=True)
    guarded = power + 1e-8  # Here.
    return x * torch.rsqrt(guarded)


class PixelNorm(nn.Module):
    def forward(self, x):
        return normalized(x) * 2


def test_an_addition_that_the_optimizer_removes():
    result = oc.check(nn.Sequential(nn.Tanh(), PixelNorm()), randn(4, 4, 4))
    place = "aten.add, in submodule 1 (PixelNorm); the graph has no node for it"
    assert_at(normalized, result, place, "with only the rule add_0_rule left out of it: right")


def test_it_is_not_put_on_the_logarithm_that_magnifies_it():
    def entropy(x):
        p = x.softmax(-1)
        guarded = p + 1e-8  # Here.
        return -(p * guarded.log()).sum(-1)

    assert_at(entropy, oc.check(entropy, randn(2, 8)), "aten.add")


def test_a_pass_of_the_optimizer_is_named():
    weight = nn.Parameter(torch.arange(1.0, 6).view(1, 1, 5))

    def model(x):
        pooled = F.avg_pool1d(weight, 2, ceil_mode=True)  # Here.
        return x + pooled

    assert_at(model, oc.check(model, randn(3)), "with only the pass FoldConstantsPass left out")


def rolled(x):
    y = x.exp()
    earlier = y.roll(7, 0)  # Here.
    return y - earlier


def written_through_a_view(x):
    y = x * 2
    flat = y.view(-1)
    flat.add_(1)  # Here.
    return y.sin()


def with_a_wrong_mask(x):
    counts = (x * 0).long() + torch.tensor([3, -3])
    mask = counts.any(1)  # Here.
    return torch.where(mask[:, None], x, -x).exp()


def written_through_data(x):
    y = x * 2
    y.data.masked_fill_(x > 0, -5.0)  # Here.
    return y.sin()


@pytest.mark.parametrize(
    "model", [rolled, written_through_a_view, written_through_data, with_a_wrong_mask]
)
def test_a_wrong_view_or_mask_is_not_put_on_its_reader(model):
    assert_at(model, traced(model, randn(3, 2)))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script")
def test_a_scripted_helper_is_put_on_its_call():
    helper = torch.jit.script(rolled)

    def model(x):
        y = helper(x.tanh())  # Here.
        return y + 1

    assert_at(model, traced(model, randn(3, 2)), "aten.roll")


def test_a_function_that_is_sent_to_another_process_keeps_its_file():
    def model(x):
        return x.roll(7, 0)  # Here.

    assert_at(model, traced(model, randn(3), isolate=True))


def test_a_model_that_is_all_torchs_gets_the_line_of_the_check():
    model = nn.Sequential(nn.Tanh(), nn.AvgPool2d(2, divisor_override=1))
    result = oc.check(model, randn(1, 1, 4, 4), exporter="torchscript")  # Here.
    words = "aten.avg_pool2d, in submodule 1 (AvgPool2d)", "this is the line of the check"
    assert_at(test_a_model_that_is_all_torchs_gets_the_line_of_the_check, result, *words)


def test_a_node_that_spoils_a_right_result_is_put_on_its_maker():
    def model(x):
        y = x.exp()  # Here.
        z = F.dropout(y, training=False)
        return z.sin()

    proto = anonymous(exported(as_module(model), (x := randn(3, 4),)))
    spoilt = onnx.helper.make_node("Sqrt", ["right"], proto.graph.node[0].output)
    proto.graph.node[0].output[0] = "right"
    proto.graph.node.insert(1, spoilt)
    assert_at(model, oc.verify(proto, model, x), "(Sqrt)")


def test_a_wrong_range_is_not_put_on_the_size_that_it_reads():
    def model(x):
        length = x.shape[1]
        positions = torch.arange(length)  # Here.
        return x.sin() + positions[None] * 2

    axes = {"input_names": ["x"], "dynamic_axes": {"x": {1: "length"}}}
    proto = anonymous(exported(as_module(model), (x := randn(1, 5),), **axes))
    [node] = (node for node in proto.graph.node if node.op_type == "Range")
    node.input[1:] = node.input[:0:-1]
    assert_at(model, oc.verify(proto, model, x), "aten.arange")


def test_a_size_that_the_exporter_itself_freezes():
    def model(x):
        halves = x.unflatten(0, (2, -1))
        length = halves.size(1)  # Here.
        return halves.sum(1) / length

    assert_at(model, traced(model, randn(14), **ROWS), "aten.size")


def test_a_literal_is_not_blamed_for_its_reader():
    def model(x):
        weight = torch.tensor([[[1.0, 2, 3]]])
        pooled = F.avg_pool1d(weight, 2, ceil_mode=True)  # Here.
        return x + pooled

    assert_at(model, oc.check(model, randn(2)), "aten.avg_pool1d")


def test_the_first_of_many_like_layers():
    def model(x):
        y = x.tanh()  # Here.
        return y.tanh().tanh().tanh()

    assert_at(model, traced(model, randn(3, 4), backend=broken.backend_with_sigmoid_for_tanh))


def test_a_runtime_that_loses_a_tiny_value():
    def model(x):
        p = x.sigmoid()  # Here.
        return p.log()

    assert_at(model, traced(model, torch.tensor([2.0, -25])), "blame: runtime", "aten.sigmoid")


def by_a_branch(x):
    y = x.exp()
    if x.sum() > 0:  # Here.
        y = y * 3
    return y.sin()


def by_item(x):
    largest = x.abs().max().item()  # Here.
    return x.cos() / largest


def by_int(x):
    rows = int(x.shape[0])  # Here.
    y = x.relu() + 1
    return y.reshape(rows, 2, 2).sum(1)


def by_len(x):
    if not math.isfinite(float(x.sum())):  # This one changes too, but to no effect.
        raise ValueError("not finite")
    count = len(x)  # Here.
    return x.sum(0) / count


def by_a_loop(x):
    sums = [row.sum() for row in x * 2]  # Here.
    return torch.stack(sums)


def by_numpy(x):
    values = x.detach().numpy()  # Here.
    return torch.from_numpy(values * 2) + x


FROZEN = {
    by_a_branch: "torch.where",
    by_item: "keep the value as a tensor",
    by_int: "keep the size as a tensor",
    by_len: "keep the size as a tensor",
    by_a_loop: "the whole axis",
    by_numpy: "without NumPy",
}


@pytest.mark.parametrize("model", FROZEN)
def test_what_tracing_freezes(model):
    result = traced(model, randn(3, 4), **ROWS)
    assert_at(model, result)
    assert FROZEN[model] in result.advice[0]


@pytest.mark.parametrize("model", [by_a_branch, by_a_loop])
def test_what_dynamo_refuses_to_freeze(model):
    assert_at(model, oc.check(model, randn(3, 4), **ROWS), "export_error", FROZEN[model])


def by_a_number_that_python_works_on(x):
    scale = math.sqrt(x.abs().max().item() + 2)  # Here.
    y = x.cos()
    return y / scale


@pytest.mark.parametrize("model", [by_a_branch, by_item, by_int, by_a_number_that_python_works_on])
def test_what_a_file_has_frozen_on_another_example(model):
    proto = exported(as_module(model), (torch.ones(3, 4),), input_names=["x"], **ROWS)
    assert_at(model, oc.verify(proto, model, -torch.rand(5, 4)))


def test_a_number_that_does_no_harm_is_not_blamed():
    def model(x):
        assert int(x.shape[0]) > 0
        return x.roll(4, 0)  # Here.

    assert_at(model, traced(model, randn(8), **ROWS), "the example itself passed")


def in_float64(x):
    y = x.double() * 2
    z = torch.erf(y)  # Here.
    return z.float() + 1


def test_a_missing_kernel(exporter):
    result = oc.check(in_float64, randn(3), exporter=exporter)
    assert_at(in_float64, result, "no_kernel", "aten.erf", "(Erf)")


def test_an_invalid_node_whose_operator_changes_nothing():
    def model(x):
        y = x + 1
        z = y.round()  # Here.
        return z * y

    assert_at(model, oc.check(model, torch.arange(3)), "invalid_model")


def test_an_error_that_names_no_node():
    def backend(request):
        if any(node.op_type == "Erf" for node in request.model.graph.node):
            raise oc.Unsupported("not on this device")
        return broken.backend_with_sigmoid_for_tanh(request)

    def model(x):
        y = x.exp().erf()  # Here.
        return y.sin()

    assert_at(model, traced(model, randn(3), backend=backend, passes=[anonymous]), "aten.erf")


def test_a_backend_that_refuses_everything_gets_no_line():
    def backend(request):
        raise RuntimeError("not today")

    result = traced(rolled, randn(8), backend=backend)
    assert (result.verdict, result.location) == ("runtime_error", "")


def untranslatable(x):
    y = x.kthvalue(1).values  # Here.
    z = torch.digamma(y) + x.median()
    return z + torch.lgamma(x).sum() + F.threshold(x, 0.5, 2.0).sum()


def test_all_that_an_exporter_cannot_translate_is_listed(exporter):
    result = oc.check(lambda x: untranslatable(x) * 2, torch.rand(3, 5), exporter=exporter)
    assert_at(untranslatable, result, "aten.kthvalue", "digamma", "aten.median", "lgamma")
    assert ("aten.threshold" in result.location) == (exporter == "torchscript")
    assert "aten.sum" not in result.location


def test_an_operator_that_an_exporter_of_your_own_names():
    def exporter(request):
        raise oc.Unsupported("there is no aten::erf")

    assert_at(in_float64, oc.check(in_float64, randn(3), exporter=exporter))


def with_sampling(x):
    torch.rand([])  # As transformers does, to drop layers in training.
    y = x.softmax(-1).multinomial(5, True)  # Here.
    return y + 1


def with_numpys_noise(x):
    noise = np.random.rand(4)  # Here.
    return x * 2 + torch.from_numpy(noise).float()


def with_pythons_noise(x):
    gain = random.random()  # Here.
    return x.sin() * gain


calls = 0


def with_a_global_count(x):
    global calls
    calls += 1  # Here.
    return x.sin() + calls


@pytest.mark.parametrize(
    "model", [with_sampling, with_numpys_noise, with_pythons_noise, with_a_global_count]
)
def test_what_makes_a_model_unrepeatable(model):
    assert_at(model, traced(model, randn(8, 4)), "blame: model")


def test_state_that_does_no_harm_is_not_blamed():
    class Streaming(nn.Module):
        calls, last = 0, 0.0

        def forward(self, x):
            self.calls += 1
            y = x + self.last
            self.last = y.detach()  # Here.
            return y.sin()

    assert_at(Streaming, traced(Streaming(), randn(3, 4)))


def test_a_random_node_in_compare():
    export = functools.partial(exported, args=(randn(3),))
    noisy = export(as_module(lambda x: x[None].softmax(1).multinomial(50, True) + 1))
    result = oc.compare(noisy, export(as_module(lambda x: x[:1].long().expand(1, 50))))
    assert result.blame == "model"
    assert result.location.endswith("(Multinomial)")
