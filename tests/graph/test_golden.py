"""Small graphs, pinned. After a change that is meant, run with --snapshot-update."""

import pytest
import torch
from torch import nn

import onnxconform as oc
from onnxconform.core.packages import installed

pytestmark = pytest.mark.skipif(
    installed("torch", "onnxscript") != {"torch": "2.13.0", "onnxscript": "0.7.2"},
    reason="the graphs are those of torch 2.13.0 and onnxscript 0.7.2",
)


def counting(*shape):
    """Not random, since random values differ between processors."""
    return torch.arange(1, torch.Size(shape).numel() + 1).reshape(shape) / 4


def filled(module):
    for number, tensor in enumerate(module.state_dict().values()):
        tensor.copy_(counting(*tensor.shape) + number)
    return module


def chain(x, y):
    return -((x + y) * x).tanh().sigmoid()


def chain_with_parameter():
    weight = nn.Parameter(counting(2, 3))
    return {"model": lambda x: chain(x, weight), "args": counting(2, 3)}


def batch_norm(**options):
    layer = filled(nn.BatchNorm2d(3, eps=0.25, momentum=0.25))
    return {"model": layer, "args": torch.ones(2, 3, 4, 4), **options}


GRAPHS = {
    "chain": lambda: {"model": chain, "args": (counting(2, 3), counting(2, 3))},
    "chain_with_parameter": chain_with_parameter,
    "chain_in_integers": lambda: {"model": chain, "args": (torch.arange(3), torch.arange(3))},
    "view": lambda: {"model": lambda x: x.view(3, 1, 2), "args": counting(6)},
    "cancelling_transposes": lambda: {"model": lambda x: x.t().t().neg(), "args": counting(2, 3)},
    "concatenated_tuple": lambda: {
        "model": lambda parts: torch.cat(parts, 1),
        "args": ((counting(2, 3), counting(2, 1)),),
        "flatten": False,
    },
    "permute": lambda: {
        "model": lambda x: x.permute(4, 0, 5, 2, 1, 3),
        "args": counting(2, 3, 2, 4, 3, 2),
    },
    "batch_norm_in_eval": batch_norm,
    "batch_norm_in_training": lambda: batch_norm(training=True),
    "conv": lambda: {
        "model": filled(nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2)),
        "args": counting(1, 4, 5, 6),
        "dynamic_axes": {"input": [0]},
    },
    "max_pool": lambda: {
        "model": nn.MaxPool2d((3, 2), (2, 1), (1, 0)),
        "args": counting(1, 2, 5, 6),
    },
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, exporter, snapshot):
    # Two are pinned though they are wrong, as baselines/shipped/small_graphs.toml says.
    assert oc.graph.canonical(oc.check(**GRAPHS[name](), exporter=exporter).model) == snapshot
