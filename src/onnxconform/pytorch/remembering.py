"""Keeping what eager did on an input, for the checks of the same model on other targets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxconform.core.observation import Observation
from onnxconform.core.operators import Operators
from onnxconform.core.sample import NamedValues, earlier_calls

_MOST_BYTES = 1 << 26


class RememberedRuns:
    """Probes are seeded, so each target asks for much the same ones."""

    def __init__(self) -> None:
        self.operators: tuple[Operators, list[str]] | None = None
        """Those of the example, with the notes on them."""
        self._observations: dict[object, Observation] = {}
        self._room = _MOST_BYTES

    def recall(
        self, kind: str, inputs: NamedValues, observe: Callable[[], Observation]
    ) -> Observation:
        arrays = list(inputs.values())
        size = sum(array.nbytes for array in arrays)
        if earlier_calls(inputs) or size > _MOST_BYTES:
            return observe()
        key = kind, type(inputs), *((x.dtype, x.shape, x.strides, x.tobytes()) for x in arrays)
        if (seen := self._observations.get(key)) is None:
            seen = observe()
            size += sum(output.value.nbytes for output in seen.outputs or ())
            if size <= self._room:
                self._observations[key], self._room = seen, self._room - size
        return dataclasses.replace(seen)  # Its users tell one run from another by identity.

    def forget(self) -> None:
        self._observations, self._room = {}, _MOST_BYTES
