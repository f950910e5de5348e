"""Runtimes that follow the `onnx.backend` API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxconform.backends.providers import CPU, CUDA, Provider
from onnxconform.backends.request import BackendRequest, Feeds
from onnxconform.core.errors import UsageError
from onnxconform.core.loading import name_of
from onnxconform.graph.reading import fed_inputs

_DEVICES = {CPU: "CPU", CUDA: "CUDA"}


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

    def __call__(self, request: BackendRequest) -> Callable[[Feeds], Sequence[Any]]:
        prepared = self.api.prepare(request.model, self.device(request.providers))
        names = [value.name for value in fed_inputs(request.model)]
        # Not every implementation takes a dict, but all take a list in the graph's order.
        return lambda feeds: list(prepared.run([feeds[name] for name in names]))
