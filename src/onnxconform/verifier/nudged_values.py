"""How else a right runtime might round a graph's values, where there is no eager run to nudge."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnxconform.comparison.noise import Nudge, Origin
from onnxconform.core.tolerance import Array, is_inexact, ordinary, widen
from onnxconform.graph.values import flat_arrays

_ULPS = 4
_EPS = float(np.finfo(np.float32).eps)
# These are off by a share of 1, however small their result is.
_SATURATING = frozenset({"Sigmoid", "Gelu", "Mish", "Softplus", "Elu", "Selu", "Celu"})
# Their coordinates are off by a share of the axis.
_RESAMPLING = frozenset({"Resize", "Upsample", "GridSample", "RoiAlign"})


def with_halves_widened(name: str, value: Array, origin: Origin) -> Array:
    return value.astype(np.float32) if is_inexact(value) and value.itemsize == 2 else value


class NudgedValues:
    """A `Rounder` that nudges the inputs, the matrices of weights, and what is computed from them.

    Other constants and what follows from sizes are exact on every runtime. So is a value that a
    node only moves or chooses, which has to stay equal to its original.
    """

    def __init__(self, nudge: Nudge, inputs: Collection[str]) -> None:
        self._nudge, self._inputs, self._inexact = nudge, inputs, set[str]()

    def __call__(self, name: str, value: Array, origin: Origin) -> Array:
        if not is_inexact(value):
            return value
        value = with_halves_widened(name, value, origin) if self._nudge.widens_halves else value
        is_source = not origin.operands and (name in self._inputs or value.ndim > 1)
        if not is_source and self._inexact.isdisjoint(origin.operands):
            return value
        self._inexact.add(name)
        given = [x for x in flat_arrays(origin.operands.values()) if is_inexact(x)]
        known = np.concatenate([np.zeros(0), *(np.abs(widen(x)).ravel() for x in given)])
        moved, stays = self._nudge(value), np.isin(np.abs(widen(value)), known)
        is_rounded_inside = origin.operator in _SATURATING or origin.operator in _RESAMPLING
        if not is_rounded_inside or value.dtype != np.float32 or stays.all():
            return np.where(stays, value, moved)
        noise = self._nudge.noise(value).reshape(value.shape)
        if origin.operator in _SATURATING:
            moved = moved + np.float32(_EPS * _ULPS) * noise
        else:
            image, drift = next(iter(origin.operands.values())), _drift(value)
            overall = _EPS * max([_ULPS, *image.shape[2:]]) * ordinary(value)
            moved = moved + (drift + np.float32(overall)) * noise
            stays &= drift == 0  # On a slope, one runtime hits a pixel and another just misses it.
        return np.where(stays, value, moved)


def _drift(image: Array) -> Array:
    """How far each value moves if its coordinates are off by a rounding of the axes' lengths."""
    drift = np.zeros_like(image)
    for axis in range(2, image.ndim):
        rows = np.moveaxis(image, axis, -1)
        with np.errstate(all="ignore"):
            steps = np.abs(np.diff(rows, prepend=rows[..., :1], append=rows[..., -1:]))
        steps = _EPS * image.shape[axis] * np.nan_to_num(steps, posinf=0)
        drift += np.moveaxis(np.maximum(steps[..., :-1], steps[..., 1:]), -1, axis)
    return drift
