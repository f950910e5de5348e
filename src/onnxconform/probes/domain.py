"""What a model is meant for, as far as the caller has said: the `sizes` and `values` options."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.verifier.axes import DynamicAxis

Bounds = tuple[float, float]
SizesSpec = Mapping[str, int | Sequence[int]]
ValuesSpec = Mapping[str, Sequence[float] | Literal["fixed"]]


@dataclass(frozen=True)
class Domain:
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the name of an axis, in ascending order."""
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    """By input, the least and the most that it may hold."""
    fixed: frozenset[str] = frozenset()
    """The inputs that keep the example's values."""

    def admits(self, name: str, array: Array) -> bool:
        if name not in self.bounds:
            return name not in self.fixed
        low, high = self.ends(name, array)
        return bool(((array >= low) & (array <= high)).all())

    def clipped(self, name: str, array: Array) -> Array:
        if name not in self.bounds:
            return array
        return np.asarray(np.clip(array, *self.ends(name, array)), array.dtype)

    def spanning(self, name: str, like: Array, rng: np.random.Generator) -> Array:
        """Values over the whole range, with both of its ends where those are finite."""
        low, high = widen(self.ends(name, like))
        # An open range goes on well past the example.
        reach = 100 * max(float(np.abs(widen(like)).max(initial=0)), 1)
        if not np.isfinite(self.bounds[name][0]):
            low = max(low, min(high, 0) - reach)
        if not np.isfinite(self.bounds[name][1]):
            high = min(high, max(low, 0) + reach)
        share = rng.random(like.shape)
        if like.size > 1:
            share.flat[[share.argmin(), share.argmax()]] = 0, 1
        drawn = np.asarray(low * (1 - share) + high * share)
        return self.clipped(name, (drawn if is_inexact(like) else drawn.round()).astype(like.dtype))

    def ends(self, name: str, like: Array) -> Array:
        """Of the range, in that array's dtype."""
        low, high = self.bounds[name]
        if is_inexact(like):
            with np.errstate(over="ignore"):
                return np.array([low, high]).astype(like.dtype)
        limits = np.iinfo(np.uint8 if like.dtype == bool else like.dtype)
        # As a float, the largest int64 would round to one beyond it.
        least, most = max(limits.min, -(2**62)), 1 if like.dtype == bool else min(limits.max, 2**62)
        return np.clip([np.ceil(low), np.floor(high)], least, most).astype(like.dtype)


def read_domain(sizes: SizesSpec, values: ValuesSpec) -> Domain:
    """With the names as the caller wrote them."""
    fixed = frozenset(name for name, x in values.items() if isinstance(x, str) and x == "fixed")
    return Domain(
        {name: _sizes(name, written) for name, written in sizes.items()},
        {name: _bounds(name, written) for name, written in values.items() if name not in fixed},
        fixed,
    )


def _sizes(name: str, written: Any) -> Sequence[int]:
    sizes: Sequence[int] = ()
    if isinstance(written, range):
        sizes = written if written.step > 0 else written[::-1]
    elif _is(written, Integral):
        sizes = [int(written)]
    elif isinstance(written, list | tuple | set) and all(_is(n, Integral) for n in written):
        sizes = sorted(set(map(int, written)))
        if isinstance(written, tuple) and len(written) == 2:
            sizes = range(written[0], written[1] + 1)
    if not sizes or sizes[0] < 0 or sizes[-1] >= 1 << 62:
        raise UsageError(
            f"sizes[{name!r}] must be a pair (least, most), a range or a list of sizes, "
            f"not {written!r:.60}"
        )
    return sizes


def _bounds(name: str, written: Any) -> Bounds:
    is_a_pair = isinstance(written, list | tuple) and len(written) == 2
    if is_a_pair and all(_is(end, Real) for end in written):
        low, high = map(float, written)
        if low <= high and low < math.inf and high > -math.inf:
            return low, high
    raise UsageError(f"values[{name!r}] must be a pair (low, high) or 'fixed', not {written!r:.60}")


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def domain_for(
    written: Domain, axes: Sequence[DynamicAxis], example: NamedValues, aliases: Mapping[str, str]
) -> Domain:
    """`aliases` are other names for the example's inputs."""
    names = {name: name for axis in axes for name in axis.formula.names}
    domain = renamed(written, names, {**aliases, **{name: name for name in example}})
    require_fit(domain, example)
    return domain


def renamed(domain: Domain, axes: Mapping[str, str], inputs: Mapping[str, str]) -> Domain:
    """`axes` and `inputs` have each name that the caller may use, with the one that counts."""
    for name in domain.sizes:
        if name not in axes:
            problem = unknown_name("axis", name, axes) if axes else "the model has no dynamic axis"
            raise UsageError(f"sizes: {problem}")
    for name in (*domain.bounds, *domain.fixed):
        if name not in inputs:
            raise UsageError(f"values: {unknown_name('input', name, inputs)}")
    return Domain(
        {axes[name]: sizes for name, sizes in domain.sizes.items()},
        {inputs[name]: bounds for name, bounds in domain.bounds.items()},
        frozenset(inputs[name] for name in domain.fixed),
    )


def require_fit(domain: Domain, example: NamedValues) -> None:
    for name in domain.bounds.keys() & example.keys():
        x = example[name]
        if not isinstance(x, np.ndarray) or x.dtype.kind in "Oc":
            raise UsageError(f"values: {name!r} holds no real numbers, so it can only be 'fixed'")
        low, high = domain.ends(name, x)
        if low > high:
            raise UsageError(f"values: the range of {name!r} holds no {x.dtype}")


def as_far_as_needed(axes: Sequence[DynamicAxis], domain: Domain) -> list[DynamicAxis]:
    """An axis that is meant for one size only need not be dynamic."""
    return [
        dataclasses.replace(axis, required=False)
        if all(len(domain.sizes.get(name, ())) == 1 for name in axis.formula.names)
        else axis
        for axis in axes
    ]
