"""Faults of real exporters and runtimes. Each must be caught, and rightly blamed."""

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F

import onnxconform as oc
from onnxconform.core.packages import installed
from onnxconform.model_defs import PackedRnn

TS, DY = ("torchscript", 17), ("dynamo", 18)
pytestmark = pytest.mark.skipif(
    installed("torch") != {"torch": "2.13.0"}, reason="these are the faults of torch 2.13.0"
)


def written_through_view(a):
    out = a * 2
    out.view(-1).add_(1)
    return out


def fault(name, targets, blame, build, **options):
    return [
        pytest.param(target, blame, build, options, id=f"{name}-{target[0]}") for target in targets
    ]


def self_attention():
    attention = nn.MultiheadAttention(4, 2)
    return lambda a: attention(a, a, a)[0], randn(3, 2, 4)


DYNAMIC = {"dynamic_axes": {"a": [0]}}
FAULTS = [
    *fault(
        "floor_divide",
        [TS],
        "exporter",
        lambda: (lambda a, b: a // b, (tensor([-7, 7]), tensor([2, -2]))),
    ),
    *fault("full", [TS], "exporter", lambda: (lambda v: torch.full((2,), v), tensor(3))),
    *fault("cumsum_int32", [TS], "exporter", lambda: (lambda a: a.cumsum(0), tensor([1, 2]).int())),
    *fault("cumsum_bool", [TS], "exporter", lambda: (lambda a: a.cumsum(0), tensor([True, True]))),
    *fault("any", [TS], "exporter", lambda: (lambda a: a.any(1), tensor([[3, -3]]))),
    *fault(
        "divisor",
        [TS, DY],
        "exporter",
        lambda: (nn.AvgPool2d(2, divisor_override=1), torch.arange(1.0, 5).view(1, 1, 2, 2)),
    ),
    *fault(
        "scatter_mean",
        [DY],
        "exporter",
        lambda: (
            lambda i, v: torch.zeros(2).scatter_reduce(0, i, v, "mean"),
            (tensor([0, 0]), tensor([3.0, 6])),
        ),
    ),
    *fault(
        "index_add",
        [TS],
        "exporter",
        lambda: (
            lambda i, v: torch.zeros(2).index_add(0, i, v),
            (tensor([1, 1]), tensor([3.0, 6])),
        ),
    ),
    *fault("view", [TS], "exporter", lambda: (written_through_view, tensor([[1.0, 2]]))),
    *fault("roll", [TS], "exporter", lambda: (lambda a: a.roll(7, 0), tensor([1.0, 2, 3]))),
    *fault(
        "reshape_empty", [TS], "exporter", lambda: (lambda a: a.reshape(4, 0), torch.zeros(0, 4))
    ),
    *fault("atan2", [TS], "exporter", lambda: (torch.atan2, (tensor(0.0), tensor(0.0)))),
    *fault(
        "masked_row",
        [DY],
        "exporter",
        lambda: (
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            (randn(1, 1, 2, 4), tensor([[True, True], [False, False]])),
        ),
    ),
    *fault("len", [TS], "exporter", lambda: (lambda a: a.sum(0) / len(a), randn(3, 2)), **DYNAMIC),
    *fault("attention_length", [TS], "exporter", self_attention, **DYNAMIC),
    *fault(
        "packed",
        [TS],
        "exporter",
        lambda: (PackedRnn(nn.LSTM(2, 3)), (randn(4, 2, 2), tensor([3, 2]))),
    ),
    *fault("batch_norm", [DY], "exporter", lambda: (nn.BatchNorm1d(2), randn(4, 2)), training=True),
    *fault("epsilon", [DY], "optimizer", lambda: (lambda a: (a + 1e-8).log(), tensor([0.0]))),
    *fault(
        "accumulate",
        [DY],
        "optimizer",
        lambda: (
            lambda a, v: a.index_put((tensor([0, 1]),), v, accumulate=True),
            (tensor([[1.0], [2]]), tensor([[10.0], [20]])),
        ),
    ),
    *fault(
        "transposed_matvec",
        [TS, DY],
        "runtime_optimizer",
        lambda: (lambda a, b: a.t() @ b, (torch.arange(1.0, 7).view(2, 3), tensor([1.0, 10]))),
    ),
    *fault(
        "relu_clamp",
        [TS],
        "runtime_optimizer",
        lambda: (lambda a: a.relu().clamp(-2.0, 0.5), randn(3).double()),
    ),
    *fault("int64_sum", [TS, DY], "runtime", lambda: (lambda a: a.sum(0), tensor([2**55, 1]))),
    *fault(
        "empty_batch",
        [TS, DY],
        "runtime",
        lambda: (nn.LSTM(2, 3), randn(3, 2, 2)),
        dynamic_axes={"input": [1]},
        test_with_inputs=[torch.zeros(3, 0, 2)],
        isolate=True,
    ),
]


@pytest.mark.parametrize(("target", "blame", "build", "options"), FAULTS)
def test_fault(target, blame, build, options):
    exporter, opset = target
    result = oc.check(*build(), exporter=exporter, opset_version=opset, **options)
    assert not result.ok
    assert result.blame == blame, str(result)


def test_topk_may_order_ties_differently(exporter):
    result = oc.run_model_test(lambda x: x.topk(5), torch.ones(40), exporter=exporter)
    assert result.notes == ("topk orders equal values differently, which PyTorch leaves open",)


def test_only_strict_shape_inference_objects_to_this_pooling():
    pool = nn.MaxPool2d(2, 2, 1, ceil_mode=True)
    result = oc.run_model_test(pool, randn(1, 1, 5, 5), exporter="dynamo", opset_version=18)
    assert "strict shape inference" in result.notes[0]
