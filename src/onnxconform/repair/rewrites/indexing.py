"""Rewrites of functions that move elements."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    if dims is None:
        return roll(input.flatten(), shifts, 0).view_as(input)
    shifts, dims = (x if isinstance(x, list | tuple) else [x] for x in (shifts, dims))
    for shift, dim in zip(shifts, dims, strict=True):
        places = torch.arange(input.shape[dim], device=input.device)
        size = places.new_full((), input.shape[dim])  # dynamo has no remainder by a dynamic size.
        input = input.index_select(dim, (places - shift) % size)
    return input


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    last = [dim1 % input.ndim, dim2 % input.ndim]
    x = input.permute([axis for axis in range(input.ndim) if axis not in last] + last)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    places = torch.arange(x.shape[-2], device=x.device)[: x.shape[-1]]
    return x.flatten(x.ndim - 2).index_select(-1, places * (x.shape[-1] + 1))


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    if (dim1, dim2) != (-2, -1):
        return NotImplemented
    by_row = F.pad(input, (max(-offset, 0), max(offset, 0))) if offset else input
    places = torch.arange(by_row.shape[-1], device=input.device)
    is_on_it = places == places[:, None] + offset
    return torch.where(is_on_it, by_row.unsqueeze(-1), input.new_zeros(()))


def diag(input: Tensor, diagonal_offset: int = 0, **named: int) -> Any:
    offset = named.get("diagonal", diagonal_offset)
    return diag_embed(input, offset) if input.ndim == 1 else diagonal(input, offset)


def take(input: Tensor, index: Tensor) -> Tensor:
    return input.flatten()[index]


def one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    is_open = isinstance(num_classes, int) and num_classes < 0
    classes = torch.arange(tensor.max() + 1 if is_open else num_classes, device=tensor.device)  # type: ignore[arg-type]
    return (tensor.unsqueeze(-1) == classes).long()


def getitem(input: Tensor, index: Any) -> Any:
    """With several tensors as indices, each counted from the front."""
    parts = index if isinstance(index, tuple) else (index,)
    are_numbers = [torch.is_tensor(x) and x.dtype in (torch.int32, torch.int64) for x in parts]
    others = (x for x, is_numbers in zip(parts, are_numbers, strict=True) if not is_numbers)
    if not any(are_numbers) or not all(isinstance(x, int | slice) for x in others):
        return NotImplemented
    return input[
        tuple(
            torch.where(x < 0, x + input.shape[axis], x).long() if are_numbers[axis] else x
            for axis, x in enumerate(parts)
        )
    ]


def index_put(input: Tensor, indices: Any, values: Any, accumulate: bool = False) -> Tensor:
    """Exporters are better at reading by an index than at writing by one."""
    flat = input.flatten()
    places = torch.arange(flat.shape[0], device=flat.device).view_as(input)[tuple(indices)]
    values = values if torch.is_tensor(values) else input.new_full((), values)
    scatter = flat.scatter_add if accumulate else flat.scatter
    written = scatter(0, places.reshape(-1), values.to(input.dtype).expand_as(places).reshape(-1))
    return written.view_as(input)


def setitem(input: Tensor, index: Any, values: Any) -> None:
    if torch.is_tensor(index) and index.dtype == torch.bool and index.ndim == 0:
        input.copy_(torch.where(index, values, input).to(input.dtype).expand_as(input))
    else:
        input.copy_(index_put(input, index if isinstance(index, tuple) else (index,), values))


def copy_into(input: Tensor, src: Any, non_blocking: bool = False) -> Any:
    return (
        input.copy_(src.to(input.dtype).expand_as(input))
        if torch.is_tensor(src)
        else NotImplemented
    )


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    along = index.long().view([-1] + [1] * (input.ndim - 1 - dim % input.ndim))
    return input.scatter_add(dim, along.expand_as(source), source * alpha)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean") or not input.is_floating_point():
        return NotImplemented
    zeros = torch.zeros_like(input)
    counts = zeros.scatter_add(dim, index, torch.ones_like(src))
    sums = (input if include_self else zeros).scatter_add(dim, index, src)
    found = sums / (counts + int(include_self)) if reduce == "mean" else sums
    return torch.where(counts > 0, found, input)
