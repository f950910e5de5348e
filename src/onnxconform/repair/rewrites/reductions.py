"""Rewrites of reductions, norms and linear algebra."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from onnxconform.repair.rewrites.elementwise import promoted


def axes_of(x: Tensor, dim: Any) -> list[int]:
    return list(range(x.ndim)) if dim is None else [dim] if isinstance(dim, int) else list(dim)


def any_of(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    counts, axes = (input != 0).long(), axes_of(input, dim)
    found = (counts.sum(axes, keepdim) if axes else counts) > 0
    return found.to(torch.uint8) if input.dtype == torch.uint8 else found


def all_of(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    found = ~any_of(input == 0, dim, keepdim)
    return found.to(torch.uint8) if input.dtype == torch.uint8 else found


def cast_first(method: str, input: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """Exporters apply `dtype` to the result."""
    kwargs.pop("_stacklevel", None)
    return getattr(input.to(dtype), method)(*args, **kwargs) if dtype else NotImplemented


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    return input.to(dtype).cumsum(dim).to(dtype)


def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """It takes memory in the square of the axis."""
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    x = input.to(dtype).transpose(dim, -1)
    places = torch.arange(x.shape[-1], device=x.device)
    return torch.where(places <= places[:, None], x.unsqueeze(-2), 1).prod(-1).transpose(dim, -1)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """It takes memory in the square of the axis."""
    x = input.transpose(dim, -1)
    places = torch.arange(x.shape[-1], device=x.device)
    so_far = torch.where(places <= places[:, None], x.unsqueeze(-2), -math.inf)
    peak = so_far.amax(-1, keepdim=True)
    terms = torch.where(so_far == peak, 1.0, (so_far - peak).exp())
    return (terms.sum(-1).log() + peak.squeeze(-1)).transpose(dim, -1)


def var(input: Tensor, dim: Any = None, *, correction: float = 1, keepdim: bool = False) -> Any:
    if isinstance(dim, bool):  # It is the old `unbiased`.
        return NotImplemented
    axes = axes_of(input, dim)
    count = torch.ones_like(input).sum(axes, keepdim)
    squares = (input - input.mean(axes, keepdim=True)).square().sum(axes, keepdim)
    return squares / (count - correction).clamp(min=0)


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    """ONNX's TopK keeps equal values in their order, and so does torch on the CPU."""
    return input.sort(dim, descending) if stable else NotImplemented


def kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    place = torch.zeros(1, dtype=torch.int64, device=input.device) + (k - 1)
    values, indices = (each.index_select(dim, place) for each in input.sort(dim))
    found = (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))
    return torch.return_types.kthvalue(found)


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(input.flatten(), 0).values
    values, indices = kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim)
    if input.is_floating_point():  # A NaN wins.
        has_nan, first = input.isnan().int().max(dim, keepdim)
        values = torch.where(has_nan > 0, math.nan, values)
        indices = torch.where(has_nan > 0, first, indices)
    return torch.return_types.median((values, indices))


def vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    size, axes = x.to(dtype or x.dtype).abs(), axes_of(x, dim)
    if math.isinf(ord):
        return size.amax(axes, keepdim) if ord > 0 else size.amin(axes, keepdim)
    if ord == 0:
        return (size != 0).to(size.dtype).sum(axes, keepdim)
    wide = size.to(torch.promote_types(size.dtype, torch.float32))
    power = torch.tensor(ord, dtype=wide.dtype)  # A Python number would be rounded to float32.
    return wide.pow(power).sum(axes, keepdim).pow(power.reciprocal()).to(size.dtype)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    others = [axis for axis in range(input.ndim) if axis != dim % input.ndim]
    norms = vector_norm(input, p, others, keepdim=True)
    return input * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1.0)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = promoted(x1, x2)
    a, b = (x.expand_as(a * b) for x in (a, b))
    first, second = (x / vector_norm(x, 2, dim, keepdim=True).clamp(min=eps) for x in (a, b))
    return (first * second).sum(dim).to(a.dtype)


def einsum(equation: str, *operands: Any) -> Any:
    """ONNX's Einsum has one dtype, where eager promotes, and widens a sum of integers."""
    tensors = operands if torch.is_tensor(operands[0]) else operands[0]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    given, arrow, kept = equation.partition("->")
    is_a_sum = len(tensors) == 1 and arrow and any(x.isalpha() and x not in kept for x in given)
    if is_a_sum and not dtype.is_floating_point:
        dtype = torch.int64
    if all(x.dtype == dtype for x in tensors):
        return NotImplemented
    return torch.einsum(equation, *(x.to(dtype) for x in tensors))


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    return batch1.bmm(batch2) * alpha if beta == 0 else NotImplemented


def inverse(A: Tensor) -> Any:
    """Gauss-Jordan elimination with pivoting. It is unrolled, and so for small matrices only."""
    size = int(A.shape[-1])
    if size > 8:
        return NotImplemented
    rows = torch.arange(size, device=A.device)[:, None]
    work = torch.cat([A, (rows == rows.t()).to(A.dtype).expand_as(A)], -1)
    for k in range(size):
        best = work[..., k:, k : k + 1].abs().argmax(-2, keepdim=True) + k
        pivot = torch.where(rows == best, work, 0.0).sum(-2, keepdim=True)
        work = torch.where(rows == best, work[..., k : k + 1, :], work)
        pivot = pivot / pivot[..., k : k + 1]
        work = torch.where(rows == k, pivot, work - work[..., k : k + 1] * pivot)
    return work[..., size:]
