"""The keywords of the public functions: their types, and reading them. See docs/api.md."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
import onnx

from onnxconform.backends.interface import Backend
from onnxconform.backends.providers import ProviderSpec
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.tolerance import Tolerance
from onnxconform.execution.policy import RunPolicy
from onnxconform.graph.reading import require_known_opset
from onnxconform.verifier.passes import Pass

PassSpec = str | Callable[[onnx.ModelProto], Any]
ProbeSpec = bool | Literal["shapes"] | Callable[[np.random.Generator], Any]


class CompareOptions(TypedDict, total=False):
    """What every check takes. None stands for an option's default."""

    passes: PassSpec | Sequence[PassSpec] | None
    backend: object
    providers: ProviderSpec
    rtol: float | None
    atol: float | None
    probe: ProbeSpec | None
    diagnose: bool | None
    isolate: bool | None
    timeout: float | None
    artifacts: str | os.PathLike[str] | None


class VerifyOptions(CompareOptions, total=False):
    """With those for a PyTorch model."""

    test_with_inputs: Sequence[Any] | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    training: bool | Enum | None
    state_dict: Mapping[str, Any] | None


class CheckOptions(VerifyOptions, total=False):
    """With those for exporting it."""

    exporter: object
    opset_version: int | None
    flatten: bool | None
    dynamic_axes: Mapping[str, Sequence[int] | Mapping[int, str]] | None
    dynamic_shapes: Any
    do_constant_folding: bool | None
    keep_initializers_as_inputs: bool | None
    export_options: Mapping[str, Any] | None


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
    test_with_inputs: Sequence[Any] = ()
    probe: ProbeSpec = True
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
        if isinstance(chosen.get("passes"), str) or callable(chosen.get("passes")):
            chosen["passes"] = (chosen["passes"],)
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

    def resolved_passes(self) -> list[Pass]:
        return list(map(Pass.resolve, self.passes))

    def resolved_backend(self) -> Backend:
        return Backend.resolve(self.backend, self.providers)

    def __post_init__(self) -> None:
        for option in dataclasses.fields(self):
            if option.type == "bool":
                self._require(option.name, "True or False", bool)
        for name in ("passes", "test_with_inputs", "input_names", "output_names"):
            self._require(name, "a list or a tuple", list | tuple)
        self._require("export_options", "a dict", Mapping)
        self._require("artifacts", "the path of a folder", str | os.PathLike | None)
        self._require_distinct_names()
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

    def _require_distinct_names(self) -> None:
        names = [*self.input_names, *self.output_names]
        for name in names:
            if not isinstance(name, str) or not name:
                raise UsageError(f"the name of an input or output must be text, not {name!r}")
            if names.count(name) > 1:
                raise UsageError(f"two inputs or outputs are both named {name!r}")


def _refusal(name: str, allowed: Any) -> UsageError:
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
