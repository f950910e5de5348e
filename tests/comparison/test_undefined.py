"""An arbitrary value excuses the elements that it reaches, and no others."""

import numpy as np
import pytest
import torch
from onnx_files import parsed
from planted import assert_mismatch, assert_passes, changing, then, traced, with_constant, without
from torch import inf, nn, rand, randn, tensor
from torch.nn.functional import scaled_dot_product_attention

import onnxconform as oc


def entropy_and_sigmoid(x):
    p = x.softmax(-1)
    return -(p * (p + 1e-8).log()).sum(-1), 1 / (1 + (-x).exp())


def test_a_second_output_that_overflows_does_not_hide_the_first():
    assert_mismatch(oc.check(entropy_and_sigmoid, randn(2, 8)), "out[0]", "blame: optimizer")
    assert_passes(oc.check(entropy_and_sigmoid, randn(2, 8), do_constant_folding=False))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.where(x > 0, x.sqrt(), 0),
        lambda x: torch.where((y := x.log()).isnan(), 0, y),
        lambda x: torch.where((y := x.sqrt()) > 0, y, 0),
        lambda x: torch.where((y := x.exp()).isinf(), 0, y),
    ],
    ids=["unused branch", "isnan", "comparison", "isinf"],
)
def test_a_guard_against_nan_and_overflow_must_be_in_the_graph(model):
    x = rand(12) + 0.5
    assert_passes(traced(model, x))
    for_the_value = 2 if any(name in model.__code__.co_names for name in ("isnan", "isinf")) else 1
    assert_mismatch(traced(model, x, passes=[without("Where", keeping=for_the_value)]))


def drawing(*arguments):
    return lambda rng: tuple(map(torch.as_tensor, arguments))


ONES = tensor([1.0, 1, 1])
THREE = np.int64([3])
ARBITRARY = {
    "NaN": (torch.sqrt, [ONES], [[-1.0, 4, 9]]),
    "hidden NaN": (lambda x: x.sqrt().view(3, 1).expand(3, 2).argmax(1), [ONES], [[-1.0, 4, 9]]),
    "overflow": (torch.exp, [ONES], [[200.0, 2, 3]]),
    "hidden overflow": (lambda x: x.exp().clamp(max=5), [ONES], [[200.0, 1, 0.5]]),
    "cast": (lambda x: x.int(), [ONES], [[1e12, 4, 9]]),
    "two writes": (
        lambda i, v: torch.zeros(3).index_put((i,), v),
        [tensor([0, 1, 2]), ONES],
        [[0, 0, 2], [3.0, 4, 5]],
    ),
    "draw": (lambda p: torch.bernoulli(p), [ONES], [[0.999, 0, 1]]),
}


@pytest.mark.parametrize("kind", ARBITRARY)
@pytest.mark.parametrize("wrong", [0, 2], ids=["reached", "beside it"])
def test_only_the_element_that_is_reached_may_hold_anything(kind, wrong):
    model, example, probe = ARBITRARY[kind]

    def backend(request):
        def run(feeds):
            y = model(*map(torch.from_numpy, feeds.values())).numpy()
            if not np.array_equal(next(iter(feeds.values())), example[0]):
                y[wrong] = 77
            return [y]

        return run

    options = {"probe": drawing(*probe), "backend": backend, "diagnose": False}
    opset = 10 if kind == "draw" else None  # A later one would share eager's draws.
    result = traced(model, tuple(example), opset_version=opset, **options)
    assert (result.verdict, result.coverage.undefined) == (
        ("mismatch", 0) if wrong else ("pass", 4)
    )


def with_noise(longer_from):
    """Like a voice: its noise moves every value at once, but the length only now and then."""

    def model(scale):
        noise = scale * torch.from_numpy(np.random.rand(3)).float()
        return (1 + noise[0]).expand(4 if noise[1] > longer_from else 3) * 1

    return model


@pytest.mark.parametrize(("longer_from", "passes"), [(0.95, True), (1, False)])
def test_a_shape_is_undefined_only_if_some_draw_changes_it(longer_from, passes):
    def backend(request):
        return lambda feeds: [np.ones(4 if feeds["scale"] else 3, np.float32)]

    graph = parsed("g (float scale) => (float[n] y) { y = Expand(scale, three) }", three=THREE)
    options = {"backend": backend, "probe": drawing(1.0), "values": {"scale": "fixed"}}
    result = oc.verify(graph, with_noise(longer_from), tensor(0.0), diagnose=False, **options)
    assert result.verdict == ("pass" if passes else "mismatch"), str(result)


def test_a_nan_that_the_example_has_too_is_no_excuse():
    def hiding_it(y):
        return np.nan_to_num(y) if y[1] > 1 else y

    options = {"backend": changing(hiding_it), "probe": drawing([-1.0, 4])}
    assert_mismatch(traced(torch.sqrt, tensor([-1.0, 1]), **options))


def counting_and_masking(x, mask):
    n = mask.sum(-1)
    if not mask.all():
        x = x.masked_fill(~mask, -inf)
    return x * 1, n


def test_a_lost_mask_is_caught_though_the_graph_still_takes_it():
    args = randn(2, 5), torch.ones(2, 5, dtype=torch.bool)
    assert_mismatch(traced(counting_and_masking, args), "a mask with")
    assert_passes(traced(lambda x, mask: (x.masked_fill(~mask, -inf), mask.sum(-1)), args))


def legal_logits(x, legal):
    return x.masked_fill(~legal, -1e9)


def test_what_a_mask_fills_in_is_compared():
    args = randn(2, 5), torch.ones(2, 5, dtype=torch.bool)
    assert_passes(traced(legal_logits, args))
    flipped = [with_constant(np.float32(-1e9), 1e9)]
    assert_mismatch(traced(legal_logits, args, passes=flipped))
    assert_passes(traced(legal_logits, args, passes=flipped, where=lambda x: x["legal"]))


def test_an_infinity_that_a_graph_asks_for_is_compared():
    graph = "g (float[2, 5] x, bool[2, 5] mask) => (float[2, 5] y) { y = Where(mask, x, fill) }"
    right, wrong = (parsed(graph, fill=np.float32(fill)) for fill in (-inf, 0))
    inputs = {"x": np.ones((2, 5), np.float32), "mask": np.ones((2, 5), bool)}
    assert_passes(oc.compare(right, right, inputs))
    assert_mismatch(oc.compare(right, wrong, inputs))


def causal_attention(x, mask):
    allowed = torch.ones(4, 4, dtype=torch.bool).tril() & mask[:, None]
    return scaled_dot_product_attention(x, x, x, allowed)


LEFT_PADDED = randn(2, 4, 3), tensor([[True] * 4, [False, True, True, True]])


def attended(model, index, value):
    def backend(request):
        run = changing(lambda y: y)(request)

        def spoiled(feeds):
            [y] = run(feeds)
            y[index] = y[index] if feeds["mask"].all() else value
            return [y]

        return spoiled

    args = randn(2, 4, 3), torch.ones(2, 4, dtype=torch.bool)
    return traced(model, args, probe=drawing(*LEFT_PADDED), backend=backend, diagnose=False)


@pytest.mark.parametrize("value", [5, np.nan])
def test_a_row_of_attention_without_a_key_may_hold_anything(value):
    result = attended(causal_attention, (1, 0), value)
    assert_passes(result)
    assert "attention has no key left" in result.notes[0]


def test_but_not_the_next_row_nor_a_padded_one_that_has_keys():
    def attention(x, mask):
        return scaled_dot_product_attention(x, x, x, mask[:, None])

    assert_mismatch(attended(causal_attention, (1, 1), 5))
    assert_mismatch(attended(attention, (1, 0), 5))


def test_nor_may_it_be_nan_at_a_position_that_is_not_padded():
    def of_three_queries(x, mask):
        return causal_attention(x, mask)[:, :2]

    assert_passes(attended(of_three_queries, (1, 0), 5))
    assert_mismatch(attended(of_three_queries, (1, 0), np.nan))


def test_nor_may_it_become_the_whole_answer_for_a_sequence():
    def pooled(x, mask):
        return causal_attention(x, mask)[:, 0]

    assert_mismatch(attended(pooled, 1, 5))
    assert_passes(traced(pooled, LEFT_PADDED))


@pytest.mark.parametrize(("fill", "is_masked"), [(-9001.0, True), (-8999.0, False)])
def test_a_key_counts_as_masked_far_below_any_score(fill, is_masked):
    def attention(x, mask):
        allowed = torch.ones(4, 4, dtype=torch.bool).tril() & mask[:, None]
        return (x @ x.transpose(1, 2)).masked_fill(~allowed, fill).softmax(-1) @ x

    assert attended(attention, (1, 0), 5).ok == is_masked


def test_padding_may_be_as_torchs_fast_path_leaves_it():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1)

    class Encoding(nn.Module):
        def __init__(self, clears):
            super().__init__()
            self.encoder, self.clears = encoder, clears

        def forward(self, x, padded):
            y = self.encoder(x, src_key_padding_mask=padded)
            return y.masked_fill(padded[..., None], 0) if self.clears else y

    args = randn(2, 5, 4), torch.zeros(2, 5, dtype=torch.bool)
    right_padded = drawing(randn(2, 5, 4), torch.arange(5) >= tensor([[5], [3]]))
    file = traced(Encoding(clears=True), args, probe=False).model
    assert_passes(oc.verify(file, Encoding(clears=False), args, probe=right_padded))


@pytest.mark.parametrize(("fill", "is_masked"), [(-9100, True), (-8800, False)])
def test_two_graphs_may_differ_in_a_row_without_a_key_and_nowhere_else(fill, is_masked):
    graph = """g (float[2, 4, 4] x, bool[2, 4] mask) => (float[2, 4, 4] y) {
        keys = Unsqueeze(mask, one) allowed = And(keys, causal)
        scores = Where(allowed, x, fill) weights = Softmax(scores) y = %s }"""
    stored = {"one": np.int64([1]), "causal": np.tri(4, dtype=bool), "zero": np.float32(0)}
    reference, clearing = (
        parsed(graph % last, fill=np.float32(fill), **stored)
        for last in ("Identity(weights)", "Where(allowed, weights, zero)")
    )
    inputs = {"x": randn(2, 4, 4).numpy(), "mask": np.ones((2, 4), bool)}
    result = oc.compare(reference, clearing, inputs)
    assert (result.ok, "no key left" in str(result)) == (is_masked, is_masked)
    assert_mismatch(oc.compare(reference, clearing, inputs, passes=[then("Mul", np.float32(2))]))
