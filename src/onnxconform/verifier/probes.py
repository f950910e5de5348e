"""Inputs made from the example, which find what tracing froze: a branch, a number, a size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, is_inexact, largest_magnitude
from onnxconform.graph.reading import declared_shape, fed_inputs
from onnxconform.verifier.axes import NO_NAME, DynamicAxis
from onnxconform.verifier.inputs import Inputs, listed
from onnxconform.verifier.references import Reference, converted

Change = Callable[[Array], Array]
AxisGroup = list[DynamicAxis]

_DRAWS = 4
_SCALE = 8
_STEP = 3
# A probe past a limit in the model's code stays this small, so that it cannot exhaust memory.
_LONGEST_AXIS = 1025
_MOST_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class _Probing(Inputs):
    """Generated inputs count only where they are within the reference's domain."""

    reference: Reference
    example: Sample

    def describe(self, sample: Sample) -> str:
        heading = f"the input was generated ({sample.label}); {EXAMPLE_PASSED}"
        return "\n".join([heading, *listed(sample.inputs)])

    def disowns(self, sample: Sample) -> bool:
        seen = self.reference.irregularities
        return bool(seen(sample.inputs) - seen(self.example.inputs))

    def accepted(self, label: str, inputs: NamedValues) -> Sample | None:
        try:
            outputs = self.reference.run(inputs)
        except Exception:  # The callers note it when this leaves something untried.
            return None
        for number, usual in enumerate(self.example.expected[: len(outputs)]):
            if _non_finite(outputs[number].value) - _non_finite(usual.value):
                return None
            scale = largest_magnitude(usual.value)
            outputs[number] = dataclasses.replace(outputs[number], usual_magnitude=scale)
        return Sample(label, inputs, outputs, generated=True)


@dataclass(frozen=True)
class Draws(_Probing):
    """A few inputs from a function of a random generator and the draw's label."""

    draw: Callable[[np.random.Generator, str], NamedValues]
    origin: str = "the probe function"

    def samples(self, model: onnx.ModelProto, notes: list[str]) -> Iterator[Sample]:
        rng, kept = np.random.default_rng(0), 0
        for number in range(_DRAWS):
            label = f"draw {number + 1} of {self.origin}"
            if sample := self.accepted(label, self.draw(rng, label)):
                kept += 1
                yield sample
        if not kept:
            notes.append(f"{self.reference.name} rejected every input that {self.origin} gave")


@dataclass(frozen=True)
class Probes(_Probing):
    """The example at other sizes and, with `vary_values`, with other floating-point values."""

    dynamic_axes: Sequence[DynamicAxis] = ()
    vary_values: bool = True
    remedy_for_size: str = (
        "leave the axis static, or give it a range with torch.export.Dim in dynamic_shapes"
    )

    def samples(self, model: onnx.ModelProto, notes: list[str]) -> Iterator[Sample]:
        variations = _Variations(self, notes)
        if self.vary_values:
            yield from variations.other_values()
        yield from variations.other_sizes(_axis_groups(self.dynamic_axes, model))

    def describe(self, sample: Sample) -> str:
        if _shapes(sample.inputs) != _shapes(self.example.inputs):
            advice = f"if the model is not meant for this size, {self.remedy_for_size}"
        else:
            advice = (
                'if the model is not meant for it, pass probe="shapes" '
                "(the example's values only), a function rng -> args, or probe=False"
            )
        return f"{super().describe(sample)}\n{advice}"


class _Variations:
    """One seeded series of probes."""

    def __init__(self, probes: Probes, notes: list[str]) -> None:
        self._probes = probes
        self._notes = notes
        self._inputs = dict(probes.example.inputs)

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def other_values(self) -> Iterator[Sample]:
        if not any(map(_takes_new_values, self._inputs.values())):
            return
        changes: dict[str, Change] = {
            "other values in the same range": self._fresh,
            "the example negated": np.negative,
            "larger values": lambda x: self._fresh(x) * _SCALE,
            "larger positive values": lambda x: np.abs(self._fresh(x)) * _SCALE,
            "smaller positive values": lambda x: np.abs(self._fresh(x)) / _SCALE,
        }
        for label, change in changes.items():
            if sample := self._probes.accepted(label, _changed(self._inputs, change)):
                yield sample

    def other_sizes(self, groups: list[AxisGroup]) -> Iterator[Sample]:
        varied: set[str] = set()
        for moved, attempts in self._size_plans(groups):
            if sample := next(filter(None, (self._resized(moved, to) for to in attempts)), None):
                varied |= {group[0].name for group in moved}
                yield sample
        self._notes += [
            f"no probe could vary the dynamic axis {group[0].name!r}: "
            f"{self._probes.reference.name} rejected each size"
            for group in groups
            if group[0].name not in varied
        ]
        if groups:
            yield from self._past_limits(groups)

    def _past_limits(self, groups: list[AxisGroup]) -> Iterator[Sample]:
        """Sizes that take the other way at a test like `x.shape[1] > 64`."""
        probes = self._probes
        limits = sorted(probes.reference.size_limits(probes.example.inputs, self._notes))
        elements = sum(x.size for x in self._inputs.values() if isinstance(x, np.ndarray))
        for group in groups:
            axis, now = group[0], self._size_of(group)
            size = axis.size_from(now)
            for limit in (limit for tested, limit in limits if tested == size):
                beyond = _value_for(axis, limit) + 1
                if beyond <= now + _STEP or any(beyond > member.most for member in group):
                    continue
                if beyond > _LONGEST_AXIS or elements * beyond > _MOST_ELEMENTS * max(now, 1):
                    self._notes.append(
                        f"the model compares a size like that of {axis.name!r} with {limit}, "
                        "and no probe goes that far; if it may be larger, use test_with_inputs"
                    )
                elif sample := self._resized([group], [beyond]):
                    yield sample

    def _size_plans(
        self, groups: list[AxisGroup]
    ) -> Iterator[tuple[list[AxisGroup], list[list[int]]]]:
        """Axes to move, with sizes to try for them until the reference accepts one set."""
        for moved in [[group] for group in groups] + [groups] * (len(groups) > 1):
            now = [self._size_of(group) for group in moved]
            least = [int(max(1, *(axis.least for axis in group))) for group in moved]
            larger = [[n + _STEP for n in now], [2 * n for n in now], [n + 1 for n in now]]
            yield moved, larger
            yield moved, [least, [n // 2 for n in now], [n - 1 for n in now]]

    def _size_of(self, group: AxisGroup) -> int:
        """The value that the group's name has in the example."""
        axis = group[0]
        return _value_for(axis, self._inputs[axis.input_name].shape[axis.axis])

    def _resized(self, groups: Sequence[AxisGroup], values: Sequence[int]) -> Sample | None:
        inputs = dict(self._inputs)
        for group, value in zip(groups, values, strict=True):
            for axis in group:
                size = axis.size_from(value)
                if not max(axis.least, 1) <= value <= axis.most or size < 0:
                    return None
                inputs[axis.input_name] = _resampled(inputs[axis.input_name], axis.axis, size)
        if _shapes(inputs) == _shapes(self._inputs):
            return None
        label = ", ".join(f"{g[0].name}={value}" for g, value in zip(groups, values, strict=True))
        # Repeated rows would hide rows that get mixed up, so new values are tried first.
        if self._probes.vary_values and (
            sample := self._probes.accepted(label, _changed(inputs, self._fresh))
        ):
            return sample
        return self._probes.accepted(label, inputs)

    def _fresh(self, like: Array) -> Array:
        """Uniform over the array's own range, which is likely to be within the model's domain."""
        if like.dtype.kind == "c":
            return np.asarray(self._fresh(like.real) + 1j * self._fresh(like.imag), like.dtype)
        finite = like[np.isfinite(like)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        if low == high:
            low, high = sorted((low / 2, low * 2)) if low else (-1.0, 1.0)
        share = self._rng.random(like.shape)
        return np.asarray(low * (1 - share) + high * share).astype(like.dtype)


def _axis_groups(axes: Sequence[DynamicAxis], model: onnx.ModelProto) -> list[AxisGroup]:
    """Axes that must keep one size: those that share a name, the caller's or the graph's."""
    shapes = {value.name: declared_shape(value) or [] for value in fed_inputs(model)}
    groups: list[tuple[set[str], AxisGroup]] = []
    for axis in axes:
        declared = dict(enumerate(shapes.get(axis.input_name, []))).get(axis.axis)
        if isinstance(declared, int):
            continue
        names = {axis.name} if declared in NO_NAME else {axis.name, declared or axis.name}
        joined = [group for group in groups if group[0] & names]
        groups = [group for group in groups if group not in joined]
        members = [member for _, group in joined for member in group]
        groups.append((names.union(*(taken for taken, _ in joined)), [*members, axis]))
    return [members for _, members in groups]


def _value_for(axis: DynamicAxis, size: int) -> int:
    """The largest value of the axis's name at which it is no longer than `size`."""
    slope = axis.size_from(1) - axis.size_from(0)
    return (size - axis.size_from(0)) // slope


def _shapes(inputs: NamedValues) -> list[tuple[int, ...]]:
    return [x.shape for x in inputs.values() if isinstance(x, np.ndarray)]


def _takes_new_values(value: object) -> bool:
    """Integers and booleans are indices, lengths and masks: other values would make no sense."""
    return isinstance(value, np.ndarray) and is_inexact(value) and value.itemsize > 1


def _changed(inputs: NamedValues, change: Change) -> NamedValues:
    def where_finite(x: Array) -> Array:
        if not _takes_new_values(x):
            return x
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(x), np.asarray(change(x), x.dtype), x)

    return converted(inputs, where_finite)


def _resampled(array: Array, axis: int, size: int) -> Array:
    """Stretched or thinned in order, so sorted lengths stay sorted and masks stay in one piece."""
    if not array.shape[axis]:
        return np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    return np.asarray(array.take(np.arange(size) * array.shape[axis] // max(size, 1), axis))


def _non_finite(array: Array) -> set[str]:
    if not is_inexact(array):
        return set()
    return {test.__name__ for test in (np.isnan, np.isinf) if test(array).any()}
