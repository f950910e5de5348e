"""Sorting, ranking and finding distinct values."""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor, nn, randn, tensor

from onnxconform.suite.support import (
    Conform,
    Function,
    distinct,
    each,
    min_opset,
    needs,
    scripted,
    since,
)


def repeating() -> Tensor:
    """With a row twice and a column twice, and neither first met in sorted order."""
    return tensor([[3.0, -1.0, 3.0, 0.5], [0.5, 2.0, 0.5, -1.0], [3.0, -1.0, 3.0, 0.5]])


class TopOfEachRow(nn.Module):
    def forward(self, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.topk(int(k), 1)
        return values, indices


class TestOrdering:
    @each(
        "top",
        last_axis=lambda x: x.topk(3),
        first_axis=lambda x: x.topk(2, 0),
        negative_axis=lambda x: x.topk(3, -2),
        smallest=since(11, lambda x: x.topk(2, 1, largest=False)),
        unsorted=lambda x: x.topk(3, sorted=False).values.sum(-1),
    )
    def test_topk(self, conform: Conform, top: Function) -> None:
        conform(top, distinct(3, 4, 5))

    def test_topk_of_a_long_row_is_sorted(self, conform: Conform) -> None:
        """A partial sort leaves a few values in order by chance, but not this many."""
        conform(lambda x: x.topk(20), distinct(48))

    @min_opset(10)
    def test_topk_with_tensor_k(self, conform: Conform) -> None:
        x = distinct(3, 5)
        conform(lambda x, k: x.topk(k), (x, tensor(3)), test_with_inputs=[(x, tensor(2))])

    @min_opset(10)
    def test_topk_with_k_from_dynamic_size(self, conform: Conform) -> None:
        axes = {"x": {1: "columns"}}
        conform(lambda x: x.topk(x.shape[1] // 2).values, randn(3, 6), dynamic_axes=axes)

    @min_opset(10)
    @needs("scripting")
    def test_scripted_topk(self, conform: Conform) -> None:
        x = distinct(3, 5)
        conform(scripted(TopOfEachRow()), (x, tensor(3)), test_with_inputs=[(x, tensor(2))])

    @min_opset(11)
    def test_topk_of_large_integers(self, conform: Conform) -> None:
        conform(lambda x: x.topk(3), distinct(2, 5, dtype=torch.int64) + 2**55)

    @each(
        "order",
        ascending=since(11, lambda x: x.sort()),
        ascending_first_axis=since(11, lambda x: x.sort(0)),
        descending=lambda x: x.sort(descending=True),
        descending_middle_axis=lambda x: x.sort(1, descending=True),
        argsort=since(11, lambda x: x.argsort(-2)),
        argsort_descending=lambda x: x.argsort(0, descending=True),
    )
    def test_sort(self, conform: Conform, order: Function) -> None:
        conform(order, distinct(3, 4, 5))

    @min_opset(11)
    def test_stable_sort(self, conform: Conform) -> None:
        conform(
            lambda x: (x.sort(stable=True), x.sort(stable=True, dim=0, descending=True)),
            repeating(),
        )

    @min_opset(11)
    @each("dtype", float64=torch.float64, int32=torch.int32)
    def test_sort_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(torch.sort, distinct(3, 4, dtype=dtype))

    @min_opset(11)
    @each("values", infinities=[1.0, inf, -2.0, -inf], nan_goes_last=[3.0, nan, 1.0, 2.0])
    def test_sort_non_finite(self, conform: Conform, values: list[float]) -> None:
        conform(torch.sort, tensor(values))

    @min_opset(11)
    def test_sort_dynamic_axis(self, conform: Conform) -> None:
        conform(lambda x: x.sort(0).values, randn(4, 3), dynamic_axes={"x": {0: "rows"}})

    @min_opset(11)
    @each(
        "pick",
        kthvalue=lambda x: x.kthvalue(2, 1),
        lower_median=lambda x: x.median(1),
    )
    def test_order_statistic(self, conform: Conform, pick: Function) -> None:
        conform(pick, distinct(3, 4, 5))

    @min_opset(11)
    @each(
        "find",
        values=lambda x: x.unique(),
        counts=lambda x: x.unique(return_counts=True),
        inverse=lambda x: x.unique(return_inverse=True),
        integers=lambda x: x.long().flatten().unique(return_inverse=True, return_counts=True),
        rows=lambda x: x.unique(dim=0, return_inverse=True, return_counts=True),
        negative_axis=lambda x: x.unique(dim=-1, return_inverse=True, return_counts=True),
        consecutive=lambda x: x.long().t().flatten().unique_consecutive(return_counts=True),
    )
    def test_unique(self, conform: Conform, find: Function) -> None:
        conform(find, repeating())

    @min_opset(9)
    @each("right", left=False, right=True)
    def test_bucketize(self, conform: Conform, right: bool) -> None:
        conform(
            lambda x: torch.bucketize(x, tensor([-1.0, 0.5, 2.5]), right=right),
            repeating(),
        )

    @min_opset(9)
    def test_bucketize_by_dynamic_boundaries(self, conform: Conform) -> None:
        conform(
            torch.bucketize,
            (tensor([-2.0, 0.75, 4.0]), tensor([-1.0, 0.5])),
            input_names=["x", "boundaries"],
            dynamic_axes={"boundaries": {0: "buckets"}},
            test_with_inputs=[(tensor([-2.0, 0.75, 4.0]), tensor([-3.0, -1.0, 0.5, 2.5]))],
        )
