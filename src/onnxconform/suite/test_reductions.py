"""Reducing and accumulating along axes."""

from __future__ import annotations

from math import inf, nan
from typing import Any

import torch
from torch import Tensor, linalg, randn, tensor

from onnxconform.suite.support import Conform, Function, cube, each, min_opset, since


def integers(dtype: torch.dtype) -> Tensor:
    """Sums and products of these overflow a byte."""
    return tensor([[200, 3, 101], [7, 250, 2]], dtype=dtype)


class TestReductions:
    @each(
        "reduce",
        sum=torch.sum,
        mean=torch.mean,
        prod=torch.prod,
        max=torch.max,
        min=torch.min,
        argmax=torch.argmax,
        argmin=torch.argmin,
        std=torch.std,
        var=torch.var,
        norm=torch.norm,
        any=since(9, lambda x: ((x > 0).any(), (x > 100).any())),
        all=since(9, lambda x: ((x > 0).all(), (x < 100).all())),
    )
    def test_reduce_every_axis(self, conform: Conform, reduce: Function) -> None:
        conform(reduce, randn(2, 3))

    @each(
        "reduce",
        sum=torch.sum,
        mean=torch.mean,
        prod=torch.prod,
        amax=torch.amax,
        amin=torch.amin,
        max_with_indices=torch.max,
        min_with_indices=torch.min,
        argmax=torch.argmax,
        argmin=torch.argmin,
        logsumexp=torch.logsumexp,
        std=torch.std,
        var=torch.var,
        l1_norm=lambda x, axis, **keep: x.norm(1, axis, **keep),
        l2_norm=lambda x, axis, **keep: x.norm(2, axis, **keep),
        any=since(9, lambda x, axis, **keep: (x > 0.75).any(axis, **keep)),
        all=since(9, lambda x, axis, **keep: (x < 0.75).all(axis, **keep)),
    )
    def test_reduce_one_axis(self, conform: Conform, reduce: Function) -> None:
        conform(lambda x: (reduce(x, 0), reduce(x, 1, keepdim=True), reduce(x, -1)), cube())

    @each(
        "reduce",
        sum=torch.sum,
        mean=torch.mean,
        amax=torch.amax,
        logsumexp=torch.logsumexp,
        var_mean=torch.var_mean,
        std_mean=torch.std_mean,
        any=since(9, lambda x, axes, **keep: (x > 1.5).any(axes, **keep)),
    )
    def test_reduce_several_axes(self, conform: Conform, reduce: Function) -> None:
        conform(lambda x: (reduce(x, (2, 0)), reduce(x, (1, -1), keepdim=True)), cube())

    @each(
        "reduce",
        sum=lambda x: x.sum(dim=None, keepdim=True),
        argmax=lambda x: x.argmax(keepdim=True),
        var=lambda x: x.var(dim=None, keepdim=True),
    )
    def test_reduce_every_axis_and_keep_them(self, conform: Conform, reduce: Function) -> None:
        conform(reduce, cube())

    def test_aminmax(self, conform: Conform) -> None:
        conform(lambda x: (x.aminmax(dim=1), x.aminmax(dim=-1, keepdim=True)), cube())

    @each(
        "reduce",
        var_uncorrected=lambda x: x.var(1, correction=0),
        std_corrected_by_two=lambda x: x.std(-1, correction=2),
        var_corrected_by_a_fraction=lambda x: x.var(1, correction=0.5),
    )
    def test_variance_correction(self, conform: Conform, reduce: Function) -> None:
        conform(reduce, cube())

    def test_variance_far_from_zero(self, conform: Conform) -> None:
        """The mean square less the squared mean would lose every digit."""
        conform(lambda x: x.var(1), randn(3, 4) + 1000)

    @each("values", large=[[200.0, 199.0], [-200.0, -201.0]], masked=[[-inf, 1.0], [-inf, -800.0]])
    def test_logsumexp_stays_in_range(self, conform: Conform, values: list[list[float]]) -> None:
        conform(lambda x: x.logsumexp(1), tensor(values))

    def test_logsumexp_of_integers(self, conform: Conform) -> None:
        conform(lambda x: x.logsumexp(1), tensor([[1, 2, -3], [0, 0, 4]]))

    @each(
        "norm",
        frobenius=lambda x: torch.norm(x, "fro", (0, 2), keepdim=True),
        matrix_norm=linalg.matrix_norm,
        largest_column_sum=lambda x: linalg.matrix_norm(x, 1),
        one_of_everything=lambda x: linalg.vector_norm(x, 1),
        one_of_everything_kept=lambda x: linalg.vector_norm(x, 1, keepdim=True),
        cubic=lambda x: linalg.vector_norm(x, 3, 1),
        infinity=lambda x: linalg.vector_norm(x, inf, -1),
        negative_infinity=lambda x: linalg.vector_norm(x, -inf, 0, keepdim=True),
        zero=since(9, lambda x: linalg.vector_norm(x.relu(), 0, 1)),
        normalize=lambda x: torch.nn.functional.normalize(x, dim=-1, eps=2.0),
    )
    def test_norm_order(self, conform: Conform, norm: Function) -> None:
        conform(norm, cube())

    def test_cubic_norm_in_float64(self, conform: Conform) -> None:
        conform(lambda x: linalg.vector_norm(x, 3, 1), cube().double() * 1e20)

    def test_norm_widens_before_computing(self, conform: Conform) -> None:
        conform(lambda x: linalg.vector_norm(x, 2, 1, dtype=torch.float64), tensor([[3e30, 4e30]]))

    @each(
        "find",
        argmax=lambda x: x.argmax(1),
        argmin=lambda x: x.argmin(1),
        max=lambda x: x.max(1),
        min=lambda x: x.min(1),
    )
    def test_first_of_tied_extremes(self, conform: Conform, find: Function) -> None:
        conform(find, tensor([[1.0, 3.0, 1.0, 3.0], [2.0, 2.0, 2.0, 2.0]]))

    @each(
        "reduce",
        amax=lambda x: x.amax(1),
        argmax=lambda x: x.argmax(1),
        nansum=since(9, lambda x: x.nansum(1)),
    )
    def test_reduce_with_nan(self, conform: Conform, reduce: Function) -> None:
        conform(reduce, tensor([[1.0, nan, 3.0], [nan, 2.0, 1.0], [4.0, 6.0, 5.0]]))

    @min_opset(9)
    @each(
        "reduce, values",
        any_that_cancel=(torch.any, [[3, -3], [0, 0], [0, 2]]),
        any_fraction=(torch.any, [[0.5, 0.0], [0.0, 0.0]]),
        all_negative=(torch.all, [[3, -3], [0, 0], [0, 2]]),
    )
    def test_truth_of_numbers(self, conform: Conform, reduce: Function, values: Any) -> None:
        conform(lambda x: reduce(x, 1), tensor(values))

    @min_opset(9)
    @each("reduce", any=torch.any, all=torch.all)
    def test_truth_of_uint8_stays_uint8(self, conform: Conform, reduce: Function) -> None:
        conform(lambda x: reduce(x, 0), tensor([[0, 2, 0], [0, 1, 3]], dtype=torch.uint8))

    def test_count_nonzero(self, conform: Conform) -> None:
        conform(lambda x: x.count_nonzero(1), tensor([[0.0, -1.5, 0.25], [0.0, -0.0, 2.0]]))

    @each("dtype", float16=torch.float16, float64=torch.float64)
    @each("reduce", sum=torch.sum, mean=torch.mean, amax=torch.amax)
    def test_reduce_floats(self, conform: Conform, reduce: Function, dtype: torch.dtype) -> None:
        conform(lambda x: reduce(x, 1), cube().to(dtype))

    @each(
        "reduce, dtype",
        sum_int32=(torch.sum, torch.int32),
        sum_uint8=(torch.sum, torch.uint8),
        sum_bool=(torch.sum, torch.bool),
        prod_int32=(torch.prod, torch.int32),
        amax_int64=(torch.amax, torch.int64),
        argmin_int32=(torch.argmin, torch.int32),
    )
    def test_reduce_integers(self, conform: Conform, reduce: Function, dtype: torch.dtype) -> None:
        conform(lambda x: reduce(x, 1), integers(dtype))

    @each("large", past_float32=2**25, past_float64=2**55)
    def test_sum_of_large_integers(self, conform: Conform, large: int) -> None:
        conform(lambda x: x.sum(0), tensor([large, 1]))

    @each(
        "reduce",
        sum=lambda x: x.sum(1, dtype=torch.int64),
        mean=lambda x: x.mean(1, dtype=torch.float64),
        cumsum=since(11, lambda x: x.cumsum(1, dtype=torch.int64)),
    )
    def test_reduce_casts_first(self, conform: Conform, reduce: Function) -> None:
        conform(reduce, tensor([[1.75, 2.75, 0.75], [-1.5, -2.5, 0.25]]))

    @each("reduce", sum=torch.sum, prod=torch.prod, all=since(9, lambda x, i: (x > 0).all(i)))
    def test_reduce_empty_axis(self, conform: Conform, reduce: Function) -> None:
        conform(lambda x: reduce(x, 1), randn(2, 0))

    @each("reduce", sum=torch.sum, prod=torch.prod)
    def test_reduce_every_axis_of_empty_tensor(self, conform: Conform, reduce: Function) -> None:
        conform(reduce, randn(2, 0))

    def test_mean_of_empty_axis(self, conform: Conform) -> None:
        conform(lambda x: x.mean(1), randn(2, 0))

    @min_opset(9)
    def test_any_along_no_axis(self, conform: Conform) -> None:
        conform(lambda x: x.any(dim=()), tensor([[True, False, False], [False, False, True]]))

    def test_reduce_0d_tensor(self, conform: Conform) -> None:
        conform(lambda x: x.sum(0), tensor(2.5))

    def test_variance_along_dynamic_axis(self, conform: Conform) -> None:
        conform(lambda x: x.var(0), randn(4, 3), dynamic_axes={"x": {0: "rows"}})

    @min_opset(11)
    @each("accumulate", cumsum=torch.cumsum, cumprod=torch.cumprod, logcumsumexp=torch.logcumsumexp)
    def test_running_total(self, conform: Conform, accumulate: Function) -> None:
        conform(lambda x: (accumulate(x, 0), accumulate(x, 1), accumulate(x, -1)), cube())

    @min_opset(11)
    @each("dtype", int32=torch.int32, int64=torch.int64, bool=torch.bool)
    def test_cumsum_of_integers(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x: x.cumsum(1), integers(dtype))

    @min_opset(14)
    def test_cumsum_in_float16(self, conform: Conform) -> None:
        conform(lambda x: x.cumsum(1), tensor([[1.5, -2.0, 0.25]], dtype=torch.float16))
