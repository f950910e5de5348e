"""Modules that stand in for what exporters handle badly: functions and nested signatures."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxconform.core.errors import UsageError, describe
from onnxconform.pytorch.calls.arguments import Call, identifiers, is_scripted
from onnxconform.pytorch.calls.outputs import flat_tensors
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


class FlatModule(torch.nn.Module):
    """Takes one positional parameter per input tensor and returns a flat tuple."""

    def __init__(self, model: torch.nn.Module, example: Call) -> None:
        super().__init__()
        self.model = model
        self.example = example
        self.training = model.training

    @staticmethod
    def around(model: torch.nn.Module, example: Call, names: Sequence[str]) -> FlatModule:
        return _with_parameters(tuple(identifiers(names, taken=["self"])))(model, example)

    def call_with(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        call = self.example.with_tensors(tensors)
        return flat_tensors(self.model(*call.args, **call.kwargs))


@functools.lru_cache(maxsize=256)
def _with_parameters(names: tuple[str, ...]) -> type[FlatModule]:
    # Exporters read parameters off the code object, so `*args` and `__signature__` will not do.
    listed = "".join(f"{name}, " for name in names)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(f"def forward(self, {listed}): return self.call_with(({listed}))", namespace)
    return type("Flat", (FlatModule,), {"forward": namespace["forward"]})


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
