"""Reading and writing parts of a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, randn, tensor

from onnxconform.suite.support import Conform, Function, cube, each, min_opset, since

each_axis = each("axis", first=0, middle=1, negative=-1)
each_dtype = each(
    "dtype",
    float16=torch.float16,
    float64=torch.float64,
    int32=torch.int32,
    int64=torch.int64,
    uint8=torch.uint8,
    bool=torch.bool,
)


def counting(dtype: torch.dtype, *shape: int) -> Tensor:
    """Values that tell places apart in any dtype; in int64, only if they stay integers."""
    values = torch.randperm(torch.Size(shape).numel()).reshape(shape)
    if dtype == torch.bool:
        return values % 2 == 0
    return (values + 2**53 if dtype == torch.int64 else values).to(dtype)


def part_along(axis: int, size: int) -> Tensor:
    """Values for `size` places along one axis of a cube."""
    shape = [3, 4, 5]
    shape[axis] = size
    return randn(shape)


def distinct_places(shape: tuple[int, ...], axis: int, count: int) -> Tensor:
    """Indices along `axis` with no place twice: which of two writes wins is unspecified."""
    return torch.rand(shape).argsort(axis).narrow(axis, 0, count).contiguous()


def assigned(x: Tensor, index: Any, value: Any) -> Tensor:
    x = x.clone()
    x[index] = value
    return x


class TestIndexing:
    @each(
        "read",
        first=lambda x: x[1],
        last=lambda x: x[-1],
        middle_axis=lambda x: x[:, 2],
        negative_on_last_axis=lambda x: x[:, :, -2],
        every_axis=lambda x: x[2, -3, 4],
        select=lambda x: x.select(-2, 3),
    )
    def test_integer_index(self, conform: Conform, read: Function) -> None:
        conform(read, cube())

    @each(
        "read",
        closed=lambda x: x[1:2, 1:3],
        open_start=lambda x: x[:, :3],
        open_stop=lambda x: x[:, :, 2:],
        negative_start=lambda x: x[:, -3:],
        negative_stop=lambda x: x[0:-1],
        last_element=lambda x: x[:, :, -1:],
        both_negative=lambda x: x[:, -3:-1, -4:-2],
        stop_past_the_end=lambda x: x[:, 1:100],
        start_before_the_beginning=lambda x: x[:, -100:2],
        start_past_the_end=lambda x: (x[:, 10:], x[1:]),
        stop_before_start=lambda x: (x[:, 3:1], x[1:]),
        stepped=since(10, lambda x: x[:, :, ::2]),
        stepped_on_two_axes=since(10, lambda x: x[:, 1::2, -5:-1:3]),
        with_integer=lambda x: x[1:, -1, :2],
        ellipsis_first=lambda x: x[..., 1:3],
        ellipsis_between=lambda x: x[1:, ..., -1],
        none=lambda x: x[None, :, None, 1:],
        none_last=lambda x: x[..., None],
    )
    def test_slice(self, conform: Conform, read: Function) -> None:
        conform(read, cube())

    @min_opset(10)
    @each(
        "read",
        stop=lambda x: x[: x.shape[0] - 1],
        start=lambda x: x[:, x.shape[1] // 2 :],
        other_axis=lambda x: x[:, :, : x.shape[0]],
        negative=lambda x: x[:, -2:, -1],
        last=lambda x: x[-1, -1],
        narrow=lambda x: x.narrow(1, 0, x.shape[1] - 1),
    )
    def test_bounds_from_dynamic_sizes(self, conform: Conform, read: Function) -> None:
        conform(read, randn(3, 4, 9), dynamic_axes={"x": {0: "rows", 1: "columns"}})

    @min_opset(10)
    def test_bounds_from_another_input(self, conform: Conform) -> None:
        axes = {"x": {0: "total"}, "y": {0: "wanted"}}
        conform(lambda x, y: x[: y.shape[0]], (randn(9, 2), randn(3)), dynamic_axes=axes)

    @each(
        "read",
        one=lambda x, i, j: x[i],
        on_last_axis=lambda x, i, j: x[..., j],
        adjacent=lambda x, i, j: x[:, i, j],
        adjacent_in_front=lambda x, i, j: x[i, j],
        apart=lambda x, i, j: x[i, :, j],
        apart_by_ellipsis=lambda x, i, j: x[i, ..., j],
        broadcast=lambda x, i, j: x[:, i[:, None], j],
        broadcast_apart=lambda x, i, j: x[i[:, None], :, j],
        with_slices=lambda x, i, j: x[1:, i, 1:4, j],
        with_integer=lambda x, i, j: x[1, i, :, j],
        with_none=lambda x, i, j: x[None, i, None, j],
        three=lambda x, i, j: x[i, j, :, i],
        matrix=lambda x, i, j: x[:, torch.stack((i, j))],
        list=lambda x, i, j: x[:, [2, 0], :, [1, 3]],
    )
    @min_opset(9)
    def test_advanced_index(self, conform: Conform, read: Function) -> None:
        conform(read, (randn(3, 4, 5, 6), tensor([2, 0, 2]), tensor([1, 3, 0])))

    @min_opset(11)
    @each(
        "read",
        one=lambda x, i, j: x[:, j],
        adjacent=lambda x, i, j: x[i, j],
        apart=lambda x, i, j: x[i, :, j],
    )
    def test_negative_advanced_index(self, conform: Conform, read: Function) -> None:
        conform(read, (cube(), tensor([-1, 0, 1]), tensor([1, -4, -2])))

    def test_int32_index(self, conform: Conform) -> None:
        conform(lambda x, i: x[i], (cube(), tensor([2, 0], dtype=torch.int32)))

    def test_empty_index(self, conform: Conform) -> None:
        conform(lambda x, i: x[:, i], (cube(), tensor([], dtype=torch.int64)))

    @each_dtype
    def test_read_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x, i: (x[i], x[1:, -1]), (counting(dtype, 3, 4), tensor([2, 0])))

    @min_opset(9)
    @each(
        "read",
        whole=lambda x: x[x > 0],
        first_axis=lambda x: x[x[:, 0, 0] >= x[1, 0, 0]],
        last_axis=lambda x: x[..., x[0, 0] >= x[0, 0, 2]],
        two_axes=lambda x: x[x[:, :, 0] > 0],
        masked_select=lambda x: x.masked_select(x > 0),
        masked_select_broadcast=lambda x: x.masked_select(x[0] > 0),
    )
    def test_boolean_mask(self, conform: Conform, read: Function) -> None:
        conform(read, cube())

    @min_opset(9)
    def test_mask_that_selects_nothing(self, conform: Conform) -> None:
        conform(lambda x, mask: x[mask], (cube(), tensor([False, False, False])))

    @each(
        "axis, start",
        first=(0, 1),
        middle=(1, 2),
        negative_axis=(-1, 3),
        negative_start=(1, -3),
        negative_start_to_the_end=(1, -2),
    )
    def test_narrow(self, conform: Conform, axis: int, start: int) -> None:
        conform(lambda x: x.narrow(axis, start, 2), cube())

    @each_axis
    def test_index_select(self, conform: Conform, axis: int) -> None:
        conform(lambda x, i: x.index_select(axis, i), (cube(), tensor([2, 0, 2, 1])))

    def test_index_select_constant_scalar(self, conform: Conform) -> None:
        conform(lambda x: x.index_select(1, tensor(2)), cube())

    def test_index_select_computed_scalar(self, conform: Conform) -> None:
        conform(lambda x, i: x.index_select(1, i + 1), (cube(), tensor(2)))

    @min_opset(9)
    @each_axis
    def test_gather(self, conform: Conform, axis: int) -> None:
        conform(lambda x, i: x.gather(axis, i), (cube(), torch.randint(3, (3, 4, 5))))

    @min_opset(9)
    def test_gather_with_smaller_index(self, conform: Conform) -> None:
        conform(lambda x, i: x.gather(1, i), (cube(), torch.randint(4, (2, 6, 3))))

    @min_opset(9)
    def test_take_along_dim(self, conform: Conform) -> None:
        conform(lambda x, i: x.take_along_dim(i, 1), (cube(), torch.randint(4, (3, 2, 1))))

    @each("index", matrix=[[0, 59], [17, 17]], negative=since(11, [-1, 3, -60]), scalar=7)
    def test_take(self, conform: Conform, index: Any) -> None:
        conform(torch.take, (cube(), tensor(index)))

    @min_opset(9)
    @each(
        "find",
        matrix=lambda x: x.nonzero(),
        as_tuple=lambda x: x.nonzero(as_tuple=True),
        booleans=lambda x: (x < 0).nonzero(),
        where=lambda x: torch.where(x > 0),
    )
    def test_nonzero(self, conform: Conform, find: Function) -> None:
        conform(find, tensor([[0.0, -1.5, 0.0], [0.25, -0.0, float("nan")]]))

    @min_opset(9)
    def test_nonzero_of_0d_tensor(self, conform: Conform) -> None:
        conform(lambda x: x.nonzero(), tensor(2.5))

    @min_opset(9)
    @each_axis
    def test_index_fill(self, conform: Conform, axis: int) -> None:
        conform(lambda x, i: x.index_fill(axis, i, -1.5), (cube(), tensor([2, 0])))

    @min_opset(9)
    @each_axis
    def test_index_copy(self, conform: Conform, axis: int) -> None:
        conform(
            lambda x, i, v: x.index_copy(axis, i, v), (cube(), tensor([2, 0]), part_along(axis, 2))
        )

    @min_opset(9)
    @each_axis
    def test_index_add(self, conform: Conform, axis: int) -> None:
        conform(
            lambda x, i, v: x.index_add(axis, i, v), (cube(), tensor([2, 0]), part_along(axis, 2))
        )

    @min_opset(9)
    def test_index_add_with_alpha(self, conform: Conform) -> None:
        args = (cube(), tensor([2, 0]), part_along(1, 2))
        conform(lambda x, i, v: x.index_add(1, i, v, alpha=-2.5), args)

    @min_opset(16)
    def test_index_add_with_duplicates(self, conform: Conform) -> None:
        conform(lambda x, i, v: x.index_add(1, i, v), (cube(), tensor([1, 3, 1]), part_along(1, 3)))

    @min_opset(11)
    @each("accumulate", replace=False, accumulate=True)
    @each(
        "write",
        rows=lambda x, i, v, add: x.index_put((i,), v, add),
        elements=lambda x, i, v, add: x.index_put((i, i + 1), v[:, 0], add),
        broadcast_value=lambda x, i, v, add: x.index_put((i,), v[0], add),
        every_row_in_order=lambda x, i, v, add: x[:2].index_put((tensor([0, 1]),), v, add),
        mask=lambda x, i, v, add: x.index_put((x > 0,), v[0, 0], add),
    )
    def test_index_put(self, conform: Conform, write: Function, accumulate: bool) -> None:
        conform(
            lambda x, i, v: write(x, i, v, accumulate), (randn(3, 4), tensor([2, 0]), randn(2, 4))
        )

    @min_opset(16)
    def test_index_put_accumulates_duplicates(self, conform: Conform) -> None:
        args = (randn(3, 4), tensor([2, 0, 2]), randn(3, 4))
        conform(lambda x, i, v: x.index_put((i,), v, accumulate=True), args)

    @min_opset(11)
    @each(
        "write",
        integer=lambda x, v: assigned(x, 1, v[0]),
        negative_integer=lambda x, v: assigned(x, (slice(None), -1), v[:, 0]),
        slice=lambda x, v: assigned(x, slice(1, 3), v[:2]),
        two_slices=lambda x, v: assigned(x, (slice(1, None), slice(None, -1)), v[:2, :3]),
        stepped=lambda x, v: assigned(x, (..., slice(1, None, 2)), v[..., :2]),
        broadcast=lambda x, v: assigned(x, (slice(None), slice(1, 3)), v[0, 0]),
        number=lambda x, v: assigned(x, (0, slice(1, 3)), -2.5),
        list=lambda x, v: assigned(x, (slice(None), [3, 0]), v[:, :2]),
        lists_apart=lambda x, v: assigned(x, ([2, 0], slice(None), [1, 4]), v[:2, :, 0]),
        negative_list=lambda x, v: assigned(x, [-1, 0], v[:2]),
        mask_and_number=lambda x, v: assigned(x, v > 0, 7.0),
        mask_and_values=lambda x, v: assigned(x, v > 0, v[v > 0]),
        mask_of_rows=lambda x, v: assigned(x, v[:, :, 0] > 0, v[0, 0]),
    )
    def test_assignment(self, conform: Conform, write: Function) -> None:
        conform(write, (cube(), cube()))

    @min_opset(9)
    def test_assignment_by_0d_mask(self, conform: Conform) -> None:
        conform(lambda x: assigned(x, x.sum() > 0, 2.0), tensor([1.0, -0.5, 3.0]))

    @min_opset(9)
    @each("columns", square=3, one_column=1)
    def test_assignment_of_number_to_masked_rows(self, conform: Conform, columns: int) -> None:
        args = (randn(3, columns), tensor([False, True, False]))
        conform(lambda x, mask: assigned(x, mask, 7.0), args)

    @min_opset(11)
    @each("index", alone=None, after_integer=(1, None))
    def test_assignment_through_new_axis(self, conform: Conform, index: Any) -> None:
        conform(lambda x, v: assigned(x, index, v), (randn(3, 4), randn(4)))

    @min_opset(11)
    def test_assignment_to_empty_slice(self, conform: Conform) -> None:
        conform(lambda x, v: assigned(x, slice(3, None), v), (randn(3), randn(1)))

    @min_opset(11)
    @each(
        "write",
        number=lambda x, mask: assigned(x, (mask, 1), 7.0),
        values=lambda x, mask: assigned(x, (mask, 1), x[mask, 0]),
    )
    def test_assignment_by_mask_and_integer(self, conform: Conform, write: Function) -> None:
        conform(write, (randn(3, 4), tensor([False, True, True])))

    @min_opset(11)
    def test_assignment_to_dynamic_slice(self, conform: Conform) -> None:
        def model(x: Tensor) -> Tensor:
            return assigned(x, slice(1, None), x[:-1] * 2)

        conform(model, randn(4, 3), dynamic_axes={"x": {0: "rows"}})

    @min_opset(11)
    @each_dtype
    def test_assignment_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        args = (counting(dtype, 3, 4), tensor([2, 0]), counting(dtype, 2, 4))
        conform(assigned, args)

    @min_opset(11)
    @each(
        "write",
        slice=lambda y: y[1:, 2].add_(10),
        row_of_row=lambda y: y[1][2].fill_(10),
        copy=lambda y: y[:, :2].copy_(y[:, 2:] + 10),
        view=lambda y: y.view(-1).add_(10),
        transpose=lambda y: y.transpose(0, 2)[1].mul_(10),
        narrow=lambda y: y.narrow(2, 1, 2).zero_(),
        chunk=lambda y: y.chunk(2, 1)[1].neg_(),
        diagonal=lambda y: y.diagonal(0, 1, 2).fill_(10),
    )
    def test_write_through_view(self, conform: Conform, write: Function) -> None:
        def model(x: Tensor) -> Tensor:
            y = x * 2
            write(y)
            return y

        conform(model, cube())

    @min_opset(11)
    @each("index", row=1, slice=slice(1, None))
    def test_write_through_named_view(self, conform: Conform, index: Any) -> None:
        def model(x: Tensor) -> Tensor:
            y = x * 2
            # On two lines, since TorchScript pairs a write only with indexing on its own line.
            part = y[index]
            part.fill_(10)
            return y

        conform(model, cube())

    @min_opset(8)
    def test_copy_broadcasts_its_source(self, conform: Conform) -> None:
        conform(lambda x, row: x.clone().copy_(row), (randn(3, 4), randn(4)))

    @min_opset(11)
    def test_view_sees_write_to_its_base(self, conform: Conform) -> None:
        def model(x: Tensor) -> Tensor:
            base = x * 2
            view = base[1]
            base.add_(10)
            return view * 3

        conform(model, cube())

    @min_opset(9)
    @each(
        "shape, axis",
        rank2_first=((3, 4), 0),
        rank2_negative=((3, 4), -1),
        rank3_middle=((3, 4, 5), 1),
        rank4_middle=((2, 3, 4, 5), 2),
    )
    def test_scatter(self, conform: Conform, shape: tuple[int, ...], axis: int) -> None:
        index = distinct_places(shape, axis, 2)
        conform(lambda x, i, v: x.scatter(axis, i, v), (randn(shape), index, randn(index.shape)))

    @min_opset(9)
    @each(
        "write",
        number=lambda x, i, v: x.scatter(1, i, 2.5),
        integer_into_floats=lambda x, i, v: x.scatter(1, i, 3),
        larger_source=lambda x, i, v: x.scatter(1, i, v),
        expanded_index=lambda x, i, v: x.scatter(1, i[:1].expand(3, 2), v[:, :2]),
        in_place=lambda x, i, v: x.clone().scatter_(1, i, v[:, :2]),
    )
    def test_scatter_form(self, conform: Conform, write: Function) -> None:
        conform(write, (randn(3, 4), distinct_places((3, 4), 1, 2), randn(3, 4)))

    @min_opset(9)
    @each_axis
    def test_scatter_add(self, conform: Conform, axis: int) -> None:
        index = distinct_places((3, 4, 5), axis, 2)
        conform(lambda x, i, v: x.scatter_add(axis, i, v), (cube(), index, randn(index.shape)))

    @min_opset(16)
    def test_scatter_add_of_larger_source(self, conform: Conform) -> None:
        args = (randn(3, 4), distinct_places((3, 4), 1, 2), randn(3, 4))
        conform(lambda x, i, v: x.scatter_add(1, i, v), args)

    @min_opset(16)
    def test_scatter_add_with_duplicates(self, conform: Conform) -> None:
        index = tensor([[0, 0, 3], [2, 1, 2]])
        conform(lambda x, i, v: x.scatter_add(1, i, v), (randn(2, 4), index, randn(2, 3)))

    @each("include_self", with_self=True, without_self=False)
    @each(
        "reduce",
        sum=since(16, "sum"),
        prod=since(16, "prod"),
        mean=since(16, "mean"),
        amax=since(18, "amax"),
        amin=since(18, "amin"),
    )
    def test_scatter_reduce(self, conform: Conform, reduce: str, include_self: bool) -> None:
        conform(
            lambda x, i, v: x.scatter_reduce(1, i, v, reduce, include_self=include_self),
            (randn(3, 4), tensor([[0, 0, 3], [2, 1, 2], [1, 1, 1]]), randn(3, 3)),
        )

    @min_opset(16)
    def test_shape_after_scatter_reduce(self, conform: Conform) -> None:
        conform(
            lambda x, i, v: torch.ones_like(x.scatter_reduce(1, i, v, "sum")),
            (randn(2, 4), tensor([[0, 0, 3], [2, 1, 2]]), randn(2, 3)),
        )

    @min_opset(9)
    @each(
        "fill",
        number=lambda x, mask: x.masked_fill(mask, 2.5),
        broadcast_mask=lambda x, mask: x.masked_fill(mask[0, :, :1], 2.5),
        infinity=lambda x, mask: x.masked_fill(mask, float("-inf")),
        tensor=lambda x, mask: x.masked_fill(mask, x[0, 0, 0]),
        in_place=lambda x, mask: x.clone().masked_fill_(mask, 0),
        integers=lambda x, mask: (x * 10).long().masked_fill(mask, 2**40),
    )
    def test_masked_fill(self, conform: Conform, fill: Function) -> None:
        conform(fill, (cube(), cube() > 0))

    @min_opset(11)
    @each("shape", same_shape=(3, 4, 5), broadcast_mask=(4, 1))
    def test_masked_scatter(self, conform: Conform, shape: tuple[int, ...]) -> None:
        conform(torch.masked_scatter, (cube(), counting(torch.bool, *shape), randn(7, 10)))
