"""Scripts that export a bundle's PyTorch model again: for a fault of an exporter."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch

from onnxconform.backends.interface import BUILT_IN as BUILT_IN_BACKENDS
from onnxconform.bundles import scripts
from onnxconform.bundles.scripts import (
    Script,
    apply_passes,
    is_plain,
    is_real_array,
    named_backend,
    named_passes,
    need_scratch,
    run_and_compare,
)
from onnxconform.core.loading import load_named
from onnxconform.core.result import Result
from onnxconform.exporters.interface import BUILT_IN as BUILT_IN_EXPORTERS
from onnxconform.options.keywords import Options
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.pickling import TorchPickler
from onnxconform.pytorch.wrappers import FunctionModule, as_module
from onnxconform.verifier.workspace import Recipe, Reproducer

# Their code goes into the pickle, so that whoever gets the report needs no onnxconform.
_SHIPPED_MODELS = ("onnxconform.suite.test_", "onnxconform.suite.support", "onnxconform.model_defs")
_PLAIN_PATH = re.compile(r"out(\[\d+\])?")
_NOT_FOR_THE_SCRIPT = ("artifacts", "isolate", "timeout", "exporter", "passes", "backend")
_WRAPPER = """\
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model, owned = {stored}[:2]
        for number, module_or_parameter in enumerate(owned):
            setattr(self, f"owned_{{number}}", module_or_parameter)

    def forward(self, {parameters}):
        result = self.model({parameters})
        return tuple(result) if isinstance(result, (list, tuple)) else (result,)"""


def export_script(
    model: Any, args: Any, kwargs: Any, options: Options, result: Result, reproducer: Reproducer
) -> Script:
    """With torch alone where that says it all, and else as a call of `check`."""
    script, recipe = Script(), reproducer.recipe
    returns_tensors = all(_PLAIN_PATH.fullmatch(output.path) for output in reproducer.expected)
    is_a_program = isinstance(model, torch.export.ExportedProgram)  # Its module has no pickle.
    is_simple = recipe and returns_tensors and all(map(is_real_array, recipe.inputs))
    with _shipped_models_by_value():
        if recipe and is_simple and not is_a_program and is_plain(result, reproducer):
            module = as_module(model, options.state_dict)
            _export(script, module, Call.of(module, args, kwargs), recipe)
            apply_passes(script, options)
            run_and_compare(script, options, result, reproducer)
        else:
            _check(script, model, args, kwargs, options)
    return script


def _export(script: Script, module: torch.nn.Module, example: Call, recipe: Recipe) -> None:
    model, owned = module, []
    if isinstance(module, FunctionModule):
        model = module.forward  # type: ignore[assignment]
        owned = [*module.children(), *module.parameters(recurse=False)]
    failing = tuple(torch.tensor(array) for array in recipe.inputs)
    stored = script.pickled(
        "model", (model, owned, tuple(example.tensors), failing), TorchPickler()
    )
    parameters = ", ".join(f"x{position}" for position in range(len(failing)))
    script.imports.append("import torch")
    script.definitions.append(_WRAPPER.format(stored=stored, parameters=parameters))
    keywords = (f"{name}={x!r}" for name, x in recipe.keywords.items() if x not in (None, {}))
    need_scratch(script)
    script.steps += [
        *_grad_mode(),
        f"example, failing = {stored}[2:]\n"
        f"{scripts.call('torch.onnx.export', ['Model().eval()', 'example', 'path', *keywords])}\n"
        "onnx_model = onnx.load(path)",
        f"names = {recipe.keywords['input_names']!r}\n"
        "inputs = {name: x.numpy().copy() for name, x in zip(names, failing)}\n"
        "with torch.no_grad():\n"
        "    expected = [x.numpy(force=True) for x in Model().eval()(*failing)]",
    ]


def _check(script: Script, model: Any, args: Any, kwargs: Any, options: Options) -> None:
    defaults, keywords = Options(), []
    chosen = {
        field.name: value
        for field in dataclasses.fields(options)
        if field.name not in _NOT_FOR_THE_SCRIPT
        if not _is_the_same(value := getattr(options, field.name), getattr(defaults, field.name))
    }
    exporter, backend = options.exporter, options.backend
    if isinstance(exporter, str) and exporter in BUILT_IN_EXPORTERS:
        keywords.append(f"exporter={exporter!r}")
    else:
        found = load_named("exporter", exporter, {}) if isinstance(exporter, str) else exporter
        keywords.append(f"exporter={script.name('exporter', exporter, found)}")
    if options.passes:
        keywords.append(f"passes=[{', '.join(named_passes(script, options))}]")
    if isinstance(backend, str) and backend in BUILT_IN_BACKENDS:
        keywords.append(f"backend={backend!r}")
    else:
        keywords.append(f"backend={named_backend(script, backend, options.resolved_backend())}")
    stored = script.pickled("model", (model, args, kwargs, chosen), TorchPickler())
    script.imports += ["import onnxconform as oc", *(["import torch"] if _grad_mode() else [])]
    script.steps += _grad_mode()
    check = scripts.call("result = oc.check", ["model, args, kwargs", *keywords, "**options"])
    script.steps.append(
        f"model, args, kwargs, options = {stored}\n{check}\n"
        "print(result)\nsys.exit(0 if result.ok else 1)"
    )


def _grad_mode() -> list[str]:
    return [] if torch.is_grad_enabled() else ["torch.set_grad_enabled(False)"]


def _is_the_same(value: object, default: object) -> bool:
    """Without comparing tensors, which a default never holds."""
    return type(value) is type(default) and (value is default or not (value or default))


@contextlib.contextmanager
def _shipped_models_by_value() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(_SHIPPED_MODELS):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
