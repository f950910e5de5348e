"""Right exports in which rounding or chance decides, each beside a fault that must still show."""

import broken
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn, randn, tensor
from torch.ao import quantization

import onnxconform as oc


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def assert_passes(result):
    assert result.ok, str(result)


def assert_pass_is_blamed(result):
    assert (result.verdict, result.blame) == ("mismatch", "optimizer"), str(result)


def with_attribute(operator, name, value):
    def set_attribute(model):
        node = oc.graph.only_node(model, operator)
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        node.ClearField("attribute")
        node.attribute.extend([*kept, helper.make_attribute(name, value)])
        return model

    return set_attribute


def with_operand(operator, value):
    def set_operand(model):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), "operand"))
        oc.graph.only_node(model, operator).input[1] = "operand"
        return model

    return set_operand


def then(operator, value):
    def append(model):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), "operand"))
        return broken.append_node(model, operator, "operand")

    return append


def ranking(x):
    return x.relu().argsort(descending=True)


def test_ties_may_be_sorted_in_any_order():
    assert_passes(traced(ranking, randn(300)))


def test_but_two_unequal_values_may_not_change_places():
    swapped = then("Gather", [1, 0, *range(2, 300)])
    assert_pass_is_blamed(traced(ranking, randn(300), passes=[swapped]))


def best_class(x):
    return x.sigmoid().max(-1)


def test_any_of_several_saturated_scores_may_be_the_best():
    assert_passes(traced(best_class, randn(50, 80)))


def test_but_the_worst_score_may_not():
    def argmin(model):
        oc.graph.only_node(model, "ArgMax").op_type = "ArgMin"
        return model

    assert_pass_is_blamed(traced(best_class, randn(50, 80), passes=[argmin]))


def pixels(x):
    return ((x.tanh() + 1) * 127.5).to(torch.uint8)


def test_a_cast_may_fall_on_either_side_of_a_whole_number():
    assert_passes(traced(pixels, randn(10_000)))


def test_but_a_scale_of_127_for_127_and_a_half_is_caught():
    scaled = with_operand("Mul", np.float32(127))
    assert_pass_is_blamed(traced(pixels, randn(10_000), passes=[scaled]))


def confident(x):
    return x[x.sigmoid() > 0.3]


def test_rounding_at_a_threshold_may_change_how_many_values_are_kept():
    assert_passes(traced(confident, randn(10_000).half()))


def test_but_another_threshold_is_caught():
    raised = with_operand("Greater", np.float32(0.35))
    assert_pass_is_blamed(traced(confident, randn(10_000).half(), passes=[raised]))


def running_sum(x):
    return x.cumsum(-1)


def test_a_long_running_sum_may_be_added_up_in_float32():
    assert_passes(traced(running_sum, randn(16_000)))


def test_but_one_that_lags_by_a_value_is_caught():
    exclusive = with_attribute("CumSum", "exclusive", 1)
    assert_pass_is_blamed(traced(running_sum, randn(16_000), passes=[exclusive]))


def draws(weights):
    return torch.multinomial(weights, 3, True)


ONE_OUTCOME = tensor([[0.0, 10, 0, 0]])


def test_a_draw_with_one_outcome_is_not_held_to_inputs_that_make_it_random():
    assert_passes(traced(draws, ONE_OUTCOME))


def test_but_another_outcome_is_caught():
    assert_pass_is_blamed(traced(draws, ONE_OUTCOME, passes=[then("Add", 1)]))


class CachedStep(nn.Module):
    """Pads or cuts its mask to the keys' length, so that eager puts up with any other."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, past, mask):
        keys = torch.cat([past, self.key(x)], 1)
        scores = self.query(x) @ keys.transpose(1, 2)
        if mask.shape[1] != keys.shape[1]:
            mask = nn.functional.pad(mask, (0, keys.shape[1] - mask.shape[1]))
        return scores.masked_fill(mask[:, None] == 0, -1e4).softmax(-1) @ keys, keys


class CachedStepWithAFrozenScale(CachedStep):
    def forward(self, x, past, mask):
        y, keys = super().forward(x, past, mask)
        return y / len(past[0]), keys


each_name_for_the_sum = pytest.mark.parametrize("total", ["past+seq", "total"])


def stepped(model, total):
    args = randn(1, 2, 4), randn(1, 5, 4), torch.ones(1, 7, dtype=torch.int64)
    axes = {"x": {1: "seq"}, "past": {1: "past"}, "mask": {1: total}}
    return traced(model, args, dynamic_axes=axes)


@each_name_for_the_sum
def test_a_mask_stays_as_long_as_the_past_and_the_step_together(total):
    assert_passes(stepped(CachedStep(), total))


@each_name_for_the_sum
def test_but_a_frozen_length_of_the_past_is_caught(total):
    result = stepped(CachedStepWithAFrozenScale(), total)
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)


def quantized_convolution():
    x = randn(2, 8, 32, 32)
    model = quantization.QuantWrapper(nn.Conv2d(8, 16, 3)).eval()
    model.qconfig = quantization.default_qconfig
    observed = quantization.prepare(model)
    observed(x)
    return quantization.convert(observed), x


quantizes = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@quantizes
def test_a_quantized_output_may_be_one_step_off():
    assert_passes(traced(*quantized_convolution()))


@quantizes
def test_but_not_three_steps():
    model, x = quantized_convolution()
    shifted = then("Add", np.float32(3 * model.module.scale))
    assert_pass_is_blamed(traced(model, x, passes=[shifted]))


@quantizes
def test_nor_one_step_at_an_exact_tie_or_in_every_value():
    def round_trip(scale):
        return lambda x: torch.quantize_per_tensor(x, scale, 8, torch.quint8).dequantize()

    at_a_tie = then("Add", np.float32([0.25, 0]))
    assert_pass_is_blamed(traced(round_trip(0.25), torch.tensor([0.125, 1]), passes=[at_a_tie]))
    everywhere = then("Add", np.float32(0.3))
    assert_pass_is_blamed(
        traced(round_trip(0.3), torch.arange(5.0), passes=[everywhere], probe=False)
    )


class Reshaping(nn.Module):
    def __init__(self, reshape, read):
        super().__init__()
        self.reshape, self.read = reshape, read

    def forward(self, x):
        return self.reshape(x, self.read(x.shape[2]))


each_use_of_a_height = pytest.mark.parametrize(
    "reshape",
    [
        lambda x, height: x[:, :, :height],
        lambda x, height: x.reshape(1, -1, height, 4),
        lambda x, height: x.mean(2, True).expand(-1, -1, height, -1),
    ],
    ids=["crop", "reshape", "expand"],
)


def between_layers(block):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), block, nn.Linear(4, 2))
    axes = {"input": {2: "height"}}
    return traced(model, randn(1, 1, 6, 6), input_names=["input"], dynamic_axes=axes)


@each_use_of_a_height
def test_a_block_that_freezes_a_size_and_so_returns_another_shape_is_located(reshape):
    result = between_layers(Reshaping(reshape, int))
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)
    assert "in submodule 1 (" in result.location, str(result)


@each_use_of_a_height
def test_the_same_block_with_the_size_in_the_graph_passes(reshape):
    result = between_layers(Reshaping(reshape, lambda height: height))
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (lambda x: (x / 100).softmax(-1).half().argmax(-1), torch.float32),
        (lambda x: (x * 100).half().floor(), torch.float32),
        (lambda x: x.half() > 0.3, torch.float32),
        (lambda x: x > 0.3, torch.float16),
        (lambda x: (x * 3).sigmoid().argmax(-1), torch.float16),
        (lambda x: (x + 100).argmax(-1), torch.float16),
        (lambda x: (x * 4).tanh() == 1, torch.float16),
        (lambda x: (x.sigmoid() * 255).to(torch.uint8), torch.float16),
    ],
    ids=["cast", "floor", "cast threshold", "threshold", "saturation", "tie", "equal", "uint8"],
)
def test_float16_may_be_kept_in_float32_before_a_jump(model, dtype, exporter):
    assert_passes(oc.check(model, randn(100, 300).to(dtype), exporter=exporter))


@pytest.mark.parametrize("model", [lambda x: x * 2, lambda x: x.float().half()])
def test_that_excuses_no_wrong_rule_for_ties(model):
    last = with_attribute("ArgMax", "select_last_index", 1)
    assert_pass_is_blamed(traced(lambda x: model(x).argmax(-1), randn(9, 30).half(), passes=[last]))


def test_nor_the_loss_of_a_cast_there_and_back():
    def without_the_rounding(model):
        for node in model.graph.node:
            node.attribute[0].i = TensorProto.FLOAT
        return model

    result = traced(lambda x: x.bfloat16().float(), randn(300), passes=[without_the_rounding])
    assert_pass_is_blamed(result)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x * 6).tanh().argmin(-1),
        lambda x: ((x * 40).sigmoid() > 0).sum(-1),
        lambda x: nn.functional.silu(x * 20) < 0,
    ],
    ids=["beyond its range", "too soon", "times its argument"],
)
def test_a_function_may_saturate_in_the_runtimes_own_way(model):
    assert_passes(traced(model, randn(100, 300)))
