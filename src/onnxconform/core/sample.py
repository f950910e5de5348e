"""One input of a model, with the outputs that are right for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.observation import Observation
from onnxconform.core.tolerance import Array

NamedValues = Mapping[str, Any]
"""A value for each input: an array, or a list of arrays for a sequence."""
MASKED = -9000.0
"""What an additive mask holds where it hides a position is at most this."""


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    inputs: NamedValues
    expected: Sequence[Output]
    generated: bool = False
    may_hide_positions: bool = False
    """Whether a mask, an id or a length in it is generated, and so may make padding."""
    padding: Sequence[Array] = ()
    """For each generated padding mask, the positions that it hides."""
    caveat: str = ""
    """Why the model may not be meant for it. If it fails, this is noted and the check goes on."""
    observation: Observation | None = None
    """Of the reference's run, for a probe."""
    magnification: float = 1.0
    """How many times as large as the example's its values are, where that is far more."""
    is_typical: bool = True
    """Whether its floating-point values are the caller's own, so that any calibration holds."""
    undefined: Mapping[int, Array] = field(default_factory=dict)
    """By output, the elements for which a reference that is no longer at hand had no value."""
    also_right: Sequence[Array] = ()
    """Other outputs, which a reference that is no longer at hand put down to rounding or ties."""
    other_orders: Sequence[Sequence[Array]] = ()
    """The outputs of such a reference with equal values in other orders, if that changes them."""

    @property
    def is_probe(self) -> bool:
        return self.observation is not None


class LaterCall(dict[str, Any]):
    """Inputs for a model that has been called with `earlier`, and keeps what those calls left."""

    def __init__(self, inputs: NamedValues, earlier: Sequence[NamedValues]) -> None:
        super().__init__(inputs)
        self.earlier = earlier


def earlier_calls(inputs: NamedValues) -> Sequence[NamedValues]:
    return inputs.earlier if isinstance(inputs, LaterCall) else ()


def under_padding(padding: Iterable[Array], shape: tuple[int, ...]) -> Array:
    """Of an output, the elements at padded positions, along its first axes with a mask's sizes."""
    found = np.zeros(shape, bool)
    for mask in padding:
        in_order = list(itertools.combinations(range(len(shape)), mask.ndim))
        sequence_first = [(1, 0)] if mask.ndim == 2 <= len(shape) else []
        for axes in (*in_order[:1], *sequence_first, *in_order[1:]):
            if tuple(shape[axis] for axis in axes) == mask.shape:
                found |= mask[tuple(np.indices(shape, sparse=True)[axis] for axis in axes)]
                break
    return found
