"""The options of a check."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from onnxconform.backends.providers import ProviderSpec
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.tolerance import Tolerance
from onnxconform.graph.reading import require_known_opset


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `check`, `run_model_test` and their kin take as keywords. See docs/api.md."""

    exporter: Any = "dynamo"
    opset_version: int | None = None
    passes: Sequence[str | Callable[..., Any]] = ()
    backend: Any = "onnxruntime"
    providers: ProviderSpec = None
    rtol: float | None = None
    atol: float | None = None
    test_with_inputs: Sequence[Any] = ()
    probe: bool | Literal["shapes"] | Callable[[np.random.Generator], Any] = True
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
    isolate: bool = False
    timeout: float | None = None
    artifacts: str | os.PathLike[str] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """None stands for an option's default, as it does in `torch.onnx.export`."""
        names = [option.name for option in dataclasses.fields(cls)]
        for name in given:
            if name not in names:
                raise unknown_name("option", name, names)
        chosen = {name: value for name, value in given.items() if value is not None}
        if isinstance(chosen.get("passes"), str) or callable(chosen.get("passes")):
            chosen["passes"] = (chosen["passes"],)
        # torch.onnx.TrainingMode, by name so as not to import torch.
        if (mode := getattr(chosen.get("training"), "name", None)) in ("EVAL", "TRAINING"):
            chosen["training"] = mode == "TRAINING"
        return cls(**chosen)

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


def require_seconds(timeout: object) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return timeout


def parse_seconds(written: str) -> float:
    try:
        return require_seconds(float(written))
    except ValueError:
        return require_seconds(written)
