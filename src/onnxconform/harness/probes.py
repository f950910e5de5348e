"""Generated inputs, which find what tracing froze: a branch, a number, a size."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
import torch

from onnxconform.core.errors import UsageError, describe
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.tolerance import Array, is_inexact, largest_magnitude
from onnxconform.graph.reading import declared_shape, fed_inputs
from onnxconform.harness.samples import Sample, tensors_like
from onnxconform.harness.trial import Trial
from onnxconform.pytorch.arrays import to_numpy
from onnxconform.pytorch.axes import DynamicAxis
from onnxconform.pytorch.watching import Irregularities, SizeLimits

Change = Callable[[torch.Tensor], torch.Tensor]
AxisGroup = list[DynamicAxis]

_OWN_PROBES = 4
_SCALE = 8
_STEP = 3
# A probe past a limit in the model's code stays this small, so that it cannot exhaust memory.
_LONGEST_AXIS = 1025
_MOST_ELEMENTS = 1 << 22


class Probes:
    """The probes of one exported model. `notes` is complete once they have all been drawn."""

    def __init__(self, trial: Trial, model: onnx.ModelProto) -> None:
        self.notes: list[str] = []
        self._trial = trial
        self._model = model
        self._example = trial.example
        self._inputs = dict(zip(trial.input_names, trial.example.tensors, strict=True))

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def __iter__(self) -> Iterator[Sample]:
        choice = self._trial.options.probe
        if callable(choice):
            yield from self._callers_own(choice)
        elif choice:
            if choice != "shapes":
                yield from self._other_values()
            yield from self._other_sizes()

    def _callers_own(self, generate: Callable[[np.random.Generator], object]) -> Iterator[Sample]:
        kept = 0
        for number in range(_OWN_PROBES):
            label = f"draw {number + 1} of the probe function"
            try:
                args = generate(self._rng)
            except Exception as error:
                raise UsageError(f"the probe function raises: {describe(error)}") from error
            if sample := self._accepted(
                label, tensors_like(self._trial.subject.example, args, label)
            ):
                kept += 1
                yield sample
        if not kept:
            self.notes.append("eager rejected every input that the probe function gave")

    def _other_values(self) -> Iterator[Sample]:
        if not any(map(_takes_new_values, self._inputs.values())):
            return
        changes: dict[str, Change] = {
            "other values in the same range": self._fresh,
            "the example negated": torch.neg,
            "larger values": lambda x: self._fresh(x) * _SCALE,
            "larger positive values": lambda x: (self._fresh(x).abs() * _SCALE).to(x.dtype),
            "smaller positive values": lambda x: (self._fresh(x).abs() / _SCALE).to(x.dtype),
        }
        for label, change in changes.items():
            if sample := self._accepted(
                label, [_changed(x, change) for x in self._inputs.values()]
            ):
                yield sample

    def _other_sizes(self) -> Iterator[Sample]:
        groups = _axis_groups(self._trial.dynamic_axes, self._model)
        varied: set[str] = set()
        for moved, attempts in self._size_plans(groups):
            if sample := next(filter(None, (self._resized(moved, to) for to in attempts)), None):
                varied |= {group[0].name for group in moved}
                yield sample
        self.notes += [
            f"no probe could vary the dynamic axis {group[0].name!r}: eager rejected each size"
            for group in groups
            if group[0].name not in varied
        ]
        if groups:
            yield from self._past_limits(groups)

    def _past_limits(self, groups: list[AxisGroup]) -> Iterator[Sample]:
        """Sizes that take the other way at a test like `x.shape[1] > 64`."""
        limits = sorted(_size_limits(self._trial))
        elements = sum(tensor.numel() for tensor in self._inputs.values())
        for group in groups:
            axis, now = group[0], self._size_of(group)
            size = axis.size_from(now)
            for limit in (limit for tested, limit in limits if tested == size):
                beyond = _value_for(axis, limit) + 1
                if beyond <= now + _STEP or any(beyond > member.most for member in group):
                    continue
                if beyond > _LONGEST_AXIS or elements * beyond > _MOST_ELEMENTS * max(now, 1):
                    self.notes.append(
                        f"the model compares a size like that of {axis.name!r} with {limit}, "
                        "and no probe goes that far; if it may be larger, use test_with_inputs"
                    )
                elif sample := self._resized([group], [beyond]):
                    yield sample

    def _size_plans(
        self, groups: list[AxisGroup]
    ) -> Iterator[tuple[list[AxisGroup], list[list[int]]]]:
        """Axes to move, with sizes to try for them until eager accepts one set."""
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
                if not max(axis.least, 1) <= value <= axis.most:
                    return None
                tensor = inputs[axis.input_name]
                inputs[axis.input_name] = _resampled(tensor, axis.axis, axis.size_from(value))
        if all(x.shape == self._inputs[name].shape for name, x in inputs.items()):
            return None
        label = ", ".join(f"{g[0].name}={value}" for g, value in zip(groups, values, strict=True))
        if self._trial.options.probe != "shapes":
            # Repeated rows would hide rows that get mixed up, so new values are tried first.
            fresh = [_changed(x, self._fresh) for x in inputs.values()]
            if sample := self._accepted(label, fresh):
                return sample
        return self._accepted(label, list(inputs.values()))

    def _fresh(self, like: torch.Tensor) -> torch.Tensor:
        """Uniform over the tensor's own range, which is likely to be within the model's domain."""
        if like.is_complex():
            return torch.complex(self._fresh(like.real), self._fresh(like.imag))
        finite = like[like.isfinite()].double()
        low, high = map(float, finite.aminmax()) if finite.numel() else (0.0, 0.0)
        if low == high:
            low, high = sorted((low / 2, low * 2)) if low else (-1.0, 1.0)
        share = torch.from_numpy(np.asarray(self._rng.random(tuple(like.shape))))
        return (low * (1 - share) + high * share).to(like)

    def _accepted(self, label: str, tensors: list[torch.Tensor]) -> Sample | None:
        try:
            outputs = self._trial.subject.run(tensors)
        except Exception:
            return None
        for number, usual in enumerate(self._example.expected[: len(outputs)]):
            if _non_finite(outputs[number].value) - _non_finite(usual.value):
                return None
            scale = largest_magnitude(usual.value)
            outputs[number] = dataclasses.replace(outputs[number], usual_magnitude=scale)
        return Sample(label, tensors, outputs, generated=True)


def is_out_of_domain(trial: Trial, probe: Sample) -> bool:
    """Whether eager, on its way to a sound-looking output, left the range that the example kept."""
    seen = []
    for sample in (probe, trial.example):
        model, call = trial.subject.copy(sample.tensors)
        with Irregularities() as watcher:
            trial.subject.run_copy(model, call)
        seen.append(watcher.seen)
    return bool(seen[0] - seen[1])


def describe_probe(trial: Trial, probe: Sample) -> str:
    lines = [f"the input was generated ({probe.label}); {EXAMPLE_PASSED}"]
    for name, tensor in zip(trial.input_names, probe.tensors, strict=True):
        values = np.array2string(to_numpy(tensor), threshold=24, edgeitems=2, separator=", ")
        lines.append(f"  {name}: {tuple(tensor.shape)} = {' '.join(values.split())}")
    if callable(trial.options.probe):
        return "\n".join(lines)
    if any(a.shape != b.shape for a, b in zip(probe.tensors, trial.example.tensors, strict=True)):
        lines.append(
            "if the model is not meant for this size, leave the axis static, "
            "or give it a range with torch.export.Dim in dynamic_shapes"
        )
    else:
        lines.append(
            'if the model is not meant for it, pass probe="shapes" (the example\'s values only), '
            "a function rng -> args, or probe=False"
        )
    return "\n".join(lines)


def _axis_groups(axes: Sequence[DynamicAxis], model: onnx.ModelProto) -> list[AxisGroup]:
    """Axes that must keep one size: those that share a name, the caller's or the graph's."""
    shapes = {value.name: declared_shape(value) or [] for value in fed_inputs(model)}
    groups: list[tuple[set[str], AxisGroup]] = []
    for axis in axes:
        declared = dict(enumerate(shapes.get(axis.input_name, []))).get(axis.axis)
        if isinstance(declared, int):
            continue
        names = {axis.name, declared or axis.name}
        joined = [group for group in groups if group[0] & names]
        groups = [group for group in groups if group not in joined]
        members = [member for _, group in joined for member in group]
        groups.append((names.union(*(taken for taken, _ in joined)), [*members, axis]))
    return [members for _, members in groups]


def _value_for(axis: DynamicAxis, size: int) -> int:
    """The largest value of the axis's name at which it is no longer than `size`."""
    slope = axis.size_from(1) - axis.size_from(0)
    return (size - axis.size_from(0)) // slope


def _size_limits(trial: Trial) -> set[tuple[int, int]]:
    model, call = trial.subject.copy(trial.example.tensors)
    watcher = SizeLimits()
    # A model that cannot be watched to its end has still shown the limits before that.
    with contextlib.suppress(Exception), watcher:
        trial.subject.run_copy(model, call)
    return watcher.seen


def _takes_new_values(tensor: torch.Tensor) -> bool:
    """Integers and booleans are indices, lengths and masks: other values would make no sense."""
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)


def _changed(tensor: torch.Tensor, change: Change) -> torch.Tensor:
    if not _takes_new_values(tensor):
        return tensor
    tensor = tensor.detach()
    return torch.where(tensor.isfinite(), change(tensor), tensor)


def _resampled(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Stretched or thinned in order, so sorted lengths stay sorted and masks stay in one piece."""
    if not tensor.shape[axis]:
        return tensor.new_zeros((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
    positions = torch.arange(size, device=tensor.device) * tensor.shape[axis] // size
    return tensor.detach().index_select(axis, positions)


def _non_finite(array: Array) -> set[str]:
    if not is_inexact(array):
        return set()
    return {test.__name__ for test in (np.isnan, np.isinf) if test(array).any()}
