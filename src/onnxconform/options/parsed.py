"""The options of one call, checked, and the parts of a check that they stand for."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.interface import Backend
from onnxconform.comparison.accuracy import AccuracyGate
from onnxconform.comparison.comparators import Allclose
from onnxconform.comparison.postprocess import Postprocess
from onnxconform.core.accuracy import Accuracy, Criterion
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, describe, unknown_name
from onnxconform.core.naming import ByOutput
from onnxconform.core.packages import packages_behind
from onnxconform.core.sample import NamedValues
from onnxconform.core.target import require_precision
from onnxconform.core.tolerance import Tolerance
from onnxconform.execution.task import RunPolicy
from onnxconform.graph.reading import require_known_opset
from onnxconform.isolation.supervisor import Requirements
from onnxconform.options.flags import require_seconds
from onnxconform.options.keywords import (
    EXPORT_ONLY,
    OPTIONS,
    CheckOptions,
    CommonOptions,
    GenerationOptions,
    VerifyOptions,
)
from onnxconform.probes.domain import Domain, read_domain
from onnxconform.probes.draws import OtherDraws
from onnxconform.probes.series import Draws, LaterCalls, Probes
from onnxconform.verifier.inputs import Inputs
from onnxconform.verifier.source import Pass


@dataclass(frozen=True)
class Options:
    """Each of `OPTIONS` is an attribute, which has its default unless it was chosen."""

    chosen: Mapping[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS:
            raise AttributeError(name)
        return self.chosen.get(name, OPTIONS[name].default)

    def but(self, **changes: Any) -> Options:
        return Options({**self.chosen, **changes})

    @classmethod
    def parse(cls, given: Mapping[str, Any], allowed: Any = CheckOptions) -> Options:
        for name in given:
            if name not in allowed.__optional_keys__:
                raise _refusal(name, allowed)
        chosen = {name: value for name, value in given.items() if value is not None}
        if "feedback" in chosen and "steps" not in chosen:
            raise UsageError("feedback leads from one step to the next; say how many with steps")
        if isinstance(chosen.get("passes"), str) or callable(chosen.get("passes")):
            chosen["passes"] = (chosen["passes"],)
        if isinstance(chosen.get("outputs"), str | int):
            chosen["outputs"] = (chosen["outputs"],)
        # torch.onnx.TrainingMode, by name so as not to import torch.
        if (mode := getattr(chosen.get("training"), "name", None)) in ("EVAL", "TRAINING"):
            chosen["training"] = mode == "TRAINING"
        return cls(chosen)

    @property
    def policy(self) -> RunPolicy:
        return self.applied_to(RunPolicy())

    def applied_to(self, policy: RunPolicy) -> RunPolicy:
        return dataclasses.replace(
            policy,
            isolate=self.isolate,
            timeout=self.timeout,
            diagnose=self.diagnose,
            artifacts=None if self.artifacts is None else Path(self.artifacts),
        )

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)

    @property
    def domain(self) -> Domain:
        return read_domain(self.sizes, self.values)

    @property
    def expects_less_precision(self) -> bool:
        return self.accept is not None or self.tolerance.binding

    def resolved_passes(self) -> list[Pass]:
        return list(map(Pass.resolve, self.passes))

    def resolved_backend(self) -> Backend:
        return Backend.resolve(self.backend, self.providers, self.precision)

    @property
    def tools(self) -> list[object]:
        return [self.resolved_backend().function, *(p.function for p in self.resolved_passes())]

    def requirements(self) -> Requirements:
        return Requirements(modules=[__name__], tools=self.tools)

    @property
    def packages(self) -> list[str]:
        """Those that the passes and the backend come from."""
        own = (packages_behind(onnx_pass.function) for onnx_pass in self.resolved_passes())
        return [*itertools.chain(*own), *self.resolved_backend().packages]

    def __post_init__(self) -> None:
        for name, value in self.chosen.items():
            if value is not None and not isinstance(value, (kind := OPTIONS[name].kind).types):
                raise UsageError(f"{name} must be {kind.words}, not a {type(value).__name__}")
        read_domain(self.sizes, self.values)
        self._require_outputs()
        self._require_batches()
        self._require_criteria()
        self._require_distinct_names()
        if isinstance(self.steps, bool) or not isinstance(self.steps, Integral) or self.steps < 1:
            raise UsageError(f"steps must be a whole number above 0, not {self.steps!r}")
        Tolerance(self.rtol, self.atol)
        require_precision(self.precision)
        if self.opset_version is not None:
            require_known_opset(self.opset_version)
        if self.probe not in (True, False, "shapes") and not callable(self.probe):
            raise UsageError(
                f"probe must be True, False, 'shapes' or a function, not {self.probe!r}"
            )
        if self.dynamic_axes and self.dynamic_shapes is not None:
            raise UsageError("give dynamic_axes or dynamic_shapes, not both")
        if self.timeout is not None:
            require_seconds(self.timeout)

    def _require_batches(self) -> None:
        """One tensor or dict can be iterated too, but is surely meant as one input."""
        given = self.test_with_inputs
        is_one = isinstance(given, str | bytes | Mapping) or hasattr(given, "__array__")
        if is_one or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise UsageError(
                "test_with_inputs must be a list or a tuple, or another iterable of inputs, "
                f"not a {type(given).__name__}"
            )

    def _require_outputs(self) -> None:
        kinds = {type(each) for each in self.outputs or ()}
        if self.outputs is not None and not (kinds and kinds <= {str, int}):
            raise UsageError(
                f"outputs must list at least one name or position, not {self.outputs!r:.60}"
            )

    def _require_criteria(self) -> None:
        accept = self.accept
        criteria = list(accept.values()) if isinstance(accept, Mapping) else [accept]
        are_valid = (
            isinstance(each, Accuracy) or (callable(each) and each is not Accuracy)
            for each in criteria
        )
        if accept is not None and not (criteria and all(are_valid)):
            raise UsageError(
                "accept must be an Accuracy, a function (expected, actual) -> bool, "
                f"or a dict of these by output, not {accept!r:.60}"
            )

    def _require_distinct_names(self) -> None:
        names = [*self.input_names, *self.output_names]
        for name in names:
            if not isinstance(name, str) or not name:
                raise UsageError(f"the name of an input or output must be text, not {name!r}")
            if names.count(name) > 1:
                raise UsageError(f"two inputs or outputs are both named {name!r}")


def _refusal(name: str, allowed: Any) -> UsageError:
    generating = {GenerationOptions: "check_generation", CommonOptions: "verify_generation"}
    if allowed in generating and name in OPTIONS.keys() - GenerationOptions.__optional_keys__:
        return UsageError(
            f"{generating[allowed]} takes no {name}: it makes the inputs and steps itself"
        )
    if name in EXPORT_ONLY:
        return UsageError(
            f"{name} is an option for exporting, and this model is exported already: "
            "its opset and dynamic axes come from the file, so leave the option out"
        )
    if name in VerifyOptions.__optional_keys__:
        return UsageError(f"{name} is an option for a PyTorch model, and compare takes none")
    return unknown_name("option", name, sorted(allowed.__optional_keys__))


def chosen_comparator(
    options: Options,
    outputs: Sequence[Output],
    graph_names: Sequence[str],
    notes: list[str],
    postprocess: Postprocess | None = None,
) -> Allclose:
    if postprocess:
        outputs, graph_names = postprocess.of(postprocess.example).expected, ()
    if options.accept is None:
        return Allclose(options.tolerance)
    if isinstance(options.accept, Mapping):
        criteria = _by_position(options.accept, outputs, graph_names)
    else:
        applied = (
            (n, _applied(options.accept, output))
            for n, output in enumerate(outputs)
            if output.is_compared
        )
        criteria = {position: criterion for position, criterion in applied if criterion}
        if not criteria:
            raise _says_nothing(options.accept, next(out for out in outputs if out.is_compared))
    if options.tolerance.binding and all(
        n in criteria for n, out in enumerate(outputs) if out.is_compared
    ):
        notes.append("rtol and atol went unused, since accept applies to every output")
    return AccuracyGate(options.tolerance, criteria)


def _by_position(
    accept: Mapping[str | int, Criterion], outputs: Sequence[Output], graph_names: Sequence[str]
) -> dict[int, Criterion]:
    paths = [output.path for output in outputs]
    positions = ByOutput({path: n for n, path in enumerate(paths)}, paths, graph_names)
    criteria: dict[int, Criterion] = {}
    for name, criterion in accept.items():
        if name not in positions:
            raise UsageError(f"accept: {unknown_name('output', name, [*paths, *graph_names])}")
        output = outputs[position := positions[name]]
        if position in criteria:
            raise UsageError(f"accept names {output.path} twice")
        if (applied := _applied(criterion, output)) is None:
            raise _says_nothing(criterion, output)
        criteria[position] = applied
    return {position: each for position, each in criteria.items() if outputs[position].is_compared}


def _applied(criterion: Criterion, output: Output) -> Criterion | None:
    return criterion.for_output(output.value) if isinstance(criterion, Accuracy) else criterion


def _says_nothing(criterion: Criterion, output: Output) -> UsageError:
    assert isinstance(criterion, Accuracy)
    return UsageError(
        f"accept limits {' and '.join(criterion.limits)}, which cannot judge {output.path} "
        f"({output.value.dtype}, shape {output.value.shape}); use another metric or a function"
    )


def chosen_probes(
    options: Options, domain: Domain, read: Callable[[Any, str], NamedValues]
) -> list[Inputs]:
    """`read` makes inputs of what the caller's own function returns, given the draw's label."""
    if not (choice := options.probe):
        return []
    if not callable(choice):
        return [Probes(domain, vary_values=choice != "shapes"), LaterCalls(), OtherDraws()]

    def draw(rng: np.random.Generator, label: str) -> NamedValues:
        try:
            drawn = choice(rng)
        except Exception as error:
            raise UsageError(f"the probe function raises: {describe(error)}") from error
        return read(drawn, label)

    return [Draws(draw), LaterCalls(), OtherDraws()]
