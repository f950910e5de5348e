"""The `postprocess` option: the caller's function of the outputs is compared in their place.

Samples and failures keep the model's own outputs, which steps, bundles and diagnoses need. Only
the comparator is shown the results.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from onnxconform.comparison.float16 import Float16Runs
from onnxconform.comparison.noise import Choice, Nudge
from onnxconform.comparison.run import Reordered, Reruns, Run
from onnxconform.core.compare import Output, compare
from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.introspection import with_origin
from onnxconform.core.sample import LaterCall, NamedValues, Observation, Sample
from onnxconform.core.steps import LaterStep, observed_from_the_start
from onnxconform.core.tolerance import Array, Tolerance, is_inexact, largest_magnitude
from onnxconform.core.verdicts import Verdict

ROOT = "postprocess"
_SCALARS = (str, bytes, int, float, complex, np.generic)


class PostprocessError(UsageError):
    """There is no result for a sample."""


@dataclass(frozen=True, eq=False)
class Postprocess:
    function: Callable[[dict[str, Any], Any], Any]
    arguments: Callable[[NamedValues], dict[str, Any]]
    """From a sample's inputs to copies of them, as the caller knows them."""
    structure: Callable[[Mapping[str, Array]], Any]
    """From the compared outputs by path to what the model returns."""
    example: Sample
    _results: WeakKeyDictionary[Sample, Sample] = field(default_factory=WeakKeyDictionary)

    def __call__(self, inputs: NamedValues, outputs: Sequence[Output], label: str) -> list[Output]:
        compared = {output.path: np.copy(output.value) for output in outputs if output.is_compared}
        arguments, returned = self.arguments(inputs), self.structure(compared)
        try:
            result = self.function(arguments, returned)
        except Exception as error:
            raise PostprocessError(f"{ROOT} raises on {label}: {with_origin(error)}") from error
        if not (leaves := list(_leaves(result, ROOT, label))):
            raise PostprocessError(f"{ROOT} gave {result!r:.60} for {label}: nothing to compare")
        dtypes = (x.dtype for x in compared.values() if is_inexact(x) and x.dtype.kind != "c")
        coarsest = min(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        return [Output(path, _no_finer_than(coarsest, x)) for path, x in leaves]

    def of(self, sample: Sample) -> Sample:
        """With the reference's results in place of its outputs."""
        if sample not in self._results:
            inputs, results = sample.inputs, self(sample.inputs, sample.expected, sample.label)
            if sample.is_probe:
                usual = {x.path: largest_magnitude(x.value) for x in self.of(self.example).expected}
                results = [replace(x, usual_magnitude=usual.get(x.path, 0.0)) for x in results]
            if isinstance(inputs, LaterStep):  # No allowance is to feed results back.
                inputs = LaterCall(inputs, inputs.earlier)
            seen = sample.observation and _with_results(sample.observation, results)
            self._results[sample] = replace(
                sample, inputs=inputs, expected=results, observation=seen
            )
        return self._results[sample]

    def applied_to(self, run: Run, fed: NamedValues) -> Run:
        """`run` expects results already. Raises a `Failure` if the graph's cannot be compared."""
        raw, reruns = run.sample.expected, _Reruns(self, run)
        if len(raw) != len(run.actual) and (difference := compare(raw, run.actual, Tolerance())):
            raise Failure(Verdict.MISMATCH, Stage.COMPARE, difference.message, "count")
        outputs = [replace(output, value=x) for output, x in zip(raw, run.actual, strict=True)]
        try:
            results = {x.path: x.value for x in self(fed, outputs, "the graph's outputs")}
        except PostprocessError as error:
            raise Failure(Verdict.MISMATCH, Stage.COMPARE, str(error), "values", ROOT) from error
        if problem := _other_structure(results, [output.path for output in run.expected]):
            raise Failure(Verdict.MISMATCH, Stage.COMPARE, problem, "values", ROOT)
        actual = [_like(output.value, results[output.path]) for output in run.expected]
        sample, example = self.of(run.sample), self.of(self.example)
        run = replace(run, sample=sample, actual=actual, example=example)
        if runs := run.in_float16:
            in_float16 = Float16Runs(run.expected, lambda way: reruns.seen(fed, runs.observe(way)))
            run = replace(run, in_float16=in_float16)
        return replace(run, paths=reruns, reruns=reruns)

    def require_the_examples_structure(self, sample: Sample) -> None:
        own, usual = ([x.path for x in self.of(each).expected] for each in (sample, self.example))
        if own != usual:
            raise PostprocessError(
                f"{ROOT} gave {len(own)} values for {sample.label} that are not the example's "
                f"{len(usual)}; accept needs the same ones each time, so join those of a list"
            )


def trace_to_an_output(failure: Failure) -> None:
    """A failure of a result becomes one of the first output that differs, but for its message."""
    if not (failure.output.startswith(ROOT) and failure.sample and failure.actual):
        return
    expected = failure.sample.expected
    difference = compare(expected, failure.actual, Tolerance())
    difference = difference or compare(expected, failure.actual, Tolerance(0, 0))
    first = next(output.path for output in expected if output.is_compared)
    failure.kind = difference.kind if difference else "values"
    failure.output, failure.misses = difference.output if difference else first, ()


def _with_results(run: Observation, results: list[Output] | None) -> Observation:
    """Its integers may be labels, of which a near one is no better than any other."""
    return replace(run, outputs=results, finds_positions=True)


def _leaves(value: Any, path: str, label: str) -> Iterator[tuple[str, Array]]:
    """A list of numbers or of texts is one array, so that its length may vary."""
    children: Iterable[tuple[str, Any]] = ()
    if isinstance(value, Mapping):
        children = ((f'["{k}"]' if isinstance(k, str) else f"[{k}]", x) for k, x in value.items())
    elif dataclasses.is_dataclass(value):
        children = ((f".{x.name}", getattr(value, x.name)) for x in dataclasses.fields(value))
    elif isinstance(value, tuple) or (isinstance(value, list) and not _are_scalars(value)):
        children = ((f"[{position}]", x) for position, x in enumerate(value))
    elif value is not None:
        array = np.array(value)
        if array.dtype == object and not all(isinstance(x, str | bytes) for x in array.flat):
            raise PostprocessError(
                f"{path} is a {type(value).__name__} for {label}, which cannot be compared; "
                "return arrays, numbers or text, or lists, tuples or dicts of those"
            )
        yield path, array.astype(object) if array.dtype.kind in "US" else array
    for step, child in children:
        yield from _leaves(child, path + step, label)


def _are_scalars(values: Sequence[object]) -> bool:
    return all(isinstance(value, _SCALARS) for value in values)


def _no_finer_than(dtype: np.dtype[Any] | None, result: Array) -> Array:
    """NumPy widens at will, as for `x * mask`, and the tolerance follows from the dtype."""
    if dtype is None or result.dtype.kind != "f" or result.itemsize <= dtype.itemsize:
        return result
    for candidate in (dtype, np.dtype(np.float32)):
        with np.errstate(over="ignore"):
            narrowed = result.astype(candidate)
        if np.array_equal(np.isfinite(narrowed), np.isfinite(result)):
            return narrowed
    return result


def _like(expected: Array, got: Array) -> Array:
    """An empty list has no dtype, and the width of a float is NumPy's choice."""
    if not (expected.size and got.size):
        return np.zeros(got.shape, expected.dtype)
    with np.errstate(over="ignore"):
        return got.astype(expected.dtype) if got.dtype.kind == expected.dtype.kind == "f" else got


def _other_structure(got: Mapping[str, Array], expected: Sequence[str]) -> str:
    if lacking := [path for path in expected if path not in got]:
        return f"{ROOT}: structure differs: the graph's result lacks {lacking[0]}"
    if further := [path for path in got if path not in expected]:
        return f"{ROOT}: structure differs: the graph's result also has {further[0]}"
    return ""


class _Reruns(Reruns):
    """The reference's other runs for one sample, as results. It is an `Observable` too."""

    def __init__(self, postprocess: Postprocess, run: Run) -> None:
        self._postprocess, self._raw = postprocess, run

    def observe(self, inputs: NamedValues) -> Observation:
        return self.seen(inputs, self._raw.paths.observe(inputs))

    def frozen(self, inputs: NamedValues) -> Observation:
        return self.seen(inputs, self._raw.paths.frozen(inputs))

    def with_seed(self, inputs: NamedValues, seed: int) -> list[Output]:
        outputs = self._raw.reruns.with_seed(inputs, seed)
        return self.seen(inputs, Observation(outputs)).outputs or []

    def in_float64(self, inputs: NamedValues) -> Observation:
        step, observe = self._raw.sample.inputs, self._raw.reruns.in_float64
        return self.seen(inputs, observed_from_the_start(step, "float64", observe))

    def nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        step, variant = self._raw.sample.inputs, (nudge.attempt, nudge.widens_halves)
        observe = functools.partial(self._raw.reruns.nudged, nudge=nudge)
        return self.seen(inputs, observed_from_the_start(step, variant, observe))

    def with_ties(self, sample: Sample, attempt: int) -> Reordered | None:
        run = self._raw.reruns.with_ties(self._raw.sample, attempt)
        results = run and self.seen(sample.inputs, Observation(run.outputs)).outputs
        return Reordered(run.operator, results) if run and results else None

    def choices(self, inputs: NamedValues) -> list[Choice]:
        return self._raw.reruns.choices(inputs)

    def with_undefined_varied(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        runs = self._raw.reruns.with_undefined_varied(self._raw.sample, self._raw.example)
        return (self.seen(probe.inputs, run) for run in runs)

    def with_padding_varied(self, inputs: NamedValues) -> Iterator[Observation]:
        return (self.seen(inputs, run) for run in self._raw.reruns.with_padding_varied(inputs))

    def seen(self, inputs: NamedValues, run: Observation) -> Observation:
        try:
            results = run.outputs and self._postprocess(inputs, run.outputs, "another run")
        except PostprocessError as error:  # Like a run that raises, it excuses nothing.
            return replace(run, outputs=None, error=str(error))
        return _with_results(run, results)
