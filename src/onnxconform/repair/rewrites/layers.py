"""Rewrites of pooling, normalization, convolution, attention and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxconform.repair.rewrites.elementwise import log_sigmoid


def per_axis(rank: int, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * (rank // len(values))


def adaptive_pool(
    kind: str, rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    """One axis at a time, each window is gathered at the width of the widest."""
    for axis, count in enumerate(per_axis(rank, output_size), input.ndim - rank):
        if count is None:
            continue
        size, windows = input.shape[axis], torch.arange(count, device=input.device)[:, None]
        starts, ends = windows * size // count, ((windows + 1) * size + count - 1) // count
        places = starts + torch.arange(size // count + 2, device=input.device)
        x = input.transpose(axis, -1)[..., torch.minimum(places, ends - 1)]
        if kind == "max":
            x = x.amax(-1)
        else:
            x = torch.where(places < ends, x, 0.0).sum(-1) / (ends - starts)[:, 0].to(x.dtype)
        input = x.transpose(axis, -1).to(input.dtype)
    return input


def pool(
    kind: str, rank: int, input: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **kw: Any
) -> Tensor:
    """A kernel whose size is traced is taken to span its axis, which ONNX can only reduce."""
    kernel, strides = per_axis(rank, kernel_size), per_axis(rank, stride or kernel_size)
    for n, axis in enumerate(range(input.ndim - rank, input.ndim)):
        if not isinstance(kernel[n], int) and kernel[n] == input.shape[axis]:
            input = input.amax(axis, True) if kind == "max" else input.mean(axis, True)
            kernel[n] = strides[n] = 1
    function = getattr(F, f"{kind}_pool{rank}d")
    batched = input if input.ndim == rank + 2 else input[None]
    pooled = function(batched, [int(k) for k in kernel], [int(s) for s in strides], *args, **kw)
    return pooled if batched is input else pooled[0]  # type: ignore[no-any-return]


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if not divisor_override:
        return pool("avg", rank, input, kernel_size, stride, padding, ceil_mode, count_include_pad)
    if ceil_mode:
        return NotImplemented
    means = pool("avg", rank, input, kernel_size, stride, padding)
    return means * math.prod(per_axis(rank, kernel_size)) / divisor_override


def convolution(name: str, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager takes a list of one stride, padding or dilation for all axes."""
    given = [*args, *kwargs.values()]
    if weight.ndim == 3 or not any(isinstance(x, list | tuple) and len(x) == 1 for x in given):
        return NotImplemented
    full = [per_axis(weight.ndim - 2, x) if isinstance(x, list | tuple) else x for x in given]
    named = dict(zip(kwargs, full[len(args) :], strict=True))
    return getattr(F, name)(input, weight, *full[: len(args)], **named)


def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Any
) -> Any:
    """TorchScript pads with zeros, and keeps padding that no sequence fills."""
    unpack = torch.ops.aten._pad_packed_sequence
    padded, lengths = unpack(data, batch_sizes, batch_first, padding_value, total_length)
    if torch.is_tensor(total_length):  # Else the caller has given it.
        padded = padded.index_select(int(batch_first), torch.arange(lengths.max()))
    if padding_value:
        steps = torch.arange(padded.shape[int(batch_first)]).int()  # As ONNX has the lengths.
        is_past = (steps >= lengths.int()[:, None]).transpose(0, int(not batch_first))
        is_past = is_past[(..., *[None] * (padded.ndim - 2))]
        padded = padded.masked_fill(is_past.to(padded.device), padding_value)
    return padded, lengths


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[Any],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    power = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x if weight is None else x * weight).to(input.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[Any],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """It needs only the number of axes, and not their sizes."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    centred = x - x.mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = rms_norm(centred, normalized_shape, weight, eps)
    return (x if bias is None else x + bias).to(input.dtype)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        heads = torch.arange(query.shape[-3], device=key.device) * key.shape[-3] // query.shape[-3]
        key, value = key.index_select(-3, heads), value.index_select(-3, heads)
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(n, device=key.device) for n in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_boolean else scores + attn_mask
    sees_nothing = scores.amax(-1, keepdim=True) == -math.inf
    return torch.where(sees_nothing, 0.0, scores.softmax(-1)).to(value.dtype) @ value


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Any:
    if (size_average, reduce) != (None, None):
        return NotImplemented
    factor = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    losses = (1 - target) * input - factor * log_sigmoid(input)
    return reduced(losses if weight is None else losses * weight, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """With smoothing, or with probabilities as the target."""
    is_needed = label_smoothing or target.is_floating_point()
    if not is_needed or input.ndim < 2 or (size_average, reduce) != (None, None):
        return NotImplemented
    logs, along = input.log_softmax(1), [-1] + [1] * (input.ndim - 2)
    weighted = logs if weight is None else logs * weight.view(along)
    if target.is_floating_point():
        smooth = target * (1 - label_smoothing) + label_smoothing / input.shape[1]
        return reduced(-(weighted * smooth).sum(1), reduction)
    counts = target != ignore_index
    classes = torch.where(counts, target, 0)
    own = weighted.gather(1, classes.unsqueeze(1)).squeeze(1)
    losses = -torch.where(
        counts, own * (1 - label_smoothing) + weighted.mean(1) * label_smoothing, 0.0
    )
    if reduction != "mean":
        return reduced(losses, reduction)
    return losses.sum() / (counts.to(logs.dtype) * (1 if weight is None else weight[classes])).sum()
