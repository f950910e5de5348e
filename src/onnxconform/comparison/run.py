"""What a comparator is given: one run of the model, and a reference that it can run again."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import onnx

from onnxconform.comparison.nudge import Nudge
from onnxconform.core.compare import Output
from onnxconform.core.observation import Observation, Site
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, widen


class Reordered(NamedTuple):
    """A run in which an operator has made another of the choices that it is free to make."""

    operator: str
    outputs: list[Output]


class Choice(NamedTuple):
    """The positions that an operator such as `topk` or `argmax` chose along one axis."""

    among: Array
    axis: int
    indices: Array

    def values_at(self, indices: Array) -> Array:
        """Flat, and NaN for an index that is out of range or is taken twice."""
        indices = indices.reshape(self.indices.shape).astype(np.int64)
        is_valid = (indices >= 0) & (indices < self.among.shape[self.axis])
        order = indices.argsort(self.axis)
        steps = np.diff(np.take_along_axis(indices, order, self.axis), axis=self.axis, prepend=-1)
        is_valid &= np.take_along_axis(steps != 0, order.argsort(self.axis), self.axis)
        values = np.take_along_axis(self.among, np.where(is_valid, indices, 0), self.axis)
        # Equal infinities are a tie like any other, and so are NaNs, which sort last.
        values = np.nan_to_num(widen(values), nan=1e301, posinf=1e300, neginf=-1e300)
        return np.where(is_valid, values, np.nan).reshape(-1)


class Rerunnable(Protocol):
    """The other right ways in which a reference can run. `Reference` describes each."""

    @property
    def shows_its_work(self) -> bool: ...

    def run_again(self, inputs: NamedValues, seed: int) -> list[Output]: ...

    def run_with_ties(self, inputs: NamedValues, attempt: int) -> Reordered | None: ...

    def choices(self, inputs: NamedValues) -> list[Choice]: ...

    def observe(self, inputs: NamedValues) -> Observation: ...

    def observe_in_float64(self, inputs: NamedValues) -> Observation: ...

    def observe_nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation: ...

    def observe_frozen(self, inputs: NamedValues, site: Site | None = None) -> Observation: ...

    def observe_undefined(self, probe: Sample, example: Sample) -> Iterator[Observation]: ...

    def observe_padding(self, inputs: NamedValues) -> Iterator[Observation]: ...


@dataclass(frozen=True)
class Run:
    sample: Sample
    expected: Sequence[Output]
    """The sample's, with their masks."""
    actual: Sequence[Array]
    model: onnx.ModelProto
    reference: Rerunnable
    example: Sample
    shown: Collection[str] = ()
    """The outputs of which an earlier input has shown the values."""
