"""Comparing outputs: count, dtype, shape, then values, and never by broadcasting."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxconform.core.tolerance import BLOCK, Array, Tolerance, in_blocks, is_inexact, widen

_TEXT_SHOWN = 60


@dataclass(frozen=True)
class Output:
    """One expected output, named by where it sits in the model's result: `out["logits"]`."""

    path: str
    value: Array
    is_number: bool = False
    """A Python number has a kind (bool, int, float) but no width for ONNX to match."""
    usual_magnitude: float = 0.0
    """For a generated input: how large this output is on the caller's own example."""
    name: str = ""
    """The name that `as_output` gave it, if it comes from there."""
    mask: Array | None = None
    """Over its leading axes, the positions that count. None stands for all."""
    is_compared: bool = True
    """False if the `outputs` option leaves it out. It keeps its place, for a later step's sake."""

    @property
    def counts(self) -> Array | None:
        """The mask, in the shape of the whole output."""
        if self.mask is None:
            return None
        trailing = tuple(range(self.mask.ndim, self.value.ndim))
        return np.broadcast_to(np.expand_dims(self.mask, trailing), self.value.shape)

    def counted(self, array: Array) -> Array:
        """What counts of an array that is shaped like it, with the mask's axes made one."""
        return array if self.mask is None or array.shape != self.value.shape else array[self.mask]

    def bounds(self, tolerance: Tolerance) -> tuple[float, float]:
        return tolerance.bounds(self.counted(self.value), self.usual_magnitude)


@dataclass(frozen=True)
class Miss:
    """The elements in one block of an output that are out of tolerance."""

    output_index: int
    start: int
    """The flat index of the block."""
    expected_block: Array
    actual_block: Array
    is_missed: Array

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.is_missed))

    @property
    def where(self) -> Array:
        """Flat indices in the whole output."""
        return self.start + np.flatnonzero(self.is_missed)

    @property
    def expected(self) -> Array:
        return np.asarray(self.expected_block[self.is_missed])

    @property
    def actual(self) -> Array:
        return np.asarray(self.actual_block[self.is_missed])

    def only(self, keep: Array) -> Miss:
        is_missed = self.is_missed.copy()
        is_missed[self.is_missed] = keep
        return replace(self, is_missed=is_missed)


@dataclass(frozen=True)
class Difference:
    """How outputs differ. It has `misses` if only their values do."""

    kind: Literal["count", "dtype", "shape", "values"]
    output: str
    """The path of the first output that differs."""
    message: str
    misses: tuple[Miss, ...] = ()


def compare(
    expected: Sequence[Output], actual: Sequence[Array], tolerance: Tolerance
) -> Difference | None:
    if len(actual) != len(expected):
        paths = ", ".join(output.path for output in expected)
        counts = f"got {len(actual)}, expected {len(expected)}"
        remedy = "\n  if they are not all needed, pass outputs=[...] with those that are"
        message = f"output count differs: {counts} ({paths})"
        return Difference("count", "", message + (remedy if len(actual) < len(expected) else ""))
    actual = in_expected_form(expected, actual)
    if difference := next(filter(None, map(other_form, expected, actual)), None):
        return difference
    misses = misses_of(expected, actual, tolerance)
    return describe_misses(expected, misses, tolerance) if misses else None


def misses_of(
    expected: Sequence[Output], actual: Sequence[Array], tolerance: Tolerance
) -> list[Miss]:
    """In those outputs that have the expected shape."""
    return [
        miss
        for index, (output, got) in enumerate(zip(expected, actual, strict=True))
        if output.is_compared and got.shape == output.value.shape
        for miss in _misses_in(index, output, got, tolerance)
    ]


def other_form(output: Output, got: Array) -> Difference | None:
    if not output.is_compared:
        return None
    if problem := _other_dtype(output, got):
        return Difference("dtype", output.path, f"{output.path}: {problem}")
    if problem := _other_shape(output, got):
        return Difference("shape", output.path, f"{output.path}: {problem}")
    return None


def count_of(misses: Sequence[Miss]) -> int:
    return sum(miss.count for miss in misses)


def nonempty(misses: Iterable[Miss]) -> list[Miss]:
    return [miss for miss in misses if miss.count]


def by_output(misses: Sequence[Miss]) -> dict[int, list[Miss]]:
    groups = itertools.groupby(misses, key=lambda miss: miss.output_index)
    return {index: list(group) for index, group in groups}


def agree(first: Sequence[Array], second: Sequence[Array]) -> bool:
    """Whether two runs gave the same outputs, within the default tolerance."""
    return compare([Output("", value) for value in first], second, Tolerance()) is None


def differing(expected: Array, other: Array) -> Array:
    """Where two runs of one shape differ by more than the default tolerance."""
    found = np.zeros(expected.shape, bool)
    for miss in _misses_in(0, Output("", expected), other, Tolerance()):
        found.flat[miss.where] = True
    return found


def describe_misses(
    expected: Sequence[Output], misses: Sequence[Miss], tolerance: Tolerance
) -> Difference:
    (first, own), *others = by_output(misses).items()
    output = expected[first]
    lines = _describe_output(output, own, tolerance)
    if others:
        lines.append("also differing: " + ", ".join(expected[index].path for index, _ in others))
    return Difference("values", output.path, "\n  ".join(lines), tuple(misses))


def in_graph_form(array: Array, declared: np.dtype[Any] | None) -> Array:
    """Exporters take and return a complex tensor as (real, imaginary) pairs."""
    if array.dtype.kind == "c" and declared == array.real.dtype:
        return np.stack([array.real, array.imag], axis=-1)
    return array


def in_expected_form(expected: Sequence[Output], actual: Sequence[Array]) -> list[Array]:
    return list(map(_in_form_of, expected, actual) if len(expected) == len(actual) else actual)


def _in_form_of(output: Output, got: Array) -> Array:
    """ONNX's operators take no complex numbers, so exporters return (real, imaginary) pairs."""
    wanted = output.value
    if wanted.dtype.kind == "c" and got.dtype == wanted.real.dtype and got.shape[-1:] == (2,):
        return np.ascontiguousarray(got).view(wanted.dtype)[..., 0]
    return got.astype(object) if got.dtype.kind == "U" else got  # Text comes in either form.


def _other_dtype(output: Output, got: Array) -> str | None:
    wanted = output.value.dtype
    if got.dtype == wanted or (output.is_number and got.dtype.kind == wanted.kind):
        return None
    return f"dtype differs: got {got.dtype}, expected {wanted}"


def _other_shape(output: Output, got: Array) -> str | None:
    wanted = output.value.shape
    return None if got.shape == wanted else f"shape differs: got {got.shape}, expected {wanted}"


def _misses_in(index: int, output: Output, got: Array, tolerance: Tolerance) -> Iterator[Miss]:
    bounds, counts = None, output.counts
    for start, (expected, actual) in zip(itertools.count(0, BLOCK), in_blocks(output.value, got)):
        if (expected == actual).all():  # Many are, and this takes a fraction of the time.
            continue
        bounds = bounds or output.bounds(tolerance)
        is_missed = _out_of_bounds(expected, actual, *bounds)
        if counts is not None:
            is_missed &= counts.flat[start : start + BLOCK]
        if is_missed.any():
            yield Miss(index, start, expected, actual, is_missed)


def _out_of_bounds(expected: Array, actual: Array, rtol: float, atol: float) -> Array:
    if not is_inexact(expected):
        return np.asarray(expected != actual)
    wanted, got = widen(expected), widen(actual)
    with np.errstate(all="ignore"):
        within = np.isfinite(wanted) & (np.abs(got - wanted) <= atol + rtol * np.abs(wanted))
    return np.asarray(~(within | (got == wanted) | (np.isnan(got) & np.isnan(wanted))))


class _Worst(NamedTuple):
    """The worst element of a miss, and the least tolerances at which all of it would pass."""

    miss: Miss
    position: int
    atol: float
    rtol: float
    is_finite: bool

    @classmethod
    def of(cls, miss: Miss, rtol: float, atol: float) -> _Worst:
        wanted, got = widen(miss.expected), widen(miss.actual)
        finite = np.isfinite(wanted) & np.isfinite(got)
        with np.errstate(all="ignore"):
            errors = np.where(finite, np.abs(got - wanted), np.inf)
            least_atol = errors - rtol * np.abs(np.where(finite, wanted, 0))
            least_rtol = float(np.max((errors - atol) / np.abs(wanted)))
        position = int(least_atol.argmax())
        return cls(miss, position, least_atol[position], least_rtol, bool(finite.all()))


def _describe_output(output: Output, misses: Sequence[Miss], tolerance: Tolerance) -> list[str]:
    lines = [f"{output.path}: {count_of(misses)} of {output.value.size} values differ"]
    if output.value.dtype == object:
        got, wanted = _where_they_part(misses[0].actual[0], misses[0].expected[0])
        return [*lines, f"first: got {got!r}, expected {wanted!r}"]
    rtol, atol = output.bounds(tolerance)
    by_block = [_Worst.of(miss, rtol, atol) for miss in misses]
    miss, worst, least_atol, _, is_finite = max(by_block, key=lambda each: each.atol)
    index = [int(i) for i in np.unravel_index(miss.where[worst], output.value.shape)]
    lines.append(f"worst at {index}: got {miss.actual[worst]!s}, expected {miss.expected[worst]!s}")
    if not is_inexact(output.value):
        return [*lines, f"{output.value.dtype} must match exactly"]
    if not is_finite:
        return [*lines, "NaN and infinities must be in the same places, whatever the tolerance"]
    remedy = f"atol={_rounded_up(least_atol)}"
    if np.isfinite(least_rtol := np.max([each.rtol for each in by_block])):
        remedy += f" or rtol={_rounded_up(least_rtol)}"
    return [*lines, f"tolerance is rtol={rtol:.3g}, atol={atol:.3g}; it would pass with {remedy}"]


def _where_they_part(*texts: Any) -> Sequence[Any]:
    if not all(isinstance(text, str) for text in texts) or max(map(len, texts)) <= _TEXT_SHOWN:
        return texts
    in_common = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, *texts)))
    start = max(in_common - _TEXT_SHOWN // 3, 0)
    end = start + _TEXT_SHOWN
    return ["..." * (start > 0) + x[start:end] + "..." * (len(x) > end) for x in texts]


def _rounded_up(value: float) -> str:
    """Three digits, never below `value`: the tolerance that is suggested must really pass."""
    return f"{value * 1.006:.3g}"
