"""Loss functions and distances."""

from __future__ import annotations

from math import inf
from typing import Any

from torch import Tensor, rand, randint, randn, tensor
from torch.nn import functional as F

from onnxconform.suite.support import Conform, Function, each, min_opset

SAMPLES, CLASSES = 6, 4


def scores() -> Tensor:
    return randn(SAMPLES, CLASSES)


def labels() -> Tensor:
    return tensor([2, 0, 3, 2, 1, 0])


def class_weights() -> Tensor:
    return tensor([0.5, 2.0, 1.25, 3.0])


class TestLosses:
    @min_opset(9)
    @each("loss", nll=F.nll_loss, cross_entropy=F.cross_entropy)
    @each(
        "options",
        mean={},
        sum={"reduction": "sum"},
        none={"reduction": "none"},
        ignored_class={"ignore_index": 2},
    )
    def test_class_loss(self, conform: Conform, loss: Function, options: dict[str, Any]) -> None:
        conform(lambda x, y: loss(x, y, **options), (scores(), labels()))

    @min_opset(9)
    @each("loss", nll=F.nll_loss, cross_entropy=F.cross_entropy)
    def test_weighted_class_loss_per_pixel(self, conform: Conform, loss: Function) -> None:
        args = (randn(2, CLASSES, 3, 5), randint(CLASSES, (2, 3, 5)), class_weights())
        conform(lambda x, y, weights: loss(x, y, weights), args)

    @min_opset(9)
    @each("loss", nll=F.nll_loss, cross_entropy=F.cross_entropy)
    @each("reduction", sum="sum", none="none")
    def test_weighted_class_loss(self, conform: Conform, loss: Function, reduction: str) -> None:
        args = (scores(), labels(), class_weights())
        conform(lambda x, y, weights: loss(x, y, weights, reduction=reduction), args)

    @min_opset(9)
    def test_nll_loss_after_softmax_over_samples(self, conform: Conform) -> None:
        conform(lambda x, y: F.nll_loss(x.log_softmax(0), y), (scores(), labels()))

    @min_opset(9)
    def test_cross_entropy_ignores_minus_100(self, conform: Conform) -> None:
        args = (scores(), tensor([2, -100, 3, -100, 1, 0]))
        conform(lambda x, y: F.cross_entropy(x, y), args)

    @min_opset(9)
    def test_cross_entropy_with_label_smoothing(self, conform: Conform) -> None:
        conform(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.3), (scores(), labels()))

    def test_cross_entropy_with_probabilities(self, conform: Conform) -> None:
        conform(lambda x, y: F.cross_entropy(x, y.softmax(1)), (scores(), scores()))

    @each(
        "loss",
        mse=lambda x, y: F.mse_loss(x, y),
        mse_unreduced=lambda x, y: F.mse_loss(x, y, reduction="none"),
        l1_sum=lambda x, y: F.l1_loss(x, y, reduction="sum"),
        smooth_l1=lambda x, y: F.smooth_l1_loss(x, y, beta=0.5),
        huber=lambda x, y: F.huber_loss(x, y, delta=0.5),
    )
    def test_regression_loss(self, conform: Conform, loss: Function) -> None:
        conform(loss, (scores(), scores()))

    @each(
        "loss",
        probabilities=lambda x, y, w: F.binary_cross_entropy(x.sigmoid(), y),
        logits=lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
        positive_weights=lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w),
    )
    def test_binary_cross_entropy(self, conform: Conform, loss: Function) -> None:
        conform(loss, (rand(SAMPLES, CLASSES) - 0.5, rand(SAMPLES, CLASSES), class_weights()))

    def test_binary_cross_entropy_of_large_logits(self, conform: Conform) -> None:
        conform(
            lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
            (tensor([-200.0, -30.0, 30.0, 200.0]), tensor([1.0, 0.75, 0.25, 0.0])),
        )

    @each(
        "loss",
        batch_mean=lambda x, y: F.kl_div(x, y.softmax(1), reduction="batchmean"),
        log_target=lambda x, y: F.kl_div(x, y.log_softmax(1), reduction="sum", log_target=True),
        zeros_in_target=lambda x, y: F.kl_div(x, y.relu(), reduction="none"),
    )
    def test_kl_divergence(self, conform: Conform, loss: Function) -> None:
        conform(loss, (scores(), scores()))

    @each(
        "loss",
        ranking=lambda a, b, c: F.margin_ranking_loss(a, b, c.sign(), margin=0.5),
        triplet=lambda a, b, c: F.triplet_margin_loss(a, b, c, margin=0.5, p=1, swap=True),
    )
    def test_margin_loss(self, conform: Conform, loss: Function) -> None:
        conform(loss, (scores(), scores(), scores()))

    @each(
        "distance",
        cosine=lambda a, b: F.cosine_similarity(a, b, dim=0),
        cosine_below_eps=lambda a, b: F.cosine_similarity(a, b, eps=2.0),
        pairwise=lambda a, b: F.pairwise_distance(a, b, keepdim=True),
        pairwise_odd_power=lambda a, b: F.pairwise_distance(a, b, p=3),
        pairwise_with_eps=lambda a, b: F.pairwise_distance(a, b, eps=0.5),
        pairwise_largest=lambda a, b: F.pairwise_distance(a, b, p=inf),
        cosine_with_broadcast=lambda a, b: F.cosine_similarity(a, b[:, :1]),
        cosine_in_float16=lambda a, b: F.cosine_similarity(a.half(), b.half()),
    )
    def test_distance_between_rows(self, conform: Conform, distance: Function) -> None:
        conform(distance, (scores(), scores()))
