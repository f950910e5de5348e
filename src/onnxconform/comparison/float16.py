"""What a runtime that computes float32 graphs in float16 can make of each output."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxconform.comparison.noise import Nudge, Origin, is_round, moved_like
from onnxconform.core.compare import Output
from onnxconform.core.sample import Observation
from onnxconform.core.tolerance import Array, Tolerance, in_blocks, is_inexact, ordinary, widen

_RUNS = 32
_RANGE = np.finfo(np.float16)
# A value is moved by up to this many of float16's steps before it is rounded.
_STEPS = 1
# On each side, the range of the runs is widened by this share of itself.
_MARGIN = 0.5
# A kernel rounds inside as well, as when it adds up in float16, and no run shows that. So an
# element also gets this share of float16's tolerance, and of that of an ordinary element.
_OF_ITS_OWN, _OF_AN_ORDINARY_ONE = 1, 0.5


@dataclass(frozen=True)
class ToFloat16:
    """One way of keeping float32 values in float16. Attempt 0 rounds to the nearest.

    The others round either way, and some saturate or flush to zero, as runtimes do. A value that
    float16 holds exactly stays, so a wrong rule for ties cannot pass for rounding.
    """

    attempt: int

    def __call__(self, name: str, value: Array, origin: Origin) -> Array:
        if value.dtype != np.float32:
            return value
        result = np.array(value, order="C")
        with np.errstate(all="ignore"):
            if self.attempt and origin.operator in ("Add", "Sub") and not value.all():
                result += self._left_of(next(iter(origin.operands.values())), value)
            for [block] in in_blocks(result):
                block[:] = self._rounded(block, zlib.crc32(name.encode()) >> 1)
        return result

    def _left_of(self, term: Array, total: Array) -> Array:
        """Equal terms need not cancel, as in `x - relu(x)`, if only one of them was rounded."""
        noise = Nudge(self.attempt - 1).noise(term).reshape(term.shape)
        error = noise * np.spacing(term.astype(np.float16)) / 2
        return np.where((total == 0) & ~is_round(term), error, 0)

    def _rounded(self, x: Array, salt: int) -> Array:
        size = np.abs(x)
        nearest = size.astype(np.float16)
        if self.attempt:
            # Runtimes keep some values in float32, so equal ones of two tensors may part.
            noise = Nudge(self.attempt - 1).noise(size.view(np.int32) ^ salt)
            moved = np.maximum(size + _STEPS * noise * np.spacing(nearest), 0)
            size = np.where((nearest == size) | ~np.isfinite(moved), size, moved)
        if self.attempt % 3 == 1:
            size = np.where(np.isfinite(size), np.minimum(size, _RANGE.max), size)
        if self.attempt % 5 == 2:
            size = np.where(size < _RANGE.smallest_normal, 0, size)
        return np.asarray(np.copysign(size.astype(np.float16), x))


class Envelope:
    """For each element of one output, the values that the runs have given it, and those between."""

    def __init__(self, output: Output, *, is_measured: bool) -> None:
        self._output, self._centre = output, _parts(output.value)
        self._least, self._most = (np.full(self._centre.shape, np.nan) for _ in range(2))
        self._was_nan, self._was_inf, self._was_minus_inf = np.zeros((3, *self._least.shape), bool)
        self._has_moved = not is_measured
        self.add(output.value)

    def add(self, run: Array) -> None:
        parts = _parts(run)
        finite = np.where(np.isfinite(parts), parts, np.nan)
        self._least, self._most = np.fmin(self._least, finite), np.fmax(self._most, finite)
        self._was_nan |= np.isnan(parts)
        self._was_inf |= parts == np.inf
        self._was_minus_inf |= parts == -np.inf
        self._has_moved |= not np.array_equal(parts, self._centre, equal_nan=True)

    def admits(self, actual: Array) -> Array:
        """For each element, flat."""
        got, width = _parts(actual), self._most - self._least
        slack = self._slack + (_MARGIN * width if is_inexact(self._output.value) else 0)
        is_inside = (got >= self._least - slack) & (got <= self._most + slack)
        if not is_inexact(self._output.value):  # Large integers are equal once they are widened.
            return np.asarray((is_inside & (width > 0))[0] | (actual == self._output.value).ravel())
        is_inside |= self._was_nan & np.isnan(got)
        is_inside |= (self._was_inf & (got == np.inf)) | (self._was_minus_inf & (got == -np.inf))
        return np.asarray(is_inside.all(0))

    @property
    def is_telling(self) -> Array:
        """For each element, whether it is neither lost in its rounding nor beyond the range."""
        is_lost = self._was_nan | self._was_inf | self._was_minus_inf
        is_lost = (is_lost & np.isfinite(self._centre)).any(0)
        return np.asarray(~is_lost & ~self.admits(np.zeros_like(self._output.value)))

    @property
    def _slack(self) -> Array | float:
        """None for an output that float16 does not change, nor for an integer or a float64."""
        value = self._output.value
        if not (self._has_moved and is_inexact(value) and value.real.itemsize <= 4):
            return 0.0
        return self._tolerance

    @functools.cached_property
    def _tolerance(self) -> Array:
        return tolerance_for(self._output)


def tolerance_for(output: Output) -> Array:
    """For each element, flat, how far off it may be without any run to show why."""
    rtol = Tolerance().bounds(np.zeros(0, np.float16))[0]
    atol = output.bounds(Tolerance(rtol))[1]
    counted = np.abs(widen(output.counted(output.value)))
    held = counted[counted <= _RANGE.max]
    elsewhere = _OF_AN_ORDINARY_ONE * ordinary(held) if held.size else 0
    sizes = np.nan_to_num(np.abs(widen(output.value)).ravel(), nan=0, posinf=0)
    return np.asarray(atol + rtol * (_OF_ITS_OWN * sizes + elsewhere))


def _parts(array: Array) -> Array:
    """Flat, in one row, or in two if it is complex."""
    flat = widen(array).reshape(-1)
    return np.stack([flat.real, flat.imag]) if flat.dtype.kind == "c" else flat[None]


@dataclass
class Float16Runs:
    """The graph's runs on one sample, made as far as they are needed."""

    expected: Sequence[Output]
    observe: Callable[[ToFloat16 | None], Observation]
    """Runs the graph on a runtime that is not under test; with None, in float32."""
    is_trusted: bool = False
    """Whether that run is known to be right. If not, only the others' movement from it counts."""
    _count: int = 0

    @functools.cached_property
    def envelopes(self) -> list[dict[tuple[int, ...], Envelope]]:
        """For each output, by the shapes that it has had. Text has none."""
        return [
            {x.value.shape: Envelope(x, is_measured=bool(self.plain))}
            if x.is_compared and x.value.dtype != object
            else {}
            for x in self.expected
        ]

    def widening(self) -> Iterator[int]:
        """The number of runs that the envelopes hold: as it is, and after each further one."""
        yield self._count
        while self.plain and self._count < _RUNS:
            runs = zip(self.expected, self.plain, self._run(ToFloat16(self._count)), strict=False)
            for by_shape, (output, plain, run) in zip(self.envelopes, runs, strict=False):
                if by_shape:
                    moved = run if self.is_trusted else moved_like(output.value, plain, run)
                    if moved.shape not in by_shape:
                        by_shape[moved.shape] = Envelope(Output("", moved), is_measured=False)
                    by_shape[moved.shape].add(moved)
            self._count += 1
            yield self._count

    @functools.cached_property
    def plain(self) -> list[Array]:
        """The outputs in float32. Empty if the graph cannot be run."""
        return self._run(None)

    def _run(self, rounding: ToFloat16 | None) -> list[Array]:
        outputs = self.observe(rounding).outputs or ()
        return [output.value for output in outputs] if len(outputs) == len(self.expected) else []
