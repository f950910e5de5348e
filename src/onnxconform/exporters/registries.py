"""The operators and opsets that PyTorch's exporters have. Their tables are private."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
import torch
from torch.onnx import _constants

from onnxconform.core.operators import torch_operator

_CONVERTER = "version_converter/_version_converter.py"
_NEWEST_CONVERTED = re.compile(rb"^SUPPORTED_MAX_ONNX_OPSET\b.*= (\d+)", re.MULTILINE)


def newest_torchscript_opset() -> int:
    return _constants.ONNX_TORCHSCRIPT_EXPORTER_MAX_OPSET


def newest_dynamo_opset() -> int:
    """The last that onnxscript converts to, read from its source.

    Importing it would add 0.6 s: a tenth to an isolated check, and a fifth to `onnxconform list`.
    """
    package = importlib.util.find_spec("onnxscript")
    file = Path((package and package.origin) or "").parent / _CONVERTER
    stated = _NEWEST_CONVERTED.search(file.read_bytes()) if file.is_file() else None
    newest = int(stated[1]) if stated else _constants.ONNX_MAX_OPSET
    return min(newest, onnx.defs.onnx_opset_version())


@functools.cache
def symbolic_functions() -> frozenset[str]:
    try:
        from torch.onnx._internal.torchscript_exporter import registration
    except ImportError:  # The report then says that they are not known.
        return frozenset()
    # The tracer records each convolution under this name, which eager never shows.
    return _on_tensors(registration.registry.all_functions() - {"aten::_convolution"})


@functools.cache
def torchlib_functions() -> frozenset[str]:
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry
    except ImportError:  # Likewise.
        return frozenset()
    targets = ONNXRegistry.from_torchlib().functions  # Names, and Python's own operators.
    return _on_tensors(each.partition(".")[0] for each in targets if isinstance(each, str))


def _on_tensors(qualified_names: Iterable[str]) -> frozenset[str]:
    """No run is seen to call the others, such as `aten::size` and `prim::If`."""
    dispatched = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    return frozenset(
        torch_operator(*name.split("::"))
        for name in dispatched.intersection(qualified_names)
        if any(
            "Tensor" in str(value.type)
            for schema in torch._C._jit_get_schemas_for_operator(name)
            for value in schema.returns
        )
    )
