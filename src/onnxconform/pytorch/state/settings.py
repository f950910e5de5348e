"""What the caller has set or registered in torch, for an isolated check. Much of it is private."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

from onnxconform.core.errors import UsageError
from onnxconform.core.introspection import is_users_module

_SYMBOLICS = "torch.onnx._internal.torchscript_exporter.registration"
_CONFIGS = ("torch._dynamo.config", "torch._export.config", "torch.fx.experimental._config")
_HOOKS = (
    *("_global_forward_pre_hooks", "_global_forward_hooks"),
    *("_global_forward_hooks_always_called", "_global_forward_hooks_with_kwargs"),
)
_Switch = tuple[Callable[[], Any], Callable[[Any], object]]


@dataclass(frozen=True)
class TorchSettings:
    """As they were where this was made. Called, it gives a context in which they hold."""

    values: dict[str, Any]

    @classmethod
    def current(cls) -> TorchSettings:
        imported = [name for name in _CONFIGS if name in sys.modules]
        configs = {name: pickle.loads(sys.modules[name].save_config()) for name in imported}
        return cls({name: read() for name, (read, _) in _switches().items()} | configs)

    @classmethod
    def to_send(cls) -> TorchSettings:
        """A mode sees every call, and what it keeps would stay behind in the worker."""
        modes = [
            *torch.overrides._get_current_function_mode_stack(),
            *_python_dispatch._get_current_dispatch_mode_stack(),
        ]
        if names := [type(mode).__name__ for mode in modes if not _sets_the_device(mode)]:
            raise UsageError(
                f"the mode {names[0]} is active, and cannot be sent to another process; "
                "pass isolate=False and no timeout"
            )
        return cls.current()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, (read, write) in _switches().items():
                if (before := read()) != self.values[name]:
                    stack.callback(write, before)
                    write(self.values[name])
            for name in filter(self.values.get, _CONFIGS):
                stack.enter_context(importlib.import_module(name).patch(self.values[name]))
            yield


@functools.cache
def _switches() -> dict[str, _Switch]:
    c, partial = torch._C, functools.partial
    switches: dict[str, _Switch] = {
        "grad": (torch.is_grad_enabled, c._set_grad_enabled),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (_default_device, torch.set_default_device),
        "deterministic": (_determinism, _set_determinism),
        "mkldnn": (c._get_mkldnn_enabled, c._set_mkldnn_enabled),
        "cudnn": (c._get_cudnn_enabled, c._set_cudnn_enabled),
        "quantized engine": (c._get_qengine, c._set_qengine),
        "fast path": (
            torch.backends.mha.get_fastpath_enabled,
            torch.backends.mha.set_fastpath_enabled,
        ),
        "symbolics": (_custom_symbolics, _set_custom_symbolics),
        "pytrees": (_users_pytrees, _set_users_pytrees),
    }
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        read = getattr(c, f"_get_{kernel}_sdp_enabled")
        switches[f"{kernel} attention"] = read, getattr(c, f"_set_sdp_use_{kernel}")
    for device in ("cpu", "cuda"):
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            switches[f"{read.__name__} {device}"] = partial(read, device), partial(write, device)
    for name in _HOOKS:
        holder = torch.nn.modules.module
        switches[name] = partial(getattr, holder, name), partial(setattr, holder, name)
    return switches


def _sets_the_device(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"


def _default_device() -> torch.device | None:
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if _sets_the_device(mode)), None)


def _determinism() -> tuple[bool, bool]:
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), only_warns


def _set_determinism(mode: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])


def _custom_symbolics() -> dict[tuple[str, int], Any]:
    groups = sys.modules[_SYMBOLICS].registry._registry if _SYMBOLICS in sys.modules else {}
    return {
        (name, opset): function
        for name, group in groups.items()
        for opset, function in group._functions._overrides.items()
    }


def _set_custom_symbolics(wanted: dict[tuple[str, int], Any]) -> None:
    registry = importlib.import_module(_SYMBOLICS).registry
    for name, opset in _custom_symbolics():
        registry.unregister(name, opset)
    for (name, opset), function in wanted.items():
        registry.register(name, opset, function, custom=True)


def _users_pytrees() -> dict[Any, Any]:
    nodes = _pytree.SUPPORTED_NODES
    own = (cls for cls in list(nodes) if is_users_module(cls.__module__))
    return {cls: (nodes[cls], _pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)) for cls in own}


def _set_users_pytrees(wanted: dict[Any, Any]) -> None:
    for cls in _users_pytrees():
        del _pytree.SUPPORTED_NODES[cls]
    for cls, (node, serialized) in wanted.items():
        _pytree.SUPPORTED_NODES[cls] = node
        _pytree.SUPPORTED_SERIALIZED_TYPES[cls] = serialized
