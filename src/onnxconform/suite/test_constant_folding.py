"""Work on constants is done at export: gone with folding on, there with it off, right in both.

The constant is a buffer, since TorchScript folds a literal whatever it is asked.
"""

from __future__ import annotations

from typing import Any

import onnx
import torch
from torch import Tensor, nn

from onnxconform import graph
from onnxconform.model_defs import make_rnn
from onnxconform.suite.support import Conform, Function, Holding, each, min_opset, needs, verified


def assert_folds(conform: Conform, model: nn.Module, x: Tensor, operator: str) -> onnx.ModelProto:
    """`operator` may name alternatives, as `Gather|Slice`."""
    alternatives = operator.split("|")
    # An initializer that is also an input may be overridden, and so is no constant.
    plain: dict[str, Any] = {"keep_initializers_as_inputs": False}
    unfolded = conform.export(model, x, do_constant_folding=False, passes=(), **plain)
    if not set(alternatives) & set(graph.operators(unfolded)):
        graph.assert_has(unfolded, *alternatives)
    folded = verified(conform, model, x, **plain)
    graph.assert_lacks(folded, *alternatives)
    return folded


def assert_folds_on_constant(conform: Conform, function: Function, operator: str) -> None:
    constant = torch.rand(3, 4) + 0.5
    model = Holding(constant, lambda x, held: x + function(held))
    assert_folds(conform, model, torch.randn(function(constant).shape), operator)


class TestConstantFolding:
    @needs("folding")
    @each(
        "function, operator",
        transpose=(lambda c: c.transpose(1, 0), "Transpose"),
        unsqueeze=(lambda c: c.unsqueeze(1), "Unsqueeze"),
        reshape=(lambda c: c.reshape(2, -1, 3), "Reshape"),
        concat=(lambda c: torch.cat((c, c, c), 1), "Concat"),
        narrow=(lambda c: c.narrow(1, 1, 2), "Slice"),
        slice_past_the_end=(lambda c: c[1:10], "Slice"),
        negative_slice=(lambda c: c[:, -3:-1], "Slice"),
        select=(lambda c: c.select(1, 2), "Gather"),
        negative_select=(lambda c: c.select(-1, -2), "Gather|Slice"),
        index_select=(lambda c: c.index_select(1, torch.tensor([3, 0, 3])), "Gather"),
        sqrt=(torch.sqrt, "Sqrt"),
        l1_norm=(lambda c: torch.linalg.vector_norm(c, 1, dim=-2), "ReduceL1"),
        l2_norm=(lambda c: torch.linalg.vector_norm(c, 2, dim=1, keepdim=True), "ReduceL2"),
    )
    def test_folds(self, conform: Conform, function: Function, operator: str) -> None:
        assert_folds_on_constant(conform, function, operator)

    @needs("folding")
    @each(
        "function, operator",
        add=(lambda c: c + torch.tensor([1.0, 2.0, 3.0]), "Add"),
        sub=(lambda c: c - torch.tensor([1.0, 2.0, 3.0]), "Sub"),
        mul=(lambda c: c * torch.tensor([2.0, 3.0, 4.0]), "Mul"),
        div=(lambda c: c / torch.tensor([2.0, 3.0, 4.0]), "Div"),
    )
    def test_folds_arithmetic(self, conform: Conform, function: Function, operator: str) -> None:
        constant = torch.randn(2, 3)
        model = Holding(constant, lambda x, held: torch.cat((x, function(held))))
        folded = assert_folds(conform, model, torch.randn(1, 3), operator)
        graph.assert_constant(folded, function(constant).numpy())

    @needs("folding")
    def test_folds_transposed_weight_into_matmul(self, conform: Conform) -> None:
        model = Holding(torch.randn(5, 4), lambda x, weight: x @ weight.t())
        assert_folds(conform, model, torch.randn(2, 3, 4), "Transpose")

    @needs("folding")
    @each("cell, operator", lstm=("lstm", "LSTM"), gru=("gru", "GRU"))
    def test_folds_gate_order(self, conform: Conform, cell: str, operator: str) -> None:
        """ONNX orders the gates differently, so their weights are sliced and joined again."""
        rnn, state = make_rnn(cell, 3, 4), torch.randn(1, 2, 4)
        model = Holding(state, lambda x, h: rnn(x, (h, h) if cell == "lstm" else h)[0])
        model.add_module("rnn", rnn)
        folded = assert_folds(conform, model, torch.randn(3, 2, 3), "Slice")
        _, weights, recurrence, biases, *_ = graph.only_node(folded, operator).input
        assert {weights, recurrence, biases} <= graph.constants(folded).keys()

    @needs("folding")
    @min_opset(9)
    def test_folds_shape_of_buffer(self, conform: Conform) -> None:
        model = Holding(torch.randn(5, 2), lambda x, held: x + held.shape[0])
        folded = verified(conform, model, torch.randn(3), keep_initializers_as_inputs=False)
        graph.assert_lacks(folded, "Shape")

    @needs("folding")
    @min_opset(9)
    def test_keeps_shape_of_dynamic_input(self, conform: Conform) -> None:
        folded = verified(
            conform, lambda x: x + x.shape[0], torch.randn(3), dynamic_axes={"x": [0]}
        )
        graph.assert_has(folded, "Shape")

    def test_product_of_constant_keeps_its_axis(self, conform: Conform) -> None:
        model = Holding(torch.rand(3, 4) + 0.5, lambda x, held: x + held.prod(1))
        conform(model, torch.randn(3), keep_initializers_as_inputs=False)

    def test_squeezed_constant_loses_its_axes(self, conform: Conform) -> None:
        model = Holding(torch.randn(1, 3, 1), lambda x, held: x + held.squeeze())
        conform(model, torch.randn(3), keep_initializers_as_inputs=False)

    @min_opset(10)
    @each(
        "pool",
        average=lambda c: nn.functional.avg_pool1d(c, 2, ceil_mode=True),
        maximum=lambda c: nn.functional.max_pool1d(c, 2, 1, 1, ceil_mode=True),
    )
    def test_pooled_constant_in_ceil_mode(self, conform: Conform, pool: Function) -> None:
        model = Holding(torch.tensor([[[1.5]]]), lambda x, held: x + pool(held))
        conform(model, torch.randn(1), keep_initializers_as_inputs=False)

    def test_stacked_constants_are_promoted(self, conform: Conform) -> None:
        model = Holding(torch.tensor([1, 2]), lambda x, held: (torch.stack((held, held / 4)), -x))
        conform(model, torch.randn(2), keep_initializers_as_inputs=False)

    @each("cell", lstm="lstm", gru="gru")
    @each(
        "options",
        stacked={"num_layers": 2},
        bidirectional={"bidirectional": True},
        stacked_bidirectional={"num_layers": 2, "bidirectional": True},
    )
    def test_folded_rnn(self, conform: Conform, cell: str, options: dict[str, Any]) -> None:
        conform(make_rnn(cell, 3, 4, **options), torch.randn(3, 2, 3), do_constant_folding=True)
