"""How the sizes of the inputs' axes follow from a few names."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from onnxconform.core.result import about
from onnxconform.core.sample import NamedValues
from onnxconform.probes.roles import Shapes
from onnxconform.verifier.axes import DynamicAxis, SizeFormula, fixed_sizes, size_formulas

Values = Mapping[str, int]


class Sum(NamedTuple):
    """A sum that holds in the example, though the names do not say so."""

    total: str
    parts: tuple[str, ...]
    offset: int = 0

    def of(self, values: Values) -> int:
        return self.offset + sum(values[part] for part in self.parts)

    @property
    def formula(self) -> str:
        return " + ".join([*self.parts, str(self.offset)] if self.offset else self.parts)

    def __str__(self) -> str:
        return f"{self.total} = {self.formula}"


class Dimensions:
    def __init__(
        self,
        axes: Sequence[DynamicAxis],
        model: onnx.ModelProto,
        example: NamedValues,
        notes: list[str],
        allowed: Mapping[str, Sequence[int]],
    ) -> None:
        self._shapes = {name: x.shape for name, x in example.items() if isinstance(x, np.ndarray)}
        fixed = fixed_sizes(model)
        axes = [a for a in axes if a.input_name in self._shapes and _place(a) not in fixed]
        self.axes: list[DynamicAxis] = []
        self._by_name: defaultdict[str, list[DynamicAxis]] = defaultdict(list)
        self.values: dict[str, int] = {}
        """Of each name, in the example."""
        joined = _with_one_name(axes, model)
        # Plain names first, since they settle what the formulas stand for.
        for axis in sorted(joined, key=lambda a: (not a.formula.is_plain, len(a.formula.names))):
            self._add(axis, axis.size_in(example), notes)
        self.allowed: dict[str, Sequence[int]] = {}
        """By name, the values that the caller allows, as far as the axis's own range does."""
        for own, axis in zip(axes, joined, strict=True):
            for name, now in zip(own.formula.names, axis.formula.names, strict=True):
                if name in allowed and now in self.values:
                    self._allow(now, allowed[name], axis)

    def shapes(self, changes: Values) -> Shapes | None:
        """None if a name would leave its range, or an axis would have no elements."""
        if any(not self.least(name) <= value <= self.most(name) for name, value in changes.items()):
            return None
        if any(value not in self.allowed.get(name, [value]) for name, value in changes.items()):
            return None
        shapes, values = dict(self._shapes), self.values | dict(changes)
        for axis in (axis for name in changes for axis in self._axes_of(name)):
            size, shape = axis.formula.size(values), list(shapes[axis.input_name])
            is_wanted = any(self.least(name) == 0 for name in axis.formula.names)
            if size < min(self._shapes[axis.input_name][axis.axis], not is_wanted):
                return None
            shape[axis.axis] = size
            shapes[axis.input_name] = tuple(shape)
        return shapes

    def least(self, name: str) -> int:
        if allowed := self.allowed.get(name):
            return allowed[0]
        return int(max(1, *(axis.least for axis in self._axes_of(name))))

    def most(self, name: str) -> float:
        if allowed := self.allowed.get(name):
            return allowed[-1]
        return min(axis.most for axis in self._axes_of(name))

    def next_allowed(self, name: str, value: int) -> int:
        """The value itself if none is at least as large."""
        allowed = self.allowed.get(name, ())
        return next(iter(allowed[bisect.bisect_left(allowed, value) :]), value)

    def grown(self, name: str, step: int) -> int:
        """The least value at which each axis with this name is larger by that much."""
        sizes = {axis.formula.size(self.values) for axis in self._axes_of(name)}
        return max(value for size in sizes for value in self.values_at(name, size, size + step))

    def inputs_with(self, name: str) -> set[str]:
        return {axis.input_name for axis in self._axes_of(name)}

    def values_at(self, name: str, size_in_example: int, size: int) -> Iterator[int]:
        """For each axis that has this name and the first size: what gives it the second."""
        others = {other: value for other, value in self.values.items() if other != name}
        for axis in self._axes_of(name):
            if axis.formula.size(self.values) == size_in_example:
                yield axis.formula.value_for(size, others)

    def likely_sums(self, masks: Collection[str]) -> Iterator[Sum]:
        """As a mask is as long as the cache and the new tokens, which are other inputs."""
        taken: set[str] = set()
        # On an empty cache, the new tokens are as many as the mask is long.
        ranks = {n: (x, not self.inputs_with(n).isdisjoint(masks)) for n, x in self.values.items()}
        for total in sorted(ranks, key=ranks.__getitem__, reverse=True):
            homes = self.inputs_with(total)
            if total in taken or not all(axis.formula.is_plain for axis in self._axes_of(total)):
                continue
            apart = [n for n in self.values if homes.isdisjoint(self.inputs_with(n))]
            for candidate in self._sums_to(total, apart):
                if ranks[total][1] or all(self.values[part] for part in candidate.parts):
                    taken.update(candidate.parts)
                    yield candidate
                    break

    def _sums_to(self, total: str, names: Sequence[str]) -> Iterator[Sum]:
        """Of two of these; then of one, and a static size of some third input."""
        lacking = {name: self.values[total] - self.values[name] for name in names}
        later: defaultdict[int, deque[str]] = defaultdict(deque)
        for name in names:
            later[self.values[name]].append(name)
        for name in names:
            later[self.values[name]].popleft()
            yield from (Sum(total, (name, other)) for other in later[lacking[name]])
        for name in names:
            homes = self.inputs_with(total) | self.inputs_with(name)
            if not homes.issuperset(self._with_static_size.get(lacking[name], ())):
                yield Sum(total, (name,), lacking[name])

    def _add(self, axis: DynamicAxis, size: int, notes: list[str]) -> None:
        formula = axis.formula
        unknown = [name for name in formula.names if name not in self.values]
        # Of several names that only this formula has, all but the last may as well be 1.
        values = self.values | dict.fromkeys(unknown[:-1], 1)
        values |= {name: formula.value_for(size, values) for name in unknown[-1:]}
        if formula.is_plain or formula.size(values) == size:
            self.values = values
            self.axes.append(axis)
            for name in formula.names:
                self._by_name[name].append(axis)
            return
        problem = (
            f" is named {formula.text!r}, which does not come to its size in the example, {size}; "
            "the probes take that for a plain name"
        )
        notes.append(about(f"axis {axis.axis} of ", repr(axis.input_name), problem))
        self._add(dataclasses.replace(axis, formula=SizeFormula.named(formula.text)), size, notes)

    def _axes_of(self, name: str) -> list[DynamicAxis]:
        return self._by_name[name]

    def _allow(self, name: str, allowed: Sequence[int], axis: DynamicAxis) -> None:
        allowed = allowed[
            bisect.bisect_left(allowed, axis.least) : bisect.bisect(allowed, axis.most)
        ]
        if (earlier := self.allowed.get(name, allowed)) != allowed:
            shorter, longer = sorted((earlier, allowed), key=len)
            allowed = [value for value in shorter if value in longer]
        self.allowed[name] = allowed

    @functools.cached_property
    def _with_static_size(self) -> dict[int, set[str]]:
        """By size, the inputs that have an axis fixed at it."""
        dynamic, inputs = set(map(_place, self.axes)), defaultdict(set)
        for name, shape in self._shapes.items():
            for axis, size in enumerate(shape):
                if size and (name, axis) not in dynamic:
                    inputs[size].add(name)
        return inputs


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _place(axis: DynamicAxis) -> tuple[str, int]:
    return axis.input_name, axis.axis


def _with_one_name(axes: Sequence[DynamicAxis], model: onnx.ModelProto) -> list[DynamicAxis]:
    """Axes that the graph declares with one name must keep one size, whatever the caller's are."""
    declared = size_formulas(model)
    first_with: dict[str, str] = {}
    renamed: dict[str, str] = {}
    for axis in axes:
        if axis.formula.is_plain and _place(axis) in declared:
            own = renamed.get(axis.formula.text, axis.formula.text)
            renamed[axis.formula.text] = first_with.setdefault(declared[_place(axis)].text, own)
    in_formulas = {n for axis in axes if not axis.formula.is_plain for n in axis.formula.names}
    return [
        dataclasses.replace(axis, formula=SizeFormula.named(renamed[axis.formula.text]))
        if axis.formula.text in renamed.keys() - in_formulas
        else axis
        for axis in axes
    ]
