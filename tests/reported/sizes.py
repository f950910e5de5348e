"""Exports that freeze a size of the example on an axis declared dynamic."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from . import Pair


def _image_axes():
    return {"dynamic_axes": {"x": {2: "height", 3: "width"}}}


def batch_recovered_from_windows():
    """int() fixes the batch of merged windows: https://github.com/ZhengPeng7/BiRefNet/pull/166"""

    def attend(x):
        windows = x.reshape(-1, 4, 3)
        return (windows @ windows.transpose(1, 2)).softmax(2) @ windows

    def wrong(x):
        windows = attend(x)
        batch = int(windows.shape[0] / 2)  # The fault.
        return x + windows.reshape(batch, -1, 3).mean(1, keepdim=True)

    def twin(x):
        return x + attend(x).reshape(-1, 8, 3).mean(1, keepdim=True)

    axes = {"x": {0: "batch"}}
    args, witness = (torch.randn(1, 8, 3),), (torch.randn(2, 8, 3),)
    return Pair(wrong, twin, args, witness, {"dynamic_axes": axes})


def grid_cached_by_a_dry_run():
    """A cached grid becomes a constant: https://github.com/WongKinYiu/yolov7/issues/392"""

    class Twin(nn.Module):
        def __init__(self, conv):
            super().__init__()
            self.conv = conv

        def cells(self, y):
            rows, columns = torch.arange(y.shape[2]), torch.arange(y.shape[3])
            return torch.stack(torch.meshgrid(rows, columns, indexing="ij")).float()

        def forward(self, x):
            y = self.conv(x).sigmoid()
            return (y + self.cells(y)) * 4

    class Wrong(Twin):
        grid = None

        def cells(self, y):
            if self.grid is None or self.grid.shape[1:] != y.shape[2:]:  # The fault.
                self.grid = super().cells(y)
            return self.grid

    conv, x = nn.Conv2d(3, 2, 4, stride=4), torch.zeros(1, 3, 16, 16)
    wrong = Wrong(conv)
    wrong(x)
    return Pair(wrong, Twin(conv), (x,), (torch.rand(1, 3, 16, 24),), _image_axes())


def top_k_of_fewer_candidates():
    """Python's min() fixes k: https://github.com/pytorch/pytorch/issues/71695"""

    def wrong(scores):
        passing = scores[scores > 0.3]
        return passing.topk(min(5, passing.shape[0])).values  # The fault.

    def twin(scores):
        passing = scores[scores > 0.3]
        return passing.sort(descending=True).values[:5]

    return Pair(wrong, twin, (torch.rand(24),), (torch.zeros(24),), {})


def multihead_attention_fixes_the_length():
    """nn.MultiheadAttention's reshapes are fixed: https://github.com/pytorch/pytorch/issues/120075"""

    class Wrong(nn.Module):
        def __init__(self, attention):
            super().__init__()
            self.attention = attention

        def forward(self, x):
            return self.attention(x, x, x, need_weights=False)[0]  # The fault.

    class Twin(Wrong):
        def forward(self, x):
            projected = F.linear(x, self.attention.in_proj_weight, self.attention.in_proj_bias)
            q, k, v = projected.reshape(-1, 3, 2, 4).permute(1, 2, 0, 3).unbind()
            heads = (q @ k.transpose(1, 2) / 2).softmax(2) @ v
            return self.attention.out_proj(heads.transpose(0, 1).reshape(-1, 1, 8))

    attention = nn.MultiheadAttention(8, 2)
    args, witness = (torch.rand(6, 1, 8),), (torch.rand(9, 1, 8),)
    axes = {"x": {0: "tokens"}}
    return Pair(Wrong(attention), Twin(attention), args, witness, {"dynamic_axes": axes})


def positions_not_interpolated():
    """The native size skips an interpolation: https://github.com/huggingface/transformers/pull/33226"""

    class Twin(nn.Module):
        def __init__(self, patches, table):
            super().__init__()
            self.patches, self.table = patches, table

        def positions(self, y):
            return F.interpolate(self.table, size=y.shape[2:], mode="bicubic")

        def forward(self, x):
            y = self.patches(x)
            return y.flatten(2) + self.positions(y).flatten(2)

    class Wrong(Twin):
        def positions(self, y):
            if y.shape[2] * y.shape[3] == 16 and y.shape[2] == y.shape[3]:  # The fault.
                return self.table
            return super().positions(y)

    parts = nn.Conv2d(3, 4, 2, stride=2), nn.Parameter(torch.randn(1, 4, 4, 4))
    args, witness = (torch.randn(1, 3, 8, 8),), (torch.randn(1, 3, 12, 12),)
    return Pair(Wrong(*parts), Twin(*parts), args, witness, _image_axes())


def box_scale_as_float():
    """float() fixes the scale of a resize: https://github.com/pytorch/pytorch/issues/33443"""

    def centre(x):
        heat = F.interpolate(x, size=(8, 8), mode="bilinear").mean((1, 3)).softmax(1)
        return heat @ torch.arange(8.0)

    def wrong(x):
        return centre(x) * (float(x.shape[2]) / 8)  # The fault.

    def twin(x):
        return centre(x) * x.shape[2] / 8

    args, witness = (torch.rand(1, 3, 12, 16),), (torch.rand(1, 3, 20, 16),)
    return Pair(wrong, twin, args, witness, _image_axes())


def pooling_kernel_from_the_size():
    """A kernel made from the input's size is fixed: https://github.com/pytorch/pytorch/issues/74034"""

    def wrong(x):
        return x * F.avg_pool2d(x, [int(size) for size in x.shape[2:]]).sigmoid()  # The fault.

    def twin(x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()

    args, witness = (torch.randn(1, 3, 8, 8),), (torch.randn(1, 3, 10, 12),)
    return Pair(wrong, twin, args, witness, _image_axes())


def same_padding_by_math_ceil():
    """math.ceil fixes a padding: https://github.com/zylo117/Yet-Another-EfficientDet-Pytorch/issues/519"""

    class Wrong(nn.Module):
        def __init__(self, conv):
            super().__init__()
            self.conv = conv

        def steps(self, size):
            return math.ceil(size / 2)  # The fault.

        def forward(self, x):
            high, wide = (2 * self.steps(size) + 1 - size for size in x.shape[2:])
            left, top = wide // 2, high // 2
            return self.conv(F.pad(x, (left, wide - left, top, high - top)))

    class Twin(Wrong):
        def steps(self, size):
            return (size + 1) // 2

    conv = nn.Conv2d(3, 2, 3, stride=2)
    args, witness = (torch.randn(1, 3, 8, 8),), (torch.randn(1, 3, 12, 12),)
    return Pair(Wrong(conv), Twin(conv), args, witness, _image_axes())


def length_by_len():
    """len() of a tensor is a constant: https://github.com/pytorch/tutorials/pull/1144"""

    def attend(x, length):
        future = torch.full((length, length), -1e9).triu(1)
        return (x @ x.T + future).softmax(1) @ x

    def wrong(x):
        return attend(x, len(x))  # The fault.

    def twin(x):
        return attend(x, x.shape[0])

    axes = {"x": {0: "tokens"}}
    return Pair(wrong, twin, (torch.randn(5, 4),), (torch.randn(7, 4),), {"dynamic_axes": axes})


def batch_of_one_is_specialized():
    """A dynamic batch of 1 becomes static: https://github.com/pytorch/pytorch/issues/157621"""
    weight = torch.randn(4, 2)

    def wrong(x):
        return x.transpose(1, 2) @ weight  # The fault.

    def twin(x):
        return (x.unsqueeze(3) * weight.unsqueeze(1)).sum(1)

    options = {"exporter": "dynamo", "dynamic_shapes": {"x": {0: torch.export.Dim("batch")}}}
    return Pair(wrong, twin, (torch.randn(1, 4, 3),), (torch.randn(3, 4, 3),), options)
