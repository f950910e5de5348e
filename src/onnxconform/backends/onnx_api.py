"""Runtimes that follow the `onnx.backend` API."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxconform.backends.request import (
    CPU,
    CUDA,
    BackendRequest,
    Feeds,
    Provider,
    Runner,
    declining_missing_kernels,
)
from onnxconform.core.errors import Unsupported, UsageError
from onnxconform.core.loading import name_of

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
        prepared = _prepared(self.api, model, device)
        return _Prepared(self.api, request.model, device, {(): prepared}, notes)


@dataclass(frozen=True)
class _Prepared:
    api: Any
    model: onnx.ModelProto
    device: str
    representations: dict[tuple[str, ...], Any]
    """By the inputs that are fed though they have an initializer, which the API cannot do."""
    notes: Sequence[str]

    def __call__(self, feeds: Feeds) -> Sequence[Any]:
        overridden = tuple(x.name for x in self.model.graph.initializer if x.name in feeds)
        if overridden not in self.representations:
            model = _without_initializers(self.model, overridden)
            self.representations[overridden] = _prepared(self.api, model, self.device)
        # Not every implementation takes a dict, but all take a list in the graph's order.
        listed = [feeds[value.name] for value in self.model.graph.input if value.name in feeds]
        with declining_missing_kernels():
            return list(self.representations[overridden].run(listed))


def _prepared(api: Any, model: Any, device: str) -> Any:
    with declining_missing_kernels():
        return api.prepare(model, device)


def _without_initializers(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    changed = copy.deepcopy(model)
    del changed.graph.initializer[:]
    changed.graph.initializer.extend(x for x in model.graph.initializer if x.name not in names)
    return changed
