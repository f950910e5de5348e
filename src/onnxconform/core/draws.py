"""The random numbers that both sides are given in place of their own.

A draw of any shape is a stretch of one fixed table, so its offset says all about it. Bundles hold
only offsets, and so the tables must never change.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable
from enum import StrEnum

import numpy as np

from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array

OFFSETS = "onnxconform.draws"
"""Among the inputs, the offset of each draw. Without it, `offsets_in` has a default."""
# A prime, so that no row of a larger draw repeats another.
TABLE_LENGTH = 65_521
# The golden section of it, which keeps any number of offsets far apart.
_STRIDE = 40_494
_CLEARANCE = 1e-3


class Distribution(StrEnum):
    NORMAL = "normal"
    UNIFORM = "uniform"


@functools.cache
def table_of(distribution: Distribution) -> Array:
    generator = np.random.RandomState(0)  # NumPy keeps only this generator's stream fixed.
    if distribution is Distribution.NORMAL:
        return generator.standard_normal(TABLE_LENGTH).astype(np.float32)
    # None is 0, 1 or equal to another, since models take logarithms and sort them.
    values = (generator.permutation(2 * TABLE_LENGTH) + 0.5) / (2 * TABLE_LENGTH)
    # Nor is one so near a round chance, such as 0.3, that float16 could put it on the other side.
    is_clear = np.abs(values - values.round(2).clip(0.01, 0.99)) > _CLEARANCE
    return np.asarray(values[is_clear][:TABLE_LENGTH], np.float32)


def drawn(distribution: Distribution, offset: int, shape: tuple[int, ...]) -> Array:
    return np.resize(np.roll(table_of(distribution), -offset), math.prod(shape)).reshape(shape)


def offsets_of(numbers: Iterable[int]) -> Array:
    """Draws with other numbers get other values."""
    return np.array([number * _STRIDE % TABLE_LENGTH for number in numbers], np.int64)


def offsets_in(inputs: NamedValues, count: int) -> Array:
    """Of the first `count` draws of a run on these inputs."""
    given = np.asarray(inputs.get(OFFSETS, ()), np.int64)[:count]
    return np.concatenate([given, offsets_of(range(len(given), count))])


def other_offsets(count: int, seed: int) -> Array:
    """For a seed above 0. None of them is among the default ones."""
    return offsets_of(range(-seed * count, (1 - seed) * count))


def with_offsets(inputs: NamedValues, offsets: Array) -> NamedValues:
    """A later call stays one."""
    changed = copy.copy(inputs) if isinstance(inputs, dict) else dict(inputs)
    changed[OFFSETS] = offsets
    return changed


def without_offsets(inputs: NamedValues) -> NamedValues:
    return {name: x for name, x in inputs.items() if name != OFFSETS}
