"""Importing this imports what the first dynamo export would, which takes seconds."""

import contextlib
import importlib

for _name in (
    "torch._dynamo",
    "torch.export._trace",
    "torch._inductor.sizevars",
    "torch.onnx._internal.exporter._compat",
    "torch.onnx._internal.exporter._torchlib.ops",
    "onnxscript.function_libs.torch_lib.ops",
    "sympy.tensor.tensor",
):
    with contextlib.suppress(ModuleNotFoundError):  # Then this version's export needs no such one.
        importlib.import_module(_name)
