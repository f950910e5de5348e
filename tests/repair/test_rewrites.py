"""Each rewrite gives torch's own result, and both exporters get it right."""

import itertools
from math import inf, nan

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import tensor

import onnxconform as oc
from onnxconform.pytorch.calls.tree import tensors_in
from onnxconform.pytorch.modes.watcher import Watcher
from onnxconform.repair.rewrites.table import IN_PLACE, REWRITES

AWKWARD = [0.0, -0.0, 1e-9, -1e-9, 0.25, -0.7, 1.0, -1.0, 2.5, -7.0, 30.0, -200.0, inf, -inf, nan]
GENERATOR = torch.Generator().manual_seed(0)


def randn(*shape):
    return torch.randn(shape, generator=GENERATOR)


def pairs(first, second):
    return tuple(map(tensor, zip(*itertools.product(first, second), strict=True)))


ONE, TWO = (tensor(AWKWARD),), pairs(AWKWARD, AWKWARD)
WHOLE = pairs([-7, -6, 0, 6, 7, 2**24 + 1], [-3, -1, 2, 3])
SHIFTS = pairs([-7, 0, 5, 2**40 + 1], [0, 1, 5])
TRUTHS = pairs([True, False], [True, False])
CUBE, IMAGE, CLIP = (randn(3, 4, 5),), (randn(2, 3, 7, 5),), (randn(1, 2, 5, 4, 7),)
ROWS = randn(4, 3), randn(4, 3)
WITH_AN_INFINITY = (tensor([[1.0, -inf, 2], [nan, 3, inf]]),)
HEADS = randn(2, 4, 3, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8)
HIDING_A_ROW = tensor([[True] * 5, [False] * 5, [True, False] * 2 + [True]])
REPEATS = tensor([1, 1, 3, 0])
CLASS_WEIGHTS = tensor([0.5, 2, 1])
FILTERS = {rank: randn(3, 3, *[2] * rank) for rank in (2, 3)}
QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor
attend = F.scaled_dot_product_attention
logistic = F.binary_cross_entropy_with_logits


def assigned(x, y):
    x = x.clone()
    x[x[:, 0] > 0] = 5
    x[None, 1:3] = y[0]
    x[y.sum() > 9] = 1
    return x


CALLS = {
    "add": (lambda a, b: a + b, TRUTHS),
    "addcmul": (lambda a, b: torch.addcmul(a, b, b, value=2), WHOLE),
    "atan2": (lambda y, x: (torch.atan2(y, x), y.arctan2(x)), TWO),
    "atan2 of integers": (torch.atan2, WHOLE),
    "shifts": (lambda x, n: (x << n, x >> n, x >> 2), SHIFTS),
    "shifts by name": (lambda x, n: (x.bitwise_left_shift(n), x.bitwise_right_shift(n)), SHIFTS),
    "copysign": (torch.copysign, pairs(AWKWARD, AWKWARD[:-1])),
    "floor division": (lambda a, b: (a // b, a.div(b, rounding_mode="floor"), 7 // b), WHOLE),
    "floor division of floats": (lambda a, b: (torch.floor_divide(a, b), a // 0.1), TWO),
    "truncating division": (lambda a, b: a.divide(b, rounding_mode="trunc"), WHOLE),
    "truncating division of floats": (lambda a, b: a.div(b, rounding_mode="trunc"), TWO),
    "remainder": (lambda a, b: (a % b, a.remainder(3)), TWO),
    "expm1": (lambda x: (x.expm1(), torch.special.expm1(x)), ONE),
    "log1p": (lambda x: (x.log1p(), torch.special.log1p(x)), ONE),
    "logsigmoid": (F.logsigmoid, ONE),
    "softplus": (lambda x: F.softplus(x, 2, threshold=1), ONE),
    "shrinking": (lambda x: (F.hardshrink(x), F.softshrink(x, 0.25)), ONE),
    "logcumsumexp": (lambda x: (x[:-1].logcumsumexp(0), x[:-3].flip(0).logcumsumexp(-1)), ONE),
    "var": (lambda x: (x.var(1, correction=0.5), x.var(dim=None, keepdim=True)), CUBE),
    "quantize": (
        lambda x: (
            QUANTIZE(x, 0.25, 3, 0, 15, torch.uint8),
            QUANTIZE.default(x, 0.01, 0, -127, 127, torch.int8),
            QUANTIZE.tensor(x, x.abs().max() / 9, REPEATS[0], 0, 15, torch.uint8),
        ),
        CUBE,
    ),
    "logit": (lambda x: (x.logit(0.1), torch.special.logit(x)), ONE),
    "logaddexp": (torch.logaddexp, TWO),
    "xlogy": (lambda x, y: (x.xlogy(y), torch.special.xlogy(x, y)), TWO),
    "fmin and fmax": (lambda a, b: (a.fmin(b), a.fmax(b)), TWO),
    "signs": (lambda x: (x.sign(), x[:-1].signbit(), x.trunc()), ONE),
    "rounding of integers": (lambda x, _: (x.round(), x.floor(), x.ceil(), x.trunc()), WHOLE),
    "square": (lambda x, _: x.square(), TRUTHS),
    "fake_quantize": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15), CUBE),
    "fake_quantize by channel": (
        lambda x: torch.fake_quantize_per_channel_affine(
            x, CLASS_WEIGHTS / 4, tensor([0, 1, 2], dtype=torch.int32), 0, -8, 7
        ),
        CUBE,
    ),
    "indexing": (lambda x: x[tensor([1, -1]), :, tensor([-2, 0])], CUBE),
    "assignment": (assigned, ROWS),
    "copy_": (lambda x, y: x.clone().copy_(y[0]), ROWS),
    "diag": (
        lambda x: (x.diag(), x.diag(diagonal=1), x[0].diag(), x[1].diag(-1)),
        WITH_AN_INFINITY,
    ),
    "diagonal": (lambda x: (x.diagonal(-1, 2, 0), x.diagonal(1), x.diag_embed(2)), CUBE),
    "index_add": (lambda x, y: x.index_add(0, REPEATS, y, alpha=2), ROWS),
    "index_add_": (lambda x, y: x.clone().index_add_(-2, REPEATS, y), ROWS),
    "index_put": (lambda x, y: x.index_put((REPEATS,), y[0], accumulate=True), ROWS),
    "one_hot": (lambda x: F.one_hot(x.abs() % 4, 4), (REPEATS,)),
    "roll": (lambda x: (x.roll(7), x.roll(7, 0), x.roll((-1, 2), (0, -1))), CUBE),
    "scatter_reduce": (
        lambda x, y: [
            x.scatter_reduce(0, REPEATS[:, None].expand(4, 3), y, kind, include_self=with_self)
            for kind in ("sum", "mean")
            for with_self in (True, False)
        ],
        ROWS,
    ),
    "take": (lambda x: (x.take(tensor(-2)), x.take(REPEATS)), CUBE),
    "logistic loss": (
        lambda x, y: (
            logistic(x * 200, y.sigmoid(), reduction="none"),
            logistic(x, y.sigmoid(), CLASS_WEIGHTS, pos_weight=CLASS_WEIGHTS),
        ),
        ROWS,
    ),
    "cross_entropy": (
        lambda x, y: (
            F.cross_entropy(x, y.softmax(1), CLASS_WEIGHTS, label_smoothing=0.2),
            F.cross_entropy(x, REPEATS, CLASS_WEIGHTS, ignore_index=3, label_smoothing=0.2),
            F.cross_entropy(x, REPEATS % 3, reduction="none", label_smoothing=0.5),
        ),
        ROWS,
    ),
    "layer_norm": (lambda x, y: (F.layer_norm(x, x.shape), F.layer_norm(x, [3], *y[:2])), ROWS),
    "rms_norm": (lambda x, y: (F.rms_norm(x, x.shape), F.rms_norm(x, [3], y[0], 0.1)), ROWS),
    "attention": (lambda *x: attend(*x, HIDING_A_ROW, scale=-1, enable_gqa=True), HEADS),
    "causal attention": (lambda _, k, v: attend(k[:, :, :3], k, v, is_causal=True), HEADS),
    "any and all": (
        lambda x: (x.any(1), x.all(1, keepdim=True), x.any(dim=()), x.to(torch.uint8).any()),
        (tensor([[3.0, -3], [0.5, 0], [0, 0]]),),
    ),
    "baddbmm": (lambda x: torch.baddbmm(x[:, :, :4] * nan, x, x.transpose(1, 2), beta=0), CUBE),
    "cdist": (lambda a, b: (torch.cdist(a[None], b, p=3), torch.cdist(a, b, p=inf)), ROWS),
    "cosine_similarity": (lambda a, b: F.cosine_similarity(a, b[:, :1], eps=0.5), ROWS),
    "pairwise_distance": (lambda a, b: F.pairwise_distance(a, b, p=1, eps=0.5), ROWS),
    "running totals": (lambda x: (x.cumprod(1), (x > 0).cumsum(0), x.int().cumsum(-1)), CUBE),
    "einsum": (
        lambda x, n: (torch.einsum("i,j->ij", n, x[0]), torch.einsum("i->", [n.int()])),
        (ROWS[0], REPEATS),
    ),
    "inverse": (
        lambda x: (torch.linalg.inv(x), x[1].inverse()),
        (torch.stack([randn(3, 3), tensor([[0.0, 1, 0], [0, 0, 2], [4, 0, 0]])]),),
    ),
    "order": (lambda x: (x.kthvalue(2, 0), x.median(), x.median(1), x.sort(stable=True)), CUBE),
    "median of NaN": (lambda x: x.median(1, keepdim=True), WITH_AN_INFINITY),
    "vector_norm": (
        lambda x: [torch.linalg.vector_norm(x, p, keepdim=True) for p in (0, 1, 2, 3, inf, -inf)],
        CUBE,
    ),
    "renorm": (lambda x: (x.renorm(2, 0, 4.5), torch.renorm(x, 1, -1, maxnorm=9)), CUBE),
    "a cast first": (
        lambda x: (
            x.mean(0, dtype=torch.float32),
            x.softmax(0, dtype=torch.float32),
            F.log_softmax(x, 0, dtype=torch.float32),
        ),
        (REPEATS,),
    ),
    "conv2d": (lambda x: F.conv2d(x, FILTERS[2], None, [2], padding=(1,)), IMAGE),
    "conv3d": (lambda x: F.conv3d(x[:, [0, 1, 1]], FILTERS[3], stride=[2]), CLIP),
    "conv_transpose2d": (lambda x: F.conv_transpose2d(x, FILTERS[2], stride=[2]), IMAGE),
    "conv_transpose3d": (
        lambda x: F.conv_transpose3d(x[:, [0, 1, 1]], FILTERS[3], None, [2]),
        CLIP,
    ),
    "adaptive 1d": (lambda x: (F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 7)), CUBE),
    "adaptive beside an infinity": (lambda x: F.adaptive_avg_pool1d(x[:1], 3), WITH_AN_INFINITY),
    "adaptive 2d": (
        lambda x: (F.adaptive_avg_pool2d(x, (4, None)), F.adaptive_max_pool2d(x[0], 3)),
        IMAGE,
    ),
    "adaptive 3d": (lambda x: (F.adaptive_avg_pool3d(x, 3), F.adaptive_max_pool3d(x, 2)), CLIP),
    "pooling 1d": (lambda x: (F.avg_pool1d(x, x.size(2)), F.max_pool1d(x, x.size(2))), CUBE),
    "pooling 2d": (
        lambda x: (
            F.avg_pool2d(x, (2, 3), padding=1, divisor_override=4),
            F.max_pool2d(x[0], (2, x.size(3)), stride=1),
        ),
        IMAGE,
    ),
    "pooling 3d": (lambda x: (F.avg_pool3d(x, x.shape[2:]), F.max_pool3d(x, 2)), CLIP),
}


class Rewritten(Watcher):
    def __init__(self):
        super().__init__()
        self.used = set()

    def call(self, name, func, /, *args, **kwargs):
        result = REWRITES[name](*args, **kwargs) if name in REWRITES else NotImplemented
        if result is NotImplemented:
            return func(*args, **kwargs)
        self.used.add(name)
        return result


@pytest.mark.parametrize("name", CALLS)
def test_a_rewrite_gives_torchs_result(name):
    function, args = CALLS[name]
    with Rewritten() as rewritten:
        actual = function(*args)
    assert rewritten.used
    expected = function(*args)
    torch.testing.assert_close(
        tensors_in(actual),
        tensors_in(expected),
        rtol=2e-5,
        atol=1e-6 * (args is not ONE),
        equal_nan=True,
    )


def test_every_rewrite_is_among_the_calls():
    with Rewritten() as rewritten:
        for function, args in CALLS.values():
            function(*args)
    elsewhere = {"_pad_packed_sequence", *IN_PLACE}  # test_remedies.py has these.
    assert rewritten.used | elsewhere == REWRITES.keys()


@pytest.mark.parametrize("name", CALLS)
def test_a_rewrite_is_exported_rightly(name, exporter):
    function, args = CALLS[name]

    def exported(*inputs):
        if not (torch.jit.is_tracing() or torch.compiler.is_exporting()):
            return function(*inputs)
        with EvenInAnExport():
            return function(*inputs)

    result = oc.check(exported, args, exporter=exporter, probe=False)
    assert result.ok, result


class EvenInAnExport(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return Rewritten().call(getattr(func, "__name__", ""), func, *args, **(kwargs or {}))
