"""Models so plain that there is one sensible graph for each, at every opset."""

from __future__ import annotations

from typing import Any

import onnx
import torch
from torch import Tensor, nn, randn

from onnxconform import graph
from onnxconform.suite.support import Conform, needs, trained, verified

CHAIN = ["Add", "Mul", "Tanh", "Sigmoid", "Neg"]


def chain(x: Tensor, y: Tensor) -> Tensor:
    return -((x + y) * x).tanh().sigmoid()


def assert_operators(model: onnx.ModelProto, expected: list[str], *ignored: str) -> None:
    """Exporters differ in where they keep constants, and in how they give a value a name."""
    graph.assert_operators(model, expected, ignoring=("Constant", "Identity", *ignored))


def assert_single_node(model: onnx.ModelProto, operator: str, **expected: Any) -> None:
    assert_operators(model, [operator])
    graph.assert_attributes(model, operator, **expected)


class TestSmallGraphs:
    def test_graph_of_chain(self, conform: Conform) -> None:
        assert_operators(verified(conform, chain, (randn(2, 3), randn(2, 3))), CHAIN)

    def test_graph_of_chain_with_parameter(self, conform: Conform) -> None:
        weight = nn.Parameter(randn(2, 3))
        model = verified(conform, lambda x: chain(x, weight), randn(2, 3))
        assert_operators(model, CHAIN)
        graph.assert_constant(model, weight.detach().numpy())

    def test_graph_of_chain_in_integers(self, conform: Conform) -> None:
        args = (torch.tensor([1, -1, 2]), torch.tensor([0, 2, -2]))
        assert_operators(verified(conform, chain, args), CHAIN, "Cast")

    def test_graph_of_view(self, conform: Conform) -> None:
        model = verified(conform, lambda x: x.view(3, 1, 2), randn(6))
        # Before opset 9 a Constant holds only floats, so the shape may need a cast.
        assert_operators(model, ["Reshape"], "Cast")

    def test_graph_of_cancelling_transposes(self, conform: Conform) -> None:
        model = verified(conform, lambda x: x.transpose(0, 1).transpose(1, 0).neg(), randn(2, 3))
        assert_operators(model, ["Neg"])

    def test_graph_of_concatenated_tuple(self, conform: Conform) -> None:
        parts = (randn(2, 3, 4), randn(2, 1, 4))
        model = verified(conform, lambda parts: torch.cat(parts, 1), (parts,), flatten=False)
        assert_single_node(model, "Concat", axis=1)

    def test_graph_of_permute(self, conform: Conform) -> None:
        order = [4, 0, 5, 2, 1, 3]
        model = verified(conform, lambda x: x.permute(order), randn(2, 3, 2, 4, 3, 2))
        assert_single_node(model, "Transpose", perm=order)

    def test_graph_of_batch_norm_in_eval(self, conform: Conform) -> None:
        model = verified(conform, trained(nn.BatchNorm2d(3, eps=0.25)), randn(2, 3, 4, 5))
        assert_single_node(model, "BatchNormalization", epsilon=0.25)

    @needs("training")
    def test_graph_of_batch_norm_in_training(self, conform: Conform) -> None:
        """At every opset, it is the node in training mode that has statistics as outputs."""
        layer = trained(nn.BatchNorm2d(3, eps=0.25, momentum=0.25))
        model = conform.export(layer, randn(2, 3, 4, 5), training=True)
        node = graph.only_node(model, "BatchNormalization")
        outputs = len(node.output)
        assert outputs > 1, "BatchNormalization is not in training mode"
        # ONNX names the share that is kept, and PyTorch the share that is replaced.
        graph.assert_attributes(model, "BatchNormalization", momentum=0.75)

    def test_graph_of_conv(self, conform: Conform) -> None:
        layer = nn.Conv2d(4, 6, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
        model = verified(conform, layer, randn(1, 4, 5, 6))
        assert_single_node(
            model, "Conv", strides=[2, 1], pads=[1, 2, 1, 2], dilations=[1, 2], group=2
        )

    def test_graph_of_max_pool(self, conform: Conform) -> None:
        model = verified(conform, nn.MaxPool2d((3, 2), (2, 1), (1, 0)), randn(1, 2, 5, 6))
        assert_single_node(model, "MaxPool", kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 0])
