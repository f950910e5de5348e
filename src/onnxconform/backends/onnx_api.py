"""Runtimes that follow the `onnx.backend` API."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxconform.backends.providers import CPU, CUDA, Provider
from onnxconform.backends.request import BackendRequest, Feeds, Runner, declining_missing_kernels
from onnxconform.core.errors import Unsupported, UsageError
from onnxconform.core.loading import name_of
from onnxconform.graph.reading import fed_inputs

_DEVICES = {CPU: "CPU", CUDA: "CUDA"}
_ORT_API = "onnxruntime.backend"


def follows_onnx_api(candidate: object) -> bool:
    return callable(getattr(candidate, "prepare", None))


@dataclass(frozen=True)
class OnnxApiBackend:
    api: Any
    obeys_optimize = False

    def device(self, providers: Sequence[Provider]) -> str:
        provider, _ = providers[0]
        device = _DEVICES.get(provider)
        supports = getattr(self.api, "supports_device", lambda device: device == "CPU")
        if device is None or not supports(device):
            raise UsageError(f"backend {name_of(self.api)} cannot run on provider {provider!r}")
        return device

    def __call__(self, request: BackendRequest) -> Runner:
        device = self.device(request.providers)
        is_compatible = getattr(self.api, "is_compatible", None)
        if is_compatible and not is_compatible(request.model, device):
            raise Unsupported("its is_compatible() says no")
        model: Any = request.model
        notes: Sequence[str] = ()
        if device != "CPU" and getattr(self.api.prepare, "__module__", "").startswith(_ORT_API):
            # It would take whichever provider starts. It accepts a session in place of a model.
            from onnxconform.backends.onnxruntime import load

            loaded = load(request)
            model, notes = loaded.session, loaded.notes
        with declining_missing_kernels():
            prepared = self.api.prepare(model, device)
        return _Prepared(prepared, [value.name for value in fed_inputs(request.model)], notes)


@dataclass(frozen=True)
class _Prepared:
    representation: Any
    input_names: Sequence[str]
    notes: Sequence[str]

    def __call__(self, feeds: Feeds) -> Sequence[Any]:
        # Not every implementation takes a dict, but all take a list in the graph's order.
        listed = [feeds[name] for name in self.input_names]
        overrides_a_default = len(feeds) > len(listed)
        with declining_missing_kernels():
            return list(self.representation.run(feeds if overrides_a_default else listed))
