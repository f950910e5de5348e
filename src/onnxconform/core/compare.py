"""Comparing outputs: count, dtype, shape, then values, and never by broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxconform.core.tolerance import Array, Tolerance, is_inexact, widen

# Values are widened a block at a time, so that a huge output needs little more memory.
BLOCK = 1 << 20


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
    """The elements of one output that are out of tolerance."""

    output_index: int
    where: Array
    """Flat indices."""
    expected: Array
    actual: Array

    def only(self, keep: Array) -> Miss:
        return Miss(self.output_index, self.where[keep], self.expected[keep], self.actual[keep])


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
        return Difference("count", "", f"output count differs: {counts} ({paths})")
    actual = in_expected_form(expected, actual)
    if difference := next(filter(None, map(other_form, expected, actual)), None):
        return difference
    misses = []
    for index, (output, got) in enumerate(zip(expected, actual, strict=True)):
        wanted, got = output.value.reshape(-1), got.reshape(-1)
        if (wanted == got).all():  # Many are, and this takes a fraction of the time.
            continue
        where = _out_of_bounds(wanted, got, *output.bounds(tolerance))
        if (counted := output.counts) is not None:
            where = where[counted.flat[where]]
        if where.size:
            misses.append(Miss(index, where, wanted[where], got[where]))
    return describe_misses(expected, misses, tolerance) if misses else None


def other_form(output: Output, got: Array) -> Difference | None:
    if problem := _other_dtype(output, got):
        return Difference("dtype", output.path, f"{output.path}: {problem}")
    if problem := _other_shape(output, got):
        return Difference("shape", output.path, f"{output.path}: {problem}")
    return None


def count_of(misses: Sequence[Miss]) -> int:
    return sum(miss.where.size for miss in misses)


def agree(first: Sequence[Array], second: Sequence[Array]) -> bool:
    """Whether two runs gave the same outputs, within the default tolerance."""
    return compare([Output("", value) for value in first], second, Tolerance()) is None


def describe_misses(
    expected: Sequence[Output], misses: Sequence[Miss], tolerance: Tolerance
) -> Difference:
    first, *others = misses
    output = expected[first.output_index]
    lines = _describe_miss(output, first, tolerance)
    if others:
        lines.append("also differing: " + ", ".join(expected[m.output_index].path for m in others))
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


def _out_of_bounds(expected: Array, actual: Array, rtol: float, atol: float) -> Array:
    if not is_inexact(expected):
        return np.flatnonzero(expected != actual)
    close = np.empty(expected.size, dtype=bool)
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, BLOCK):
            block = slice(start, start + BLOCK)
            wanted, got = widen(expected[block]), widen(actual[block])
            within = np.isfinite(wanted) & (np.abs(got - wanted) <= atol + rtol * np.abs(wanted))
            close[block] = within | (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.flatnonzero(~close)


def _describe_miss(output: Output, miss: Miss, tolerance: Tolerance) -> list[str]:
    if output.value.dtype == object:
        count = f"{output.path}: {miss.where.size} of {output.value.size} values differ"
        return [count, f"first: got {miss.actual[0]!r}, expected {miss.expected[0]!r}"]
    wanted, got = widen(miss.expected), widen(miss.actual)
    rtol, atol = output.bounds(tolerance)
    finite = np.isfinite(wanted) & np.isfinite(got)
    with np.errstate(all="ignore"):
        errors = np.where(finite, np.abs(got - wanted), np.inf)
        least_atol = errors - rtol * np.abs(np.where(finite, wanted, 0))
        least_rtol = float(np.max((errors - atol) / np.abs(wanted)))
    worst = int(least_atol.argmax())
    index = [int(i) for i in np.unravel_index(miss.where[worst], output.value.shape)]
    lines = [
        f"{output.path}: {miss.where.size} of {output.value.size} values differ",
        f"worst at {index}: got {miss.actual[worst]!s}, expected {miss.expected[worst]!s}",
    ]
    if not is_inexact(output.value):
        return [*lines, f"{output.value.dtype} must match exactly"]
    if not finite.all():
        return [*lines, "NaN and infinities must be in the same places, whatever the tolerance"]
    remedy = f"atol={_rounded_up(least_atol[worst])}"
    if np.isfinite(least_rtol):
        remedy += f" or rtol={_rounded_up(least_rtol)}"
    return [*lines, f"tolerance is rtol={rtol:.3g}, atol={atol:.3g}; it would pass with {remedy}"]


def _rounded_up(value: float) -> str:
    """Three digits, never below `value`: the tolerance that is suggested must really pass."""
    return f"{value * 1.006:.3g}"
