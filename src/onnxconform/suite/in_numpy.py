"""ONNX operators worked out in NumPy, from the specification and by no runtime's method."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxconform.core.tolerance import Array


def sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def softmax(x: Array, axes: tuple[int, ...]) -> Array:
    powers = np.exp(x - x.max(axes, keepdims=True))
    result: Array = powers / powers.sum(axes, keepdims=True)
    return result


def conv(x: Array, w: Array, b: Array, pads: Sequence[int], strides: Sequence[int]) -> Array:
    windows = _windows(x, w.shape[2:], pads, strides, fill=0)
    result: Array = np.einsum("ncyxij,mcij->nmyx", windows, w) + b[:, None, None]
    return result


def max_pool(x: Array, kernel: Sequence[int], pads: Sequence[int], strides: Sequence[int]) -> Array:
    result: Array = _windows(x, kernel, pads, strides, fill=-np.inf).max((-2, -1))
    return result


def lrn(x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    squares = np.pad(x**2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    result: Array = x / (bias + alpha * sliding_window_view(squares, size, 1).mean(-1)) ** beta
    return result


def batch_norm(x: Array, statistics: Sequence[Array], epsilon: float = 1e-5) -> Array:
    scale, bias, mean, variance = (each[:, None, None] for each in statistics)
    result: Array = (x - mean) / np.sqrt(variance + epsilon) * scale + bias
    return result


def _windows(
    x: Array, kernel: Sequence[int], pads: Sequence[int], strides: Sequence[int], fill: float
) -> Array:
    """ONNX lists the pads as top, left, bottom, right."""
    top, left, bottom, right = pads
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=fill)
    windows = sliding_window_view(padded, tuple(kernel), (2, 3))
    result: Array = windows[:, :, :: strides[0], :: strides[1]]
    return result
