"""Modules that stand in for what exporters handle badly: functions and nested signatures."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxconform.core.errors import UsageError, describe
from onnxconform.pytorch.calls.arguments import Call, identifiers, is_scripted
from onnxconform.pytorch.calls.outputs import flat_tensors
from onnxconform.pytorch.facade import Facade
from onnxconform.pytorch.reachability import owned_state
from onnxconform.pytorch.state.copies import private_copy
from onnxconform.pytorch.state.shared import SharedState


class FunctionModule(torch.nn.Module):
    """A function as a module, which owns the modules and parameters that the function uses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        owned = list(owned_state(function))
        names = identifiers((name for name, _ in owned), taken=dir(self))
        for name, (_, state) in zip(names, owned, strict=True):
            setattr(self, name, state)


class FlatModule(Facade):
    """Takes one positional parameter per input tensor and returns a flat tuple."""

    def __init__(self, model: torch.nn.Module, example: Call) -> None:
        super().__init__(model)
        self._example_call = example


def flattened(model: torch.nn.Module, example: Call, names: Sequence[str]) -> FlatModule:
    kind = type(model)
    parameters = tuple(parameter_names(names))
    return _flat_class(kind.__module__, kind.__qualname__, parameters)(model, example)


def parameter_names(input_names: Sequence[str]) -> list[str]:
    return identifiers(input_names, taken=["self"])


@functools.lru_cache(maxsize=256)
def _flat_class(module: str, name: str, parameters: tuple[str, ...]) -> type[FlatModule]:
    """It is called what the model's class is, since exporters quote that."""
    # Exporters read parameters off the code object, so `*args` and `__signature__` will not do.
    listed = "".join(f"{each}, " for each in parameters)
    source = f"def forward(self, {listed}): return _forward(self, ({listed}))"
    made: dict[str, Any] = {}
    exec(source, globals(), made)
    members = {"forward": made["forward"], "__module__": module, "__qualname__": name}
    return type(name.rpartition(".")[2], (FlatModule,), members)


def _forward(self: FlatModule, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    call = self._example_call.with_tensors(tensors)
    model = self._model
    if (arguments := _for_the_interpreter(model, call)) is None:
        return flat_tensors(model(*call.args, **call.kwargs))
    with torch.fx.traceback.preserve_node_meta():
        return flat_tensors(torch.fx.Interpreter(model).run(*arguments))


def _for_the_interpreter(model: Any, call: Call) -> tuple[Any, ...] | None:
    """`torch.export` interprets a graph module, whose nodes then keep the modules they came from.

    None where that might differ from a call: it runs no hooks, and reads a dict by position.
    """
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if not is_exporting or not isinstance(model, torch.fx.GraphModule):
        return None
    hooks = (*model._forward_pre_hooks.values(), *model._forward_hooks.values())
    if not all(getattr(hook, "__module__", "").startswith("torch.export") for hook in hooks):
        return None
    if any(len(leaf.steps) > 1 for leaf in call.leaves):
        return None
    bound = inspect.signature(model.forward).bind(*call.args, **call.kwargs)
    return None if bound.kwargs else bound.args


def weight_names(model: Any) -> set[str]:
    """What an exporter may call the model's tensors, whether they are registered or not."""
    if not isinstance(model, torch.nn.Module):
        return set()
    return {
        f"{path}.{name}" if path else name
        for path, module in model.named_modules(remove_duplicate=False)
        for held in (module._parameters, module._buffers, vars(module))
        for name, value in held.items()
        if isinstance(value, torch.Tensor)
    }


def as_module(model: Any, state_dict: Mapping[str, Any] | None = None) -> Any:
    """A module or a scripted function, which is the caller's own unless weights were loaded."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, type) or not callable(model):
        raise UsageError(f"the model must be a module or a function, not {model!r}")
    if not isinstance(model, torch.nn.Module) and not is_scripted(model):
        model = FunctionModule(model)
    if state_dict is not None:
        model = private_copy(model, shared=SharedState(model))
        try:
            model.load_state_dict(state_dict)
        except Exception as error:
            raise UsageError(f"state_dict does not fit the model: {describe(error)}") from error
    if any(map(torch.nn.parameter.is_lazy, getattr(model, "parameters", tuple)())):
        raise UsageError("the model has lazy parameters without values yet; call it once first")
    return model
