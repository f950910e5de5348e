"""For the fork server. Importing it does the set-up of a first dynamo export, and runs no model."""

import contextlib
import importlib

from onnxconform.exporters.cache.warm import build_registry

for _name in (
    "torch._dynamo",
    "torch.export._patches",
    "torch.export._trace",
    "torch._inductor.sizevars",
    "torch.onnx._internal.exporter._compat",
    "torch.onnx._internal.exporter._torchlib.ops",
    "onnxscript.function_libs.torch_lib.ops",
    "sympy.tensor.tensor",
):
    with contextlib.suppress(ModuleNotFoundError):  # Then this version's export needs no such one.
        importlib.import_module(_name)
build_registry()
