"""OpenVINO on the CPU, computing in float32, and without its telemetry."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxconform.backends.request import BackendRequest, Feeds, Runner, require_cpu
from onnxconform.core.errors import Unsupported, UsageError
from onnxconform.core.tolerance import Array
from onnxconform.graph.reading import fed_inputs, values_read
from onnxconform.graph.values import from_raw_bytes, raw_bytes

# Importing openvino imports its model converter, which reports that. It starts without it too.
_CONVERTER = "openvino.tools.ovc"
_SETTINGS = {
    # Where the processor has bfloat16, OpenVINO would otherwise compute in it.
    "INFERENCE_PRECISION_HINT": "f32",
    "EXECUTION_MODE_HINT": "ACCURACY",
    "ENABLE_CPU_PINNING": "NO",
}
_NO_KERNEL = re.compile(
    r"No conversion rule|does(n't| not) support|not (supported|implemented)|unsupported",
    re.IGNORECASE,
)
# Its errors start with a line for each C++ function that passed them on.
_PREAMBLE = re.compile(r"(?m)^(Exception from|Check '.*' failed at) \S+:\d+:\s*")


def load(request: BackendRequest) -> Runner:
    require_cpu(request.providers, "openvino")
    core = _core()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    settings = _SETTINGS | ({"INFERENCE_NUM_THREADS": threads} if threads.isdecimal() else {})
    try:
        compiled = core.compile_model(core.read_model(request.path), "CPU", settings)
    except Exception as error:
        raise _in_plain_words(error) from None
    # It leaves out inputs that nothing reads, and may know one by the name of an output as well.
    fed = [value.name for value in fed_inputs(request.model)]
    ports = {name: port for port in compiled.inputs for name in fed if name in port.names}
    # One that only passes through, as through a `Dropout`, has the output's name alone.
    read = {name for node in request.model.graph.node for name in values_read(node)}
    renamed = [port for port in compiled.inputs if port.names.isdisjoint(fed)]
    ports |= zip((name for name in fed if name in read - ports.keys()), renamed, strict=False)
    declared = [output.type.tensor_type.elem_type for output in request.model.graph.output]

    def run(feeds: Feeds) -> Sequence[Array]:
        if defaults := feeds.keys() - fed:
            raise Unsupported(f"it takes the initializer of input {min(defaults)!r} for a constant")
        inference = compiled.create_infer_request()
        try:
            for name, port in ports.items():
                inference.set_tensor(port, _to_tensor(feeds[name], port))
            inference.infer()
        except Exception as error:
            raise _in_plain_words(error) from None
        tensors = inference.output_tensors
        return [_to_array(tensor, kind) for tensor, kind in zip(tensors, declared, strict=False)]

    return run


load.obeys_optimize = False  # type: ignore[attr-defined]


@functools.cache
def _core() -> Any:
    blocked = _CONVERTER not in sys.modules
    if blocked:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino").Core()
    except ImportError as error:
        raise UsageError("the backend openvino needs: pip install onnxconform[openvino]") from error
    finally:
        if blocked:
            del sys.modules[_CONVERTER]


load.reads_the_file = True  # type: ignore[attr-defined]


def _to_tensor(array: Array, port: Any) -> Any:
    make = sys.modules["openvino"].Tensor
    if not isinstance(array, np.ndarray):
        raise Unsupported("it does not support a sequence or an empty optional as an input")
    if array.dtype == object:
        return make(array.astype(str))
    tensor = make(port.element_type, list(array.shape))
    if _is_raw(tensor):
        tensor.data.flat = np.frombuffer(raw_bytes(array), tensor.data.dtype)
    else:
        tensor.data[...] = array
    return tensor


def _to_array(tensor: Any, declared: int) -> Array:
    if tensor.element_type.get_type_name() == "string":
        return np.array(tensor.str_data, object)
    if declared and _is_raw(tensor):
        return from_raw_bytes(tensor.data.tobytes(), declared, list(tensor.shape))
    return np.array(tensor.data)


def _is_raw(tensor: Any) -> bool:
    """Whether NumPy lacks its type, so that its values cross only as raw memory."""
    kind = tensor.element_type
    return bool(kind.bitwidth < 8 or kind.get_type_name().startswith(("bf16", "f8")))


def _in_plain_words(error: Exception) -> Exception:
    text = " ".join(_PREAMBLE.sub("", str(error)).split())
    return Unsupported(text) if _NO_KERNEL.search(text) else RuntimeError(text)
