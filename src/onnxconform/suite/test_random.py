"""Random operators. No two runtimes draw the same values, so a large draw is judged by shares."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn, tensor

from onnxconform import graph
from onnxconform.core.tolerance import Array
from onnxconform.suite.support import (
    Conform,
    Function,
    each,
    judging_values,
    min_opset,
    needs,
    since,
)

SHAPE = (160, 250)
QUANTILES = (0.02, 0.25, 0.5, 0.75, 0.98)
# A correct draw lands further out than this less than once in 10**10 times.
SIGMAS = 7


def zeros() -> Tensor:
    return torch.zeros(SHAPE)


def assert_share(hits: Array, probability: float, of_what: str) -> None:
    bound = SIGMAS * math.sqrt(probability * (1 - probability) / hits.size)
    share = float(hits.mean())
    with judging_values():
        assert abs(share - probability) <= bound, (
            f"the share of {of_what} should be {probability:.3g}, but is {share:.3g}"
        )


def assert_all(holds: Array, problem: str) -> None:
    exceptions = np.count_nonzero(~holds)
    with judging_values():
        assert exceptions == 0, problem


class TestRandom:
    @each(
        "function, low, high",
        rand=(lambda x: x + torch.rand(SHAPE), 0, 1),
        rand_in_float64=(lambda x: torch.rand(SHAPE, dtype=torch.float64), 0, 1),
        rand_like=(lambda x: torch.rand_like(x), 0, 1),
        rand_like_in_float64=(lambda x: torch.rand_like(x, dtype=torch.float64), 0, 1),
        in_place=(lambda x: x.clone().uniform_(-2, 5), -2, 5),
    )
    def test_uniform(self, conform: Conform, function: Function, low: int, high: int) -> None:
        [values] = conform.draw(function, zeros())
        assert_all((low <= values) & (values <= high), "some values are out of range")
        for quantile in QUANTILES:
            assert_share(values < low + quantile * (high - low), quantile, "lower values")

    @each(
        "function, mean, deviation",
        randn=(lambda x: x + torch.randn(SHAPE), 0, 1),
        randn_in_float64=(lambda x: torch.randn(SHAPE, dtype=torch.float64), 0, 1),
        randn_like=(lambda x: torch.randn_like(x), 0, 1),
        randn_like_in_float64=(lambda x: torch.randn_like(x, dtype=torch.float64), 0, 1),
        of_numbers=(lambda x: x + torch.normal(2.0, 3.0, SHAPE), 2, 3),
        of_tensors=(lambda x: torch.normal(x + 2, x + 3), 2, 3),
    )
    def test_normal(self, conform: Conform, function: Function, mean: int, deviation: int) -> None:
        [values] = conform.draw(function, zeros())
        for quantile in QUANTILES:
            point = NormalDist(mean, deviation).inv_cdf(quantile)
            assert_share(values < point, quantile, "lower values")

    @each(
        "function, low",
        from_zero=(lambda x: torch.randint(4, SHAPE), 0),
        positive=(lambda x: torch.randint(3, 7, SHAPE), 3),
        across_zero=(lambda x: torch.randint(-2, 2, SHAPE), -2),
        like_integers=(lambda x: torch.randint_like(x.long(), 3, 7), 3),
        like_floats=(lambda x: torch.randint_like(x, 3, 7), 3),
    )
    def test_randint(self, conform: Conform, function: Function, low: int) -> None:
        [values] = conform.draw(function, zeros())
        for value in range(low, low + 4):
            assert_share(values == value, 1 / 4, f"the value {value}")

    def test_bernoulli_of_tensor(self, conform: Conform) -> None:
        probabilities = [0.0, 0.2, 0.7, 1.0]
        [values] = conform.draw(torch.bernoulli, tensor(probabilities).repeat(10_000, 1))
        assert_all((values == 0) | (values == 1), "some values are neither 0 nor 1")
        for column, probability in zip(values.T, probabilities, strict=True):
            assert_share(column == 1, probability, "ones")

    def test_bernoulli_of_number(self, conform: Conform) -> None:
        [values] = conform.draw(lambda x: torch.bernoulli(x, 0.2), zeros())
        assert_share(values == 1, 0.2, "ones")

    @each(
        "function",
        with_replacement=lambda weights: weights.multinomial(10_000, replacement=True),
        of_vectors=lambda weights: torch.stack([w.multinomial(10_000, True) for w in weights]),
        one_a_row=lambda weights: weights.repeat(10_000, 1).multinomial(1).view(-1, 2).t(),
    )
    def test_multinomial(self, conform: Conform, function: Function) -> None:
        weights = tensor([[1.0, 0.0, 3.0, 6.0], [2.5, 1.5, 1.0, 0.0]])
        [values] = conform.draw(function, weights)
        for row, shares in zip(values, weights / weights.sum(1, keepdim=True), strict=True):
            for category, share in enumerate(shares.tolist()):
                assert_share(row == category, share, f"category {category}")

    def test_multinomial_without_replacement(self, conform: Conform) -> None:
        [values] = conform.draw(lambda weights: weights.multinomial(2), torch.ones(100, 3))
        assert_all(values[:, 0] != values[:, 1], "a category was drawn twice")

    @needs("training")
    @min_opset(12)
    @each("probability", few=0.2, most=0.75)
    def test_dropout_in_training(self, conform: Conform, probability: float) -> None:
        x = torch.rand(SHAPE) + 1
        [values] = conform.draw(nn.Dropout(probability), x, training=True)
        assert_share(values == 0, probability, "zeros")
        scaled = np.isclose(values, x.numpy() / (1 - probability), rtol=1e-3)
        assert_all(scaled | (values == 0), "what is kept is not scaled by 1 / (1 - p)")

    @needs("training")
    def test_dropout_of_channels_in_training(self, conform: Conform) -> None:
        [values] = conform.draw(nn.Dropout2d(0.2), torch.ones(100, 100, 2, 2), training=True)
        corner = values[..., :1, :1]
        assert_all(values == corner, "a channel is dropped only in part")
        assert_share(corner == 0, 0.2, "zeros")
        assert_share(np.isclose(corner, 1.25), 0.8, "scaled values")

    @each("build", plain=nn.Dropout, channels=nn.Dropout2d, alpha=nn.AlphaDropout)
    def test_dropout_in_eval(self, conform: Conform, build: Function) -> None:
        conform(nn.Sequential(build(0.75), nn.Tanh()), torch.randn(2, 3, 4, 5))

    @min_opset(12)
    def test_dropout_left_on_in_eval(self, conform: Conform) -> None:
        [values] = conform.draw(lambda x: torch.dropout(x + 1, 0.2, train=True), zeros())
        assert_share(values == 0, 0.2, "zeros")

    @each(
        "function",
        rand=lambda x: x + torch.rand(SHAPE),
        randn_like=torch.randn_like,
        dropout=since(12, lambda x: torch.dropout(x, 0.5, train=True)),
    )
    def test_two_draws_are_independent(self, conform: Conform, function: Function) -> None:
        """The two nodes look alike, which tempts an optimizer to keep only one."""
        first, second = conform.draw(lambda x: (function(x), function(x)), zeros() + 1)
        # Each of the three has half of its values on either side of its mean.
        agreeing = (first > first.mean()) == (second > second.mean())
        assert_share(agreeing, 0.5, "places where the draws agree")

    def test_draw_is_not_folded(self, conform: Conform) -> None:
        """It has no inputs, so it looks like a constant."""
        model = conform.export(lambda x: x + torch.rand(3) * 2, torch.zeros(3))
        if "RandomUniformLike" not in graph.operators(model):
            graph.assert_has(model, "RandomUniform")
