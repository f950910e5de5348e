"""The operators for which PyTorch's exporters have a translation. Their tables are private."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from onnxconform.core.operators import torch_operator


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
