"""The backend interface, and finding a backend by name."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.onnx_api import OnnxApiBackend, follows_onnx_api
from onnxconform.backends.request import (
    CPU,
    BackendRequest,
    Feeds,
    Provider,
    ProviderSpec,
    Runner,
    parse_providers,
)
from onnxconform.core import machine
from onnxconform.core.errors import Unsupported, UsageError, causes, describe
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.introspection import with_origin
from onnxconform.core.loading import load_named, name_of
from onnxconform.core.packages import packages_behind
from onnxconform.core.quiet import quiet
from onnxconform.core.target import FLOAT32, require_precision
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.editing import smallest_model
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays

BUILT_IN = {
    "onnxruntime": "onnxconform.backends.onnxruntime:load",
    "openvino": "onnxconform.backends.openvino:load",
    "reference": "onnxconform.backends.reference:load",
}
# ONNX's `BackendIsNotSupposedToImplementIt` is a `SkipTest`.
_DECLINING = (Unsupported, NotImplementedError, unittest.SkipTest)


@dataclass(frozen=True)
class Backend:
    """A backend function, with the providers that it is to use."""

    name: str
    function: Callable[[BackendRequest], Runner]
    providers: tuple[Provider, ...]
    optimize: bool = True
    precision: str = FLOAT32
    """What it computes float32 graphs in. That changes how it is judged, not how it is run."""

    @classmethod
    def resolve(
        cls, spec: object, providers: ProviderSpec = None, precision: str = FLOAT32
    ) -> Backend:
        found = load_named("backend", spec, BUILT_IN) if isinstance(spec, str) else spec
        if follows_onnx_api(found):
            found = OnnxApiBackend(found)
        if not callable(found):
            raise UsageError(f"backend {spec!r} is not a function, nor an onnx.backend module")
        name = spec if isinstance(spec, str) else getattr(spec, "name", None) or name_of(spec)
        return cls(name, found, parse_providers(providers), precision=require_precision(precision))

    @property
    def obeys_optimize(self) -> bool:
        """Whether a run without optimizations is another experiment, or just the same again."""
        return bool(getattr(self.function, "obeys_optimize", True))

    @property
    def packages(self) -> list[str]:
        """Those that it comes from, besides the ones that every result names."""
        own = getattr(self.function, "api", self.function)
        return ["openvino"] if self.name == "openvino" else packages_behind(own)

    @property
    def unoptimized(self) -> Backend:
        return dataclasses.replace(self, optimize=False)

    def load(self, model: StoredModel) -> Session:
        """Raises a `Failure` if the backend will not have the model."""
        if not getattr(self.function, "reads_the_file", False):
            model = model.in_one_piece()
        request = BackendRequest(model.proto, model.path, self.providers, self.optimize)
        try:
            return Session(self, self.function(request))
        except UsageError:
            raise
        except Exception as error:
            failure = _failure(error, self, Stage.LOAD)
            # The scratch folder will be gone, and has another name in every run.
            failure.message = failure.error = failure.error.replace(str(model.path), "model.onnx")
            raise failure from error

    def require_working(self) -> None:
        """Raise a `UsageError` now, rather than in each check, if a provider is not usable."""
        with tempfile.TemporaryDirectory(prefix="onnxconform-") as home, quiet():
            model = StoredModel.of(smallest_model(), Path(home))
            with contextlib.suppress(Failure):  # What it cannot run is for the checks to find.
                self.load(model)


@dataclass(frozen=True)
class Session:
    """A loaded model."""

    backend: Backend
    runner: Runner

    @property
    def notes(self) -> Sequence[str]:
        return getattr(self.runner, "notes", ())

    def run(self, feeds: Feeds) -> list[Array]:
        """The outputs, flat. Raises a `Failure` if the backend does."""
        return list(flat_arrays(self.outputs(feeds)))

    def outputs(self, feeds: Feeds) -> list[Value]:
        """One for each of the graph's."""
        try:
            # Copies both ways: a backend may write to its inputs and reuse its output buffers.
            returned = self.runner({name: _copied(x) for name, x in feeds.items()})
            if not isinstance(returned, Sequence):
                raise TypeError(f"it returned a {type(returned).__name__}, not a list of arrays")
            return [_copied(output) for output in returned]
        except Exception as error:
            raise _failure(error, self.backend, Stage.RUN) from error


def _copied(value: Any) -> Value:
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return None if value is None else np.array(value, order="C")


def _failure(error: Exception, backend: Backend, stage: Stage) -> Failure:
    declined = any(isinstance(link, _DECLINING) for link in causes(error))
    verdict = Verdict.NO_KERNEL if declined else Verdict.RUNTIME_ERROR
    machine.device_has_failed |= not declined and any(name != CPU for name, _ in backend.providers)
    cause = describe(error) if declined or backend.name in BUILT_IN else with_origin(error)
    message = f"{backend.name} cannot {stage} the model: {cause}"
    return Failure.of_error(verdict, stage, message, error)
