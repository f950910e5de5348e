"""Giving each input its role, from its values, its name and what the model does with it."""

from __future__ import annotations

import numpy as np

from onnxconform.core.sample import MASKED, IntegerUses, NamedValues, Observation
from onnxconform.core.tolerance import is_inexact
from onnxconform.probes.floats import Floats
from onnxconform.probes.integers import Integers, Lengths, Permutation, Positions
from onnxconform.probes.masks import Switch, mask_of
from onnxconform.probes.roles import Empty, Role, Shapes


def roles_of(inputs: NamedValues, seen: Observation, rng: np.random.Generator) -> dict[str, Role]:
    """Sequences and empty optionals have none."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    shapes = {name: x.shape for name, x in arrays.items()}
    return {name: _role(Role(name, x, rng), shapes, seen) for name, x in arrays.items()}


def _role(plain: Role, shapes: Shapes, seen: Observation) -> Role:
    name, x = plain.name, plain.example
    is_named_mask = "mask" in name.lower() and x.ndim > 0
    uses = seen.uses.get(name) or IntegerUses()
    if not x.size:
        return Empty(name, x, plain.rng, uses.rows_of_table)
    if x.dtype.kind == "b":
        is_flag = x.size == 1 and x.ndim < 2 and not is_named_mask
        return Switch(name, x, plain.rng) if is_flag else mask_of(plain, (True, False), None)
    if x.dtype.kind in "iu":
        others = {other: shape for other, shape in shapes.items() if other != name}
        integers = _integers(plain, others, uses)
        is_binary = x.min() >= 0 and x.max() <= 1 and not (uses.rows_of_table or uses.names_groups)
        if is_binary and (is_named_mask or (x.size > 1 and type(integers) is Integers)):
            return mask_of(plain, (1, 0), None if is_named_mask else integers)
        return integers
    if not is_inexact(x) or x.itemsize == 1:
        return plain
    floats = Floats(name, x, plain.rng)
    if values := _values_of_a_float_mask(plain, is_named_mask):
        return mask_of(plain, values, None if is_named_mask else floats)
    return floats


def _integers(plain: Role, shapes: Shapes, uses: IntegerUses) -> Integers:
    x, fields = plain.example, (plain.name, plain.example, plain.rng, uses, shapes)
    rows = uses.rows_of_table
    if uses.names_groups:
        return Integers(*fields)
    length = x.shape[-1] if x.ndim else 1
    if length > 2 and (np.diff(x.astype(np.int64)) == 1).all():
        return Positions(*fields)
    if length > 2 and (np.sort(x) == np.arange(length)).all() and rows in (None, length):
        return Permutation(*fields)
    if x.ndim == 1 and rows is None and x.min() >= 0 and x.max() > 1:
        axes = ((name, n) for name, shape in shapes.items() for n in np.argsort(shape)[::-1])
        if axis := next(((name, int(n)) for name, n in axes if shapes[name][n] == x.max()), None):
            return Lengths(*fields, axis)
    return Integers(*fields)


def _values_of_a_float_mask(plain: Role, is_named_mask: bool) -> tuple[float, float] | None:
    """What it holds where it keeps a position, and where it hides one.

    A tensor of equal values is a mask only if its name says so.
    """
    x = plain.example
    if x.dtype.kind == "c" or not (is_named_mask or x.size >= 4):
        return None
    low, high = float(x.min()), float(x.max())
    if not ((x == low) | (x == high)).all():
        return None
    if high == 0 and low <= MASKED:
        return 0.0, low
    if is_named_mask and low == high == 0:
        return 0.0, -10_000.0
    is_binary = (low, high) == (0, 1) or (is_named_mask and low == high == 1)
    return (1.0, 0.0) if is_binary else None
