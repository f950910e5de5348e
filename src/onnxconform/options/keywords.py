"""The keywords of the public functions: their types, and reading them. See docs/api.md."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from onnxconform.backends.interface import Backend
from onnxconform.backends.request import ProviderSpec
from onnxconform.core.accuracy import Accuracy, Criterion
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.packages import packages_behind
from onnxconform.core.steps import Feedback
from onnxconform.core.tolerance import Tolerance
from onnxconform.execution.policy import RunPolicy
from onnxconform.graph.reading import require_known_opset
from onnxconform.probes.domain import Domain, SizesSpec, ValuesSpec, read_domain
from onnxconform.verifier.ports import OutputsSpec
from onnxconform.verifier.source import Pass

PassSpec = str | Callable[..., Any]
AcceptSpec = Criterion | Mapping[Any, Criterion]
WhereSpec = Callable[[dict[str, Any]], Any]
ProbeSpec = bool | Literal["shapes"] | Callable[[np.random.Generator], Any]


class _CommonOptions(TypedDict, total=False):
    """What every check takes. None stands for an option's default."""

    passes: PassSpec | Sequence[PassSpec] | None
    backend: object
    providers: ProviderSpec
    rtol: float | None
    atol: float | None
    accept: AcceptSpec | None
    probe: ProbeSpec | None
    sizes: SizesSpec | None
    values: ValuesSpec | None
    outputs: OutputsSpec | None
    diagnose: bool | None
    isolate: bool | None
    timeout: float | None
    artifacts: str | os.PathLike[str] | None


class CompareOptions(_CommonOptions, total=False):
    """With those that `check_generation` sets itself."""

    where: WhereSpec | None
    steps: int | None
    feedback: Feedback | None


class VerifyOptions(CompareOptions, total=False):
    """With those for a PyTorch model."""

    test_with_inputs: Iterable[Any] | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    training: bool | Enum | None
    state_dict: Mapping[str, Any] | None


class GenerationOptions(_CommonOptions, total=False):
    """With those that say how to export a model."""

    exporter: object
    opset_version: int | None
    do_constant_folding: bool | None
    keep_initializers_as_inputs: bool | None
    export_options: Mapping[str, Any] | None


class CheckOptions(VerifyOptions, GenerationOptions, total=False):
    """All of those, and the ones that shape the graph's inputs."""

    flatten: bool | None
    dynamic_axes: Mapping[str, Sequence[int] | Mapping[int, str]] | None
    dynamic_shapes: Any


EXPORT_ONLY = CheckOptions.__optional_keys__ - VerifyOptions.__optional_keys__


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of one call, checked, and with the defaults filled in."""

    exporter: Any = "dynamo"
    opset_version: int | None = None
    passes: Sequence[PassSpec] = ()
    backend: Any = "onnxruntime"
    providers: ProviderSpec = None
    rtol: float | None = None
    atol: float | None = None
    accept: AcceptSpec | None = None
    where: WhereSpec | None = None
    steps: int = 1
    feedback: Feedback | None = None
    test_with_inputs: Iterable[Any] = ()
    probe: ProbeSpec = True
    sizes: SizesSpec = field(default_factory=dict)
    values: ValuesSpec = field(default_factory=dict)
    outputs: OutputsSpec | None = None
    flatten: bool = True
    dynamic_axes: Mapping[str, Sequence[int] | Mapping[int, str]] | None = None
    dynamic_shapes: Any = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    do_constant_folding: bool = True
    keep_initializers_as_inputs: bool = False
    training: bool = False
    state_dict: Mapping[str, Any] | None = None
    export_options: Mapping[str, Any] = field(default_factory=dict)
    diagnose: bool = True
    isolate: bool = False
    timeout: float | None = None
    artifacts: str | os.PathLike[str] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], allowed: Any = CheckOptions) -> Options:
        """None stands for an option's default, as it does in `torch.onnx.export`."""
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
        return cls(**chosen)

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
        return Backend.resolve(self.backend, self.providers)

    @property
    def tools(self) -> list[object]:
        return [self.resolved_backend().function, *(p.function for p in self.resolved_passes())]

    @property
    def packages(self) -> list[str]:
        """Those that the passes and the backend come from."""
        own = (packages_behind(onnx_pass.function) for onnx_pass in self.resolved_passes())
        return [*itertools.chain(*own), *self.resolved_backend().packages]

    def __post_init__(self) -> None:
        for option in dataclasses.fields(self):
            if option.type == "bool":
                self._require(option.name, "True or False", bool)
        for name in ("passes", "input_names", "output_names"):
            self._require(name, "a list or a tuple", list | tuple)
        for name in ("export_options", "sizes", "values"):
            self._require(name, "a dict", Mapping)
        read_domain(self.sizes, self.values)
        self._require_outputs()
        self._require("artifacts", "the path of a folder", str | os.PathLike | None)
        self._require("where", "a function of the inputs", Callable | None)
        self._require("feedback", "a function of the inputs and outputs", Callable | None)
        self._require_batches()
        self._require_criteria()
        self._require_distinct_names()
        if isinstance(self.steps, bool) or not isinstance(self.steps, Integral) or self.steps < 1:
            raise UsageError(f"steps must be a whole number above 0, not {self.steps!r}")
        Tolerance(self.rtol, self.atol)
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

    def _require(self, name: str, wanted: str, kind: Any) -> None:
        if not isinstance(value := getattr(self, name), kind):
            raise UsageError(f"{name} must be {wanted}, not a {type(value).__name__}")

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
        self._require("outputs", "a list of names or positions", list | tuple | None)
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
    if allowed is GenerationOptions and name in CheckOptions.__optional_keys__:
        return UsageError(f"check_generation takes no {name}: it makes the inputs and steps itself")
    if name in EXPORT_ONLY:
        return UsageError(
            f"{name} is an option for exporting, and this model is exported already: "
            "its opset and dynamic axes come from the file, so leave the option out"
        )
    if name in VerifyOptions.__optional_keys__:
        return UsageError(f"{name} is an option for a PyTorch model, and compare takes none")
    return unknown_name("option", name, sorted(allowed.__optional_keys__))


def require_seconds(timeout: object) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return timeout


def parse_seconds(written: str) -> float:
    try:
        return require_seconds(float(written))
    except ValueError:
        return require_seconds(written)
