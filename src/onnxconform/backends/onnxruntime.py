"""onnxruntime, held to the providers that were asked for."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxconform.backends.providers import CPU, FULL_NAMES, Provider
from onnxconform.backends.request import BackendRequest, Feeds
from onnxconform.core.errors import Unsupported, UsageError, unknown_name
from onnxconform.core.tolerance import Array
from onnxconform.graph.values import flat_arrays

# A thread pool takes longer to start than a model below this size takes to run.
_SMALL_MODEL_BYTES = 1 << 20
_NO_KERNEL = re.compile(
    "NOT_IMPLEMENTED|is not a registered function/op|Current official support for domain"
)
_FATAL_ONLY = 4


class OnnxRuntimeSession:
    """A backend: built from a request, then called with feeds."""

    def __init__(self, request: BackendRequest) -> None:
        _require_installed(request.providers)
        self._output_types = [out.type.tensor_type.elem_type for out in request.model.graph.output]
        with _declining_missing_kernels():
            self._session = ort.InferenceSession(
                request.path, _session_options(request), providers=list(request.providers)
            )
        # Or a provider's error would be answered by running on the CPU instead.
        self._session.disable_fallback()
        for name, _ in request.providers:
            if name not in self._session.get_providers():
                raise UsageError(
                    f"provider {name} is installed but did not start, and onnxruntime fell back "
                    "to the CPU; check its device, driver and libraries"
                )
        self.notes = _placement_notes(self._session, request.providers)

    def __call__(self, feeds: Feeds) -> Sequence[Any]:
        quiet = ort.RunOptions()
        quiet.log_severity_level = _FATAL_ONLY
        types = [x.dtype for x in flat_arrays(feeds.values())]
        types += map(onnx.helper.tensor_dtype_to_np_dtype, filter(None, self._output_types))
        with _declining_missing_kernels():
            if all(map(_is_native, types)):
                return list(self._session.run(None, feeds, quiet))
            values = {name: _to_ort_value(x) for name, x in feeds.items()}
            return list(map(_to_array, self._session.run_with_ort_values(None, values, quiet)))


def _require_installed(providers: Sequence[Provider]) -> None:
    for name, _ in providers:
        if name in ort.get_available_providers():
            continue
        if name not in ort.get_all_providers():
            raise unknown_name("provider", name, [*FULL_NAMES, *ort.get_all_providers()])
        available = ", ".join(ort.get_available_providers())
        raise UsageError(f"provider {name} is not in this build of onnxruntime: it has {available}")


def _session_options(request: BackendRequest) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    threads = os.environ.get("OMP_NUM_THREADS", "")
    is_whole = not any(tensor.external_data for tensor in request.model.graph.initializer)
    if is_whole and request.path.stat().st_size < _SMALL_MODEL_BYTES:
        options.intra_op_num_threads = 1
    elif threads.isdecimal():
        options.intra_op_num_threads = int(threads)
    # Eager runs between the session's runs, and needs the cores that idle threads would spin on.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not request.optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if any(name != CPU for name, _ in request.providers):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def _placement_notes(session: Any, providers: Sequence[Provider]) -> list[str]:
    """Say which nodes were left to the CPU; if all were, the provider has not been tested."""
    asked = [name for name, _ in providers]
    if asked[0] == CPU:
        return []
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return [f"onnxruntime {ort.__version__} does not tell which nodes fell back to the CPU"]
    parts = session.get_provider_graph_assignment_info()
    on_cpu = Counter(n.op_type for part in parts if part.ep_name == CPU for n in part.get_nodes())
    if not on_cpu:
        return []
    listed = ", ".join(f"{count} {operator}" for operator, count in sorted(on_cpu.items()))
    if CPU not in asked and all(part.ep_name == CPU for part in parts):
        raise Unsupported(f"{asked[0]} takes none of the nodes: {listed}")
    return [f"nodes that fell back from {asked[0]} to the CPU: {listed}"]


@contextlib.contextmanager
def _declining_missing_kernels() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _NO_KERNEL.search(str(error)):
            raise Unsupported from error
        raise


def _is_native(dtype: np.dtype[Any]) -> bool:
    """bfloat16 and the 8-bit floats are not NumPy's own, and cross only as raw memory."""
    return dtype.type.__module__ == "numpy"


def _to_ort_value(array: Array) -> Any:
    if _is_native(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = array.view(f"uint{8 * array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type)


def _to_array(value: Any) -> Array:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    memory = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(memory, dtype).reshape(value.shape())
