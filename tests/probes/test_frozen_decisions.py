"""Exports that are right on their example and wrong on other values, each beside a right twin."""

import math

import broken
import pytest
import torch
from onnx import helper
from torch import nn, randn, tensor

import onnxconform as oc


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def assert_wrong_in(path, result, blame="exporter"):
    assert (result.verdict, result.blame) == ("mismatch", blame), str(result)
    assert f"in submodule {path} (" in result.location, str(result)


def assert_right(result):
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


class Around(nn.Module):
    """Right layers on both sides of `block`, which is also given any further inputs."""

    def __init__(self, block, first=None):
        super().__init__()
        self.first, self.block, self.last = first or nn.Linear(4, 4), block, nn.Linear(4, 3)

    def forward(self, x, *others):
        return self.last(self.block(self.first(x), *others))


class Pooling(nn.Module):
    def forward(self, x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


class PoolingThatSkipsAFullMask(Pooling):
    def forward(self, x, mask):
        return x.mean(1) if mask.all() else super().forward(x, mask)


each_type_of_mask = pytest.mark.parametrize("dtype", [torch.int64, torch.bool], ids=str)


@each_type_of_mask
def test_a_mask_that_is_skipped_when_full_is_caught(dtype):
    args = randn(2, 5, 4), torch.ones(2, 5, dtype=dtype)
    assert_wrong_in("block", traced(Around(PoolingThatSkipsAFullMask()), args))


@each_type_of_mask
def test_a_mask_that_is_always_applied_passes(dtype):
    assert_right(traced(Around(Pooling()), (randn(2, 5, 4), torch.ones(2, 5, dtype=dtype))))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 16, bias=False)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(16))

    def numbers(self, chosen):
        return range(len(self.experts))

    def forward(self, x):
        chosen, y = self.router(x).argmax(-1), torch.zeros_like(x)
        for number in self.numbers(chosen):
            y = y + self.experts[number](x) * (chosen == number)[..., None]
        return y


class ChosenExperts(Experts):
    def numbers(self, chosen):
        return chosen.unique().tolist()


def routed(experts):
    return traced(Around(experts, nn.Embedding(100, 4)), torch.randint(100, (1, 8)))


def test_a_loop_over_the_experts_that_the_example_chose_is_caught():
    result = routed(ChosenExperts())
    assert_wrong_in("block", result)
    assert "chosen.unique().tolist()" in result.location


def test_a_loop_over_all_experts_passes():
    assert_right(routed(Experts()))


class BranchOnFlag(nn.Module):
    def forward(self, x, flag):
        return x * 2 if flag else x


class WhereFlag(nn.Module):
    def forward(self, x, flag):
        return torch.where(flag, x * 2, x)


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_on_a_flag_is_caught(flag):
    assert_wrong_in("block", traced(Around(BranchOnFlag()), (randn(2, 4), tensor(flag))))


@pytest.mark.parametrize("flag", [True, False])
def test_a_flag_that_stays_in_the_graph_passes(flag):
    assert_right(traced(Around(WhereFlag()), (randn(2, 4), tensor(flag))))


class Clamp(nn.Module):
    def forward(self, x):
        return x.clamp(-1000, 1000)


class ClampAfterOverflow(Clamp):
    def forward(self, x):
        return super().forward(x) if x.isinf().any() else x


class Overflowing(nn.Module):
    """Its squares leave the range of float16 on values some hundreds of times larger."""

    def __init__(self, guard):
        super().__init__()
        self.guard = guard

    def forward(self, x):
        return self.guard(x * x).clamp(max=60_000) / 64


def test_a_clamp_that_waits_for_an_overflow_is_caught():
    assert_wrong_in("guard", traced(Overflowing(ClampAfterOverflow()), randn(4, 16).half()))


def test_and_is_not_taken_for_rounding_where_it_is_given_such_values():
    x = randn(4, 16).half()
    result = traced(Overflowing(ClampAfterOverflow()), x, test_with_inputs=[x * 400], probe=False)
    assert_wrong_in("guard", result)


def test_a_clamp_that_is_always_applied_passes():
    assert_right(traced(Overflowing(Clamp()), randn(4, 16).half()))


class Threshold(nn.Module):
    def forward(self, x):
        return torch.where(x > 0.3, x, -x)


def or_equal(model):
    oc.graph.only_node(model, "Greater").op_type = "GreaterOrEqual"
    return model


def thresholded(change):
    return traced(nn.Sequential(Threshold(), nn.Linear(4, 3)), randn(2, 4), passes=[change])


@pytest.mark.parametrize("shape", [(6, 3), (3,), ()])
def test_a_comparison_of_two_inputs_is_tried_where_they_tie(shape):
    args = randn(6, 3), randn(shape)
    assert traced(lambda x, y: x > y, args, passes=[or_equal]).verdict == "mismatch"
    assert traced(lambda x, y: x > y, args).ok


def test_a_comparison_that_is_wrong_only_at_its_threshold_is_caught():
    assert_wrong_in("0", thresholded(or_equal), "optimizer")


def test_a_comparison_that_is_left_alone_passes():
    assert_right(thresholded(broken.keep))


def normalised(epsilon):
    def set_epsilon(model):
        node = oc.graph.only_node(model, "LayerNormalization")
        [attribute] = [each for each in node.attribute if each.name == "epsilon"]
        attribute.CopyFrom(helper.make_attribute("epsilon", epsilon))
        return model

    model = nn.Sequential(nn.LayerNorm(16, eps=1e-12), nn.Tanh())
    return traced(model, randn(2, 16) * 4, passes=[set_epsilon])


def test_an_epsilon_that_matters_only_at_a_tiny_variance_is_caught():
    assert_wrong_in("0", normalised(1e-5), "optimizer")


def test_the_right_epsilon_passes():
    assert_right(normalised(1e-12))


class FirstShare(nn.Module):
    def forward(self, shares):
        return shares / shares[0]


class FirstShareAsNumber(nn.Module):
    def forward(self, shares):
        assert math.isclose(shares.sum().item(), 1, abs_tol=1e-5)
        return shares / shares[0].item()


SHARES = tensor([0.4, 0.1, 0.3, 0.2])


def test_a_number_taken_from_an_input_that_must_sum_to_one_is_caught():
    assert_wrong_in("0", traced(nn.Sequential(FirstShareAsNumber(), nn.Linear(4, 3)), SHARES))


def test_the_same_number_as_a_tensor_passes():
    assert_right(traced(nn.Sequential(FirstShare(), nn.Linear(4, 3)), SHARES))


def test_a_model_that_takes_nothing_but_its_example_passes_with_a_note():
    def model(shares):
        assert torch.equal(shares, SHARES)
        return shares / shares[0].item()

    result = traced(model, SHARES.clone())
    assert result.ok, str(result)
    assert any("rejected every" in note for note in result.notes), str(result)


class CausalAttention(nn.Module):
    """Under left padding, a padded position has nothing to attend to."""

    def forward(self, x, mask):
        allowed = torch.ones(5, 5, dtype=torch.bool).tril() & mask[:, None, None].bool()
        heads = x[:, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, allowed)[:, 0]


class CausalAttentionThatClearsPadding(CausalAttention):
    def forward(self, x, mask):
        return super().forward(x, mask).masked_fill(mask[..., None] == 0, 0)


def attended(block):
    args = randn(2, 5, 4), torch.ones(2, 5, dtype=torch.int64)
    return oc.check(Around(block), args, exporter="dynamo")


def test_a_difference_only_at_padded_positions_is_a_note():
    result = attended(CausalAttention())
    assert result.ok, str(result)
    assert any("hides" in note for note in result.notes), str(result)


def test_attention_that_clears_its_padded_positions_passes():
    assert_right(attended(CausalAttentionThatClearsPadding()))
