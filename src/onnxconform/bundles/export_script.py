"""Scripts that export a bundle's PyTorch model again: for a fault of an exporter."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch

from onnxconform.bundles.scripts import ReproScript, ScriptDraft, bounds_in, is_plain, is_real_array
from onnxconform.core.loading import load_named
from onnxconform.core.result import Result
from onnxconform.exporters.interface import BUILT_IN as BUILT_IN_EXPORTERS
from onnxconform.pytorch.calls.arguments import Call, parameters_of
from onnxconform.pytorch.pickling import TorchPickler
from onnxconform.pytorch.wrappers import FunctionModule, as_module, parameter_names
from onnxconform.verifier.workspace import Recipe, Reproducer

# Their code goes into the pickle, so that whoever gets the report needs no onnxconform.
_SHIPPED_MODELS = ("onnxconform.suite.test_", "onnxconform.suite.support", "onnxconform.model_defs")
_PLAIN_PATH = re.compile(r"out(\[\d+\])?")
_NOT_FOR_THE_SCRIPT = ("artifacts", "isolate", "timeout", "exporter", "passes", "backend")


def export_script(
    model: Any, args: Any, kwargs: Any, draft: ScriptDraft, result: Result, reproducer: Reproducer
) -> ReproScript:
    """With torch alone where that says it all, and else as a call of `check`."""
    recipe = reproducer.recipe
    returns_tensors = all(_PLAIN_PATH.fullmatch(output.path) for output in reproducer.expected)
    is_a_program = isinstance(model, torch.export.ExportedProgram)  # Its module has no pickle.
    is_simple = recipe and returns_tensors and all(map(is_real_array, recipe.inputs))
    facts: dict[str, Any] = {"no_grad": not torch.is_grad_enabled()}
    with _shipped_models_by_value():
        if recipe and is_simple and not is_a_program and is_plain(result, reproducer):
            module = as_module(model, draft.options.state_dict)
            facts |= _export(draft, module, Call.of(module, args, kwargs), recipe)
            return draft.plain("export", bounds_in(reproducer), passes=draft.passes(), **facts)
        arguments = ["model, args, kwargs", *_tools(draft), "**options"]
        chosen = draft.options.chosen
        others = {name: x for name, x in chosen.items() if name not in _NOT_FOR_THE_SCRIPT}
        stored = draft.pickled("model", (model, args, kwargs, others), TorchPickler())
        return draft.render("check", stored=stored, arguments=arguments, **facts)


def _export(
    draft: ScriptDraft, module: torch.nn.Module, example: Call, recipe: Recipe
) -> dict[str, Any]:
    model: Any = module
    if is_function := isinstance(module, FunctionModule):
        owned = [*module.named_children(), *module.named_parameters(recurse=False)]
        model = module.forward, dict(owned)
    failing = tuple(torch.tensor(array) for array in recipe.inputs)
    parameters = parameter_names(recipe.keywords["input_names"])
    return {
        "stored": draft.pickled("model", (model, tuple(example.tensors), failing), TorchPickler()),
        "is_function": is_function,
        "parameters": ", ".join(parameters),
        "has_other_parameters": list(map(_as_declared, parameters_of(module))) != parameters,
        "keywords": {name: x for name, x in recipe.keywords.items() if x not in (None, {})},
    }


def _as_declared(parameter: inspect.Parameter) -> str:
    return str(parameter.replace(annotation=parameter.empty, default=parameter.empty))


def _tools(draft: ScriptDraft) -> Iterator[str]:
    """The keywords for the exporter, the passes and the backend."""
    exporter = draft.options.exporter
    if isinstance(exporter, str) and exporter in BUILT_IN_EXPORTERS:
        yield f"exporter={exporter!r}"
    else:
        found = load_named("exporter", exporter, {}) if isinstance(exporter, str) else exporter
        yield f"exporter={draft.variable('exporter', exporter, found)}"
    if passes := draft.passes():
        yield f"passes=[{', '.join(passes)}]"
    yield f"backend={draft.own_backend() or repr(draft.options.backend)}"


@contextlib.contextmanager
def _shipped_models_by_value() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(_SHIPPED_MODELS):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
