"""Getting onnxruntime's execution providers ready: those of its build, and plugins."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from onnxconform.backends.request import CPU, CUDA, FULL_NAMES, Provider
from onnxconform.core.errors import UsageError, describe, headline, unknown_name
from onnxconform.core.packages import conflict

# Each such package has `get_ep_name` and `get_library_path`.
_PLUGIN_PACKAGES = ("onnxruntime_ep_", "onnxruntime_qnn")
_USING_CUDA = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")


def prepare(names: Sequence[str], libraries: Mapping[str, str | os.PathLike[str]]) -> None:
    """Load what these providers need. Raises a `UsageError` for one that is not installed."""
    for name, path in libraries.items():
        _register(name, os.fspath(path))
    for name in names:
        if name in _USING_CUDA:
            _load_cuda_libraries()
        if name in ort.get_available_providers() or _devices(name):
            continue
        if package := plugin_package(name):
            _register(name, importlib.import_module(package).get_library_path())
        if not _devices(name):
            raise _missing(name, is_a_plugin=bool(package) or name in libraries)


def add_to(options: Any, providers: Sequence[Provider]) -> list[Provider] | None:
    """The `providers` of an `InferenceSession`. With a plugin, all go into its options instead."""
    if not any(_is_a_plugin(name) for name, _ in providers):
        return list(providers)
    for name, given in providers:
        settings = {key: str(value) for key, value in given.items()}
        if name == CPU:  # It takes every node, and onnxruntime adds it by itself.
            break
        if _is_a_plugin(name):
            options.add_provider_for_devices([_chosen_device(name, settings)], settings)
        else:
            options.add_provider(name, settings)
    return None


@functools.cache
def _load_cuda_libraries() -> str:
    """pip puts them where only an import of torch would find them. Returns what went wrong."""
    with contextlib.redirect_stdout(io.StringIO()) as complaints:
        ort.preload_dlls()
    return headline(complaints.getvalue())


def not_started(name: str, cause: str) -> UsageError:
    details = (cause, _load_cuda_libraries() if name in _USING_CUDA else "", conflict())
    return UsageError(
        f"provider {name} is installed but did not start; check its device, driver and libraries "
        f"({'; '.join(filter(None, details))})"
    )


def plugin_package(provider: str) -> str | None:
    """The installed package that has this provider as a plugin."""
    return next((package for name, package in _plugin_packages() if name == provider), None)


def _plugin_packages() -> Iterator[tuple[str, str]]:
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PLUGIN_PACKAGES):
            try:
                yield importlib.import_module(module.name).get_ep_name(), module.name
            except Exception as error:
                raise UsageError(f"{module.name} is broken: {describe(error)}") from error


@functools.cache
def _register(name: str, path: str) -> None:
    if not hasattr(ort, "get_ep_devices"):
        raise UsageError(f"plugin providers need onnxruntime 1.23, and this is {ort.__version__}")
    try:
        ort.register_execution_provider_library(name, path)
    except Exception as error:
        raise UsageError(f"cannot load the plugin {path}: {headline(describe(error))}") from error


def _devices(name: str) -> list[Any]:
    return [device for device in getattr(ort, "get_ep_devices", list)() if device.ep_name == name]


def _is_a_plugin(name: str) -> bool:
    if name in (CPU, CUDA) and name in ort.get_available_providers():
        return False  # onnxruntime starts these by name, even where its own CUDA is a plugin.
    is_listed = name in ort.get_available_providers()
    return any(not is_listed or "library_path" in each.ep_metadata for each in _devices(name))


def _chosen_device(name: str, settings: dict[str, str]) -> Any:
    """The first, unless `device_type` and `device_id` choose one. They are taken out."""
    devices = _devices(name)
    kind, number = settings.pop("device_type", None), settings.pop("device_id", "0")
    fitting = [each for each in devices if kind is None or each.device.type.name == kind.upper()]
    if not number.isdecimal() or int(number) >= len(fitting):
        present = ", ".join(each.device.type.name for each in devices)
        raise UsageError(f"provider {name} has no {kind or 'device'} {number}; it has {present}")
    return fitting[int(number)]


def _missing(name: str, *, is_a_plugin: bool) -> UsageError:
    if is_a_plugin:
        return UsageError(f"the plugin for {name} loads, but supports no device of this machine")
    available = ort.get_available_providers()
    known = [*FULL_NAMES, *ort.get_all_providers(), *available, *dict(_plugin_packages())]
    if name not in known:
        return unknown_name("provider", name, known)
    problem = f"provider {name} is not in this build of onnxruntime: it has {', '.join(available)}"
    return UsageError(". ".join(filter(None, [problem, conflict()])))
