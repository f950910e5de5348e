"""One input of a model, with the outputs that are right for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxconform.core.compare import Output
from onnxconform.core.observation import Observation
from onnxconform.core.tolerance import Array

NamedValues = Mapping[str, Any]
"""A value for each input: an array, or a list of arrays for a sequence."""


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    inputs: NamedValues
    expected: Sequence[Output]
    generated: bool = False
    padding: Sequence[Array] = ()
    """For each generated mask, the positions that it hides."""
    caveat: str = ""
    """Why the model may not be meant for it. If it fails, this is noted and the check goes on."""
    observation: Observation | None = None
    """Of the reference's run, for a probe."""
    magnification: float = 1.0
    """How many times as large as the example's its values are, where that is far more."""
    keeps_values: bool = False
    """Whether it is generated from the caller's own values, as by repeating them."""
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
