"""onnxruntime, held to the providers that were asked for."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from onnxconform.backends import ort_providers
from onnxconform.backends.request import (
    CPU,
    TAKES_NO_NODE,
    BackendRequest,
    Feeds,
    Provider,
    declining_missing_kernels,
    full_name,
)
from onnxconform.core.errors import Unsupported, UsageError, describe, headline, unknown_name
from onnxconform.core.packages import remedy
from onnxconform.core.target import USUAL_OPSET
from onnxconform.core.tolerance import Array
from onnxconform.graph.editing import smallest_model
from onnxconform.graph.values import Value, flat_arrays, from_raw_bytes, raw_bytes
from onnxconform.graph.weights import weight_bytes

# A thread pool takes longer to start than a model below this size takes to run.
_SMALL_MODEL_BYTES = 1 << 20
_FATAL_ONLY = 4
_Path = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class OnnxRuntime:
    """The built-in backend with settings of your own. Pass it as `backend`."""

    session_options: Mapping[str, Any] = field(default_factory=dict)
    """Attributes of `SessionOptions`; a key with a dot in it is a configuration entry."""
    custom_op_libraries: Sequence[_Path] = ()
    provider_libraries: Mapping[str, _Path] = field(default_factory=dict)
    """By provider, the library of a plugin that is not installed as a package."""
    provider_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By provider. They serve where providers are given by name alone, as on the command line."""

    name = "OnnxRuntime"
    reads_the_file = True

    def __post_init__(self) -> None:
        if not isinstance(self.custom_op_libraries, list | tuple):
            raise UsageError("custom_op_libraries must be a list of paths")
        for name in ("session_options", "provider_libraries", "provider_options"):
            if not isinstance(getattr(self, name), Mapping):
                raise UsageError(f"{name} must be a dict")

    def __call__(self, request: BackendRequest) -> LoadedModel:
        _require_intact()
        own = {full_name(name): options for name, options in self.provider_options.items()}
        providers = [(name, {**given, **own.get(name, {})}) for name, given in request.providers]
        libraries = {full_name(name): path for name, path in self.provider_libraries.items()}
        ort_providers.prepare([name for name, _ in providers], libraries)
        try:
            with declining_missing_kernels():
                session = _session(request.path, self._options(request), providers)
        except UsageError:
            raise
        except Exception:
            self._require_started(providers)
            raise
        return LoadedModel(session, request.model.graph, _placement_notes(session, providers))

    def _require_started(self, providers: Sequence[Provider]) -> None:
        """Tell a provider that fails on every model from one that fails on this one."""
        for name, options in providers:
            try:
                if name != CPU:
                    _session(smallest_model().SerializeToString(), _quiet(), [(name, options)])
            except UsageError:
                raise
            except Exception as error:
                raise ort_providers.not_started(name, headline(describe(error))) from error

    def _options(self, request: BackendRequest) -> Any:
        options = _quiet()
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if max(request.path.stat().st_size, weight_bytes(request.model)) < _SMALL_MODEL_BYTES:
            options.intra_op_num_threads = 1
        elif threads.isdecimal():
            options.intra_op_num_threads = int(threads)
        # Eager runs between two runs of it, and needs the cores that idle threads would spin on.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for name, value in self.session_options.items():
            _set(options, name, value)
        for path in self.custom_op_libraries:
            try:
                options.register_custom_ops_library(os.fspath(path))
            except Exception as error:
                raise UsageError(f"cannot load {path}: {headline(describe(error))}") from error
        if not request.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if any(name != CPU for name, _ in request.providers):
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options


load = OnnxRuntime()


@dataclass(frozen=True)
class LoadedModel:
    session: Any
    graph: onnx.GraphProto
    notes: Sequence[str]

    def __call__(self, feeds: Feeds) -> Sequence[Any]:
        with declining_missing_kernels():
            return _run(self.session, self.graph, feeds)


@functools.cache
def newest_opset() -> int:
    """The newest that both onnx and onnxruntime have. onnxruntime tells only by refusing."""
    _require_intact()
    for opset in range(onnx.defs.onnx_opset_version(), USUAL_OPSET, -1):
        try:
            _session(smallest_model(opset).SerializeToString(), _quiet(), [(CPU, {})])
        except Exception:  # The header of a run shows where its opsets end.
            continue
        return opset
    return USUAL_OPSET


def _require_intact() -> None:
    if not hasattr(ort, "InferenceSession"):
        raise UsageError(
            "onnxruntime's files are missing, as they are after one of two builds has been "
            f"uninstalled. {remedy()}"
        )


def _session(model: _Path | bytes, options: Any, providers: Sequence[Provider]) -> Any:
    """With fallback, a provider's error would be answered by running on the CPU instead."""
    listed = ort_providers.add_to(options, providers)
    session = ort.InferenceSession(model, options, providers=listed, enable_fallback=False)
    session.disable_fallback()  # Older versions ignore the keyword.
    for name, _ in providers:
        if name not in session.get_providers():
            raise ort_providers.not_started(name, "onnxruntime fell back to the CPU")
    return session


def _quiet() -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def _set(options: Any, name: str, value: Any) -> None:
    attributes = [each for each, kind in vars(type(options)).items() if isinstance(kind, property)]
    if "." in name:
        options.add_session_config_entry(name, str(int(value) if type(value) is bool else value))
    elif name not in attributes:
        raise unknown_name("session option", name, attributes)
    else:
        try:
            setattr(options, name, value)
        except TypeError as error:
            wanted = type(getattr(options, name)).__name__
            raise UsageError(
                f"session option {name} takes {wanted} values, not {value!r}"
            ) from error


def _placement_notes(session: Any, providers: Sequence[Provider]) -> list[str]:
    """Say which nodes were left to the CPU; if all were, the provider has not been tested."""
    asked = [name for name, _ in providers]
    if asked[0] == CPU:
        return []
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return [f"onnxruntime {ort.__version__} does not tell which nodes fell back to the CPU"]
    parts = session.get_provider_graph_assignment_info()
    on_cpu = Counter(n.op_type for part in parts if part.ep_name == CPU for n in part.get_nodes())
    listed = ", ".join(f"{count} {operator}" for operator, count in sorted(on_cpu.items()))
    if CPU not in asked and all(part.ep_name == CPU for part in parts):
        raise Unsupported(f"{asked[0]} {TAKES_NO_NODE}: {listed or 'constant folding left none'}")
    return [f"nodes that fell back from {asked[0]} to the CPU: {listed}"] if on_cpu else []


def _run(session: Any, graph: onnx.GraphProto, feeds: Feeds) -> Sequence[Value]:
    """`run` takes such values but cannot return them; `run_with_ort_values` returns no lists."""
    quiet = ort.RunOptions()
    quiet.log_severity_level = _FATAL_ONLY
    foreign = [output.name for output in graph.output if _is_declared_foreign(output)]
    plain = {name: _fed(x) for name, x in feeds.items()}
    if not foreign:
        return list(session.run(None, plain, quiet))
    lists = [out.name for out in graph.output if not out.type.HasField("tensor_type")]
    tensors = [out.name for out in graph.output if out.name not in lists]
    raw = {name: _to_ort_value(x) for name, x in feeds.items() if x is not None}
    outputs = list(map(_to_array, session.run_with_ort_values(tensors, raw, quiet)))
    outputs += session.run(lists, plain, quiet) if lists else []
    by_name = dict(zip((*tensors, *lists), outputs, strict=True))
    return [by_name[output.name] for output in graph.output]


def _is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"


def _is_declared_foreign(value: onnx.ValueInfoProto) -> bool:
    element_type = value.type.tensor_type.elem_type
    return bool(element_type) and not _is_native(helper.tensor_dtype_to_np_dtype(element_type))


def _fed(value: Value) -> Any:
    return value if all(_is_native(x.dtype) for x in flat_arrays([value])) else _to_ort_value(value)


def _to_ort_value(value: Value) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OU":
        return _as_a_constant(value)
    if _is_native(value.dtype):
        return ort.OrtValue.ortvalue_from_numpy(value)
    element_type, memory = helper.np_dtype_to_tensor_dtype(value.dtype), raw_bytes(value)
    tensor = ort.OrtValue.ortvalue_from_shape_and_type(value.shape, element_type)
    ctypes.memmove(tensor.data_ptr(), memory, len(memory))
    return tensor


def _as_a_constant(value: Value) -> Any:
    """Python cannot make an OrtValue of text or of a sequence, but a model can return one."""
    parts = [numpy_helper.from_array(x, f"part_{n}") for n, x in enumerate(flat_arrays([value]))]
    operator = "Identity" if isinstance(value, np.ndarray) else "SequenceConstruct"
    node = helper.make_node(operator if parts else "SequenceEmpty", [p.name for p in parts], ["y"])
    graph = helper.make_graph([node], "constant", [], [onnx.ValueInfoProto(name="y")], parts)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    session = ort.InferenceSession(model.SerializeToString(), providers=[CPU])
    constant = session.run_with_ort_values(None, {})[0]
    constant.session = session  # It owns the memory.
    return constant


def _to_array(value: Any) -> Array:
    import onnx_ir  # It would add a quarter to the time of a small `compare`.

    element_type, shape = onnx_ir.DataType(value.element_type()), value.shape()
    if _is_native(element_type.numpy()):
        return np.asarray(value.numpy())
    size = math.ceil(math.prod(shape) * element_type.bitwidth / 8)
    return from_raw_bytes(ctypes.string_at(value.data_ptr(), size), element_type, shape)
