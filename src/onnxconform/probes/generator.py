"""Inputs made from what a graph declares, for when the caller has no example."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.limits import MOST_GENERATED
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array, has_nan, is_inexact
from onnxconform.graph.dataflow import UseFinder, Uses
from onnxconform.graph.reading import declared_dtype, declared_shape, fed_inputs
from onnxconform.probes.domain import Domain
from onnxconform.verifier.axes import fixed_sizes, size_formulas
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.inputs import Given, listed
from onnxconform.verifier.references import Reference

# Unequal, so that axes which get mixed up show.
_BATCH, _SIZES = 2, (7, 9, 11, 5)
# For a model that needs equal sizes, or an image large enough for its strides.
_UNIFORM_SIZES = (8, 32, 64, 224, 1)
_SMALL_INTEGERS = 10
_FAR = 1 << 20
ASK_FOR_INPUTS = "pass inputs of your own"
Shapes = Mapping[str, tuple[int, ...]]
Narrowing = Callable[[Array], Array]
# A logarithm makes NaN of negative values, and an index may be scaled before it is used.
_NARROWINGS: tuple[Narrowing, ...] = (
    lambda x: x,
    np.abs,
    lambda x: np.abs(x) % 2 if x.dtype.kind == "i" else np.abs(x),
)


@dataclass(frozen=True)
class Generated(Given):
    """The example, where it was not the caller's."""

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        heading = "the input was generated from the declared types and shapes"
        return "\n".join([heading, *listed(sample.inputs)])

    def advise(self, sample: Sample, tracker: CoverageTracker) -> str:
        return f"if the model is not meant for it, {ASK_FOR_INPUTS}, or give sizes and values"


class InputGenerator:
    """Inputs for `model`. `peer` takes them too, and `names` has its name for each of them."""

    def __init__(
        self,
        model: onnx.ModelProto,
        peer: onnx.ModelProto,
        names: Mapping[str, str],
        domain: Domain,
    ) -> None:
        """`domain` has the model's names for axes, and the peer's for inputs."""
        self._domain = domain
        self._inputs = {value.name: value for value in fed_inputs(model)}
        self._formulas = size_formulas(model)
        self._dtypes = {name: _dtype_of(value) for name, value in self._inputs.items()}
        discrete = [name for name, dtype in self._dtypes.items() if dtype.kind in "iub"]
        finder = UseFinder(model) if discrete else None
        self._uses = {name: finder.uses_of(name) for name in discrete if finder}
        self._names = names
        peers = fixed_sizes(peer)
        self._fixed = {
            formula.names[0]: formula.value_for(size, {})
            for (name, axis), formula in self._formulas.items()
            if (size := peers.get((names[name], axis))) is not None
            if len(formula.names) == 1
        }

    def example_for(self, reference: Reference) -> Sample:
        """The first that it takes. Raises its first `Failure` if it takes none."""
        rng = np.random.default_rng(1)
        failures: list[Failure] = []
        for shapes, narrow in itertools.product(self._shape_choices(), _NARROWINGS):
            if failures and sum(map(math.prod, shapes.values())) > MOST_GENERATED:
                continue
            inputs = self._draw(shapes, narrow, rng)
            try:
                example = Sample("a generated input", inputs, reference.run(inputs), generated=True)
            except Failure as failure:
                if failure.stage is Stage.LOAD:
                    raise
                failures.append(failure)
            else:
                if narrow is _NARROWINGS[-1] or not has_nan(out.value for out in example.expected):
                    return example
        raise failures[0]

    def _shape_choices(self) -> Iterator[Shapes]:
        """Sets of shapes to try until the model takes one."""
        names = dict.fromkeys(name for f in self._formulas.values() for name in f.names)
        leading = {
            name
            for (input_name, axis), formula in self._formulas.items()
            if axis == 0 and len(declared_shape(self._inputs[input_name]) or ()) > 1
            for name in formula.names
        }
        choices = [itertools.cycle(_SIZES), *map(itertools.repeat, _UNIFORM_SIZES)]
        values = [{n: _BATCH if n in leading else next(sizes) for n in names} for sizes in choices]
        values += [dict.fromkeys(names, size) for size in (_UNIFORM_SIZES[0], 1)]
        seen = []
        for chosen in values:
            chosen = {name: self._value_for(name, size) for name, size in chosen.items()}
            if (shapes := self._shapes_for(chosen | self._fixed)) not in seen:
                seen.append(shapes)
                yield shapes

    def _value_for(self, name: str, size: int) -> int:
        """An allowed one at which no axis is smaller, though it be named `height // 8`."""
        formulas = (each for each in self._formulas.values() if each.names == (name,))
        value = max(
            [
                size,
                *(
                    each.value_for(size, {})
                    for each in formulas
                    if each.size({name: 0}) < each.size({name: _FAR})
                ),
            ]
        )
        allowed = self._domain.sizes.get(name, [value])
        return allowed[min(bisect.bisect_left(allowed, value), len(allowed) - 1)]

    def _draw(self, shapes: Shapes, narrow: Narrowing, rng: np.random.Generator) -> NamedValues:
        _require_within_limit(shapes)
        # No sequence is longer than the shortest dynamic axis, or else than any leading one.
        dynamic = [shapes[name][axis] for name, axis in self._formulas]
        shortest = min(dynamic or [n for shape in shapes.values() for n in shape[:2]], default=1)
        drawn = {name: self._values(name, shape, rng, shortest) for name, shape in shapes.items()}
        inputs = {
            self._names[name]: np.asarray(narrow(np.asarray(x))).astype(self._dtypes[name])
            for name, x in drawn.items()
        }
        bounded = (name for name in inputs if name in self._domain.bounds)
        return inputs | {name: self._domain.spanning(name, inputs[name], rng) for name in bounded}

    def _shapes_for(self, values: Mapping[str, int]) -> Shapes:
        return {
            name: tuple(
                size if isinstance(size, int) else max(self._formulas[name, axis].size(values), 0)
                for axis, size in enumerate(declared_shape(value) or ())
            )
            for name, value in self._inputs.items()
        }

    def _values(
        self, name: str, shape: tuple[int, ...], rng: np.random.Generator, shortest: int
    ) -> Array:
        dtype, uses = self._dtypes[name], self._uses.get(name, Uses())
        if not uses.bounds and "mask" in name.lower():
            return _padding_mask(shape, rng)
        if is_inexact(np.empty(0, dtype)):
            return rng.standard_normal(shape)
        if uses.is_length:
            return rng.integers(1, max(shortest, 1), shape, endpoint=True)
        if uses.is_index:
            bound = min(uses.bounds or [shortest])
            return rng.integers(0, np.clip(bound, 1, np.iinfo(dtype).max), shape)
        if dtype == np.uint8 and not uses.is_divisor:  # As the pixels of an image are.
            return rng.integers(0, 255, shape, endpoint=True)
        if dtype.kind == "b" or (uses.is_mask and not uses.is_divisor):
            return _padding_mask(shape, rng) if len(shape) > 1 else rng.integers(0, 2, shape)
        lowest = 1 if uses.is_divisor or dtype.kind != "i" or not shape else -_SMALL_INTEGERS
        return rng.integers(lowest, _SMALL_INTEGERS, shape)


def _require_within_limit(shapes: Shapes) -> None:
    if (count := sum(map(math.prod, shapes.values()))) > MOST_GENERATED:
        name = max(shapes, key=lambda each: math.prod(shapes[each]))
        raise UsageError(
            f"cannot generate input {name!r} of shape {list(shapes[name])}: {count:,} values are "
            f"over the limit of {MOST_GENERATED:,}; {ASK_FOR_INPUTS}"
        )


def _padding_mask(shape: Sequence[int], rng: np.random.Generator) -> Array:
    """Ones and then zeros along the last axis, with at least a one in each row."""
    if not shape or not shape[-1]:
        return np.ones(shape)
    lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
    return np.asarray(np.arange(shape[-1]) < lengths)


def _dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    dtype = declared_dtype(value)
    if dtype is None or dtype.kind == "O" or declared_shape(value) is None:
        raise UsageError(
            f"cannot generate input {value.name!r}, which is not a tensor of numbers with a "
            f"declared rank; {ASK_FOR_INPUTS}"
        )
    return dtype
