"""What a comparator is given: one run of the model, and ways to run the reference again."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import onnx

from onnxconform.core.compare import Output
from onnxconform.core.errors import describe
from onnxconform.core.sample import NamedValues, Observation, Sample
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.graph.reading import scalar_constants

RunFunction = Callable[[NamedValues], list[Output]]

# Without a view inside, a model is taken to touch this many elements for each that goes in or out.
_DEPTH = 100
# Weights are large, and a block of this size stays in the cache.
_BLOCK = 1 << 15
_FINEST = 127
_ULPS = 4
# An approximation may err to one side for all values, as a sigmoid does that reaches 0 early.
_ONE_SIDED = (4, 5)


@dataclass(frozen=True)
class Run:
    sample: Sample
    expected: Sequence[Output]
    """The sample's, with their masks."""
    actual: Sequence[Array]
    model: onnx.ModelProto
    paths: Observable
    reruns: Reruns
    example: Sample
    shown: Collection[str] = ()
    """The outputs of which an earlier input has shown the values."""


class Observable(Protocol):
    """As much of a reference's `Paths` as a comparator needs."""

    def observe(self, inputs: NamedValues) -> Observation: ...

    def frozen(self, inputs: NamedValues) -> Observation: ...


class Reruns:
    """The other right ways in which a reference can run, by which allowances are measured."""

    def __init__(self, run: RunFunction) -> None:
        self._run = run

    def with_seed(self, inputs: NamedValues, seed: int) -> list[Output]:
        """With other random numbers, if it draws any."""
        return self._run(inputs)

    def in_turn(self, series: Sequence[NamedValues]) -> list[list[Output]]:
        """One call after another, each with the state that the last one left, until one raises."""
        return list(map(self._run, series))

    def in_float64(self, inputs: NamedValues) -> Observation:
        return observed(self._run, converted(inputs, lambda x: widen(x) if is_inexact(x) else x))

    def nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        """With the inputs nudged, and the weights and intermediate results if it can."""
        return observed(self._run, converted(inputs, nudge))

    def with_ties(self, sample: Sample, attempt: int) -> Reordered | None:
        """With open orders chosen anew, at attempt 0 as ONNX has them. None if it has none."""
        return None

    def choices(self, inputs: NamedValues) -> list[Choice]:
        """Those of operators such as `topk` and `argmax`, by which an index can be judged."""
        return []

    def with_undefined_varied(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        """Runs with other values wherever the probe's are arbitrary and the example's are not.

        Seen from outside, that is each infinity of an output that has none on the example.
        """
        outputs = list(probe.expected)
        for n, (output, usual) in enumerate(zip(outputs, example.expected, strict=False)):
            if is_inexact(x := output.value) and not np.isinf(usual.value).any():
                outputs[n] = replace(output, value=np.where(np.isinf(x), np.zeros_like(x), x))
        yield Observation(outputs)

    def with_padding_varied(self, inputs: NamedValues) -> Iterator[Observation]:
        """Runs with other weights for each row of attention in which every key is masked."""
        return iter(())


def observed(run: RunFunction, inputs: NamedValues) -> Observation:
    """A run that is seen only from outside."""
    try:
        outputs = run(inputs)
    except Exception as error:
        return Observation(error=describe(error))
    arrays = [x for x in inputs.values() if isinstance(x, np.ndarray)]
    sizes = [array.size for array in (*arrays, *(output.value for output in outputs))]
    return Observation(outputs, work=_DEPTH * sum(sizes), largest=max(sizes, default=0))


def converted(inputs: NamedValues, convert: Callable[[Array], Array]) -> NamedValues:
    """Sequences and empty optionals stay as they are."""
    return {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}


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


@dataclass(frozen=True)
class Nudge:
    """One way of rounding otherwise. Attempts 2k and 2k + 1 are opposite."""

    attempt: int
    thresholds: Sequence[float] = ()
    """Numbers that values may be compared with."""
    widens_halves: bool = False
    """Whether 16-bit floats are kept in float32 instead, as many runtimes keep them."""

    def __call__(self, array: Array) -> Array:
        """Each value moved by a few units in the last place.

        Exact ties survive, so that a wrong rule for them cannot pass for rounding: the move depends
        only on the value, and round numbers and the thresholds stay where they are.
        """
        if array.dtype.kind == "c":
            return self(np.stack([array.real, array.imag], -1)).view(array.dtype)[..., 0]
        if not is_inexact(array) or array.itemsize == 1:
            return array
        result = np.copy(array)
        flat = result.ravel(order="K")
        for start in range(0, flat.size, _BLOCK):
            self._move(flat[start : start + _BLOCK])
        return result

    def noise(self, keys: Array) -> Array:
        """Between -1 and 1, and equal where the keys are."""
        if self.attempt in _ONE_SIDED:
            return np.full(keys.shape, (-1) ** self.attempt, np.float32)
        bits = np.ascontiguousarray(keys).view(f"i{keys.itemsize}")
        return self._steps(bits, _FINEST) / np.float32(_FINEST)

    def _steps(self, bits: Array, reach: int) -> Array:
        multiplier = zlib.crc32(bytes([self.attempt // 2])) | 1 << 31 | 1
        scrambled = (bits.astype(np.int64) * multiplier) >> 24
        choices = 2 * reach + 1
        steps = scrambled - scrambled // choices * choices - reach  # Far quicker than `%`.
        return np.asarray(steps.astype(np.int8) * (-1) ** self.attempt)

    def _move(self, values: Array) -> None:
        integer = np.dtype(f"i{values.itemsize}")
        with np.errstate(all="ignore"):
            magnitude = np.abs(values)
            steps = self._steps(magnitude.view(integer), _ULPS if values.itemsize >= 4 else 1)
            moved = (values.view(integer) + steps).view(values.dtype)
            stays = is_round(magnitude) | at_threshold(values, self.thresholds)
            np.copyto(values, moved, where=~stays & np.isfinite(values) & np.isfinite(moved))


def is_round(array: Array) -> Array:
    """Where a value is a multiple of a sixteenth, and so is most likely exact."""
    with np.errstate(all="ignore"):
        sixteenths = array * 16
        return np.asarray(sixteenths - np.floor(sixteenths) == 0)


def at_threshold(array: Array, thresholds: Sequence[float]) -> Array:
    """Exporters compare 16-bit floats in float32, where the nearest to 0.3 is not equal to it."""
    array = array.astype(np.float32) if array.itemsize < 4 else array
    with np.errstate(all="ignore"):
        return np.isin(array, np.unique(np.array(thresholds)).astype(array.dtype))


def thresholds_of(model: onnx.ModelProto) -> list[float]:
    """The graph's numbers that a nudge would otherwise move."""
    numbers = (float(c.real) for c in scalar_constants(model) if is_inexact(c) and c.imag == 0)
    return [number for number in numbers if not (number * 16).is_integer()]
