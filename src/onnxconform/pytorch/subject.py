"""The model under test. Every use is of a fresh copy, so that no use changes another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from onnxconform.core.compare import Output, agree
from onnxconform.core.errors import UsageError, describe
from onnxconform.pytorch.annotations import checking_labels, collecting_extra_outputs
from onnxconform.pytorch.call import Call, is_scripted
from onnxconform.pytorch.copying import Conversion, private_copy
from onnxconform.pytorch.outputs import flat_outputs
from onnxconform.pytorch.state import seed_from, without_fast_paths
from onnxconform.pytorch.wrapping import FlatModule, FunctionModule

Tensors = Sequence[torch.Tensor]


def as_module(model: Any, state_dict: Mapping[str, Any] | None = None) -> Any:
    """A module or a scripted function, which is the caller's own unless weights were loaded."""
    if isinstance(model, type) or not callable(model):
        raise UsageError(f"the model must be a module or a function, not {model!r}")
    if not isinstance(model, torch.nn.Module) and not is_scripted(model):
        model = FunctionModule(model)
    if state_dict is not None:
        model = private_copy(model)
        try:
            model.load_state_dict(state_dict)
        except Exception as error:
            raise UsageError(f"state_dict does not fit the model: {describe(error)}") from error
    if any(map(torch.nn.parameter.is_lazy, getattr(model, "parameters", tuple)())):
        raise UsageError("the model has lazy parameters without values yet; call it once first")
    return model


class Subject:
    def __init__(self, model: Any, example: Call, *, training: bool) -> None:
        self.example = example
        self._model = model
        self._training = training

    def run(self, tensors: Tensors, convert: Conversion | None = None) -> list[Output]:
        """Eager's outputs, with `convert` applied to the inputs and weights first."""
        return self.run_copy(*self.copy(tensors, convert))

    def repeats(self, tensors: Tensors, outputs: Sequence[Output], seeds: Iterable[int]) -> bool:
        """Whether eager gives these outputs again from each of these seeds; `run` uses 0."""
        runs = (self.run_copy(*self.copy(tensors), seed) for seed in seeds)
        return all(agree([o.value for o in outputs], [o.value for o in run]) for run in runs)

    @staticmethod
    def run_copy(model: Any, call: Call, seed: int = 0) -> list[Output]:
        seed_from(f"eager {seed}")
        with (
            torch.no_grad(),
            without_fast_paths(),
            checking_labels(),
            collecting_extra_outputs() as extras,
        ):
            return flat_outputs(model(*call.args, **call.kwargs), extras)

    def copy(self, tensors: Tensors, convert: Conversion | None = None) -> tuple[Any, Call]:
        """Each input is a tensor of its own, even where the caller passed one twice."""
        model, call = self._copy(convert)
        inputs = (tensor.detach().clone() for tensor in tensors)
        return model, call.with_tensors(map(convert, inputs) if convert else inputs)

    def flat_copy(self, input_names: Sequence[str]) -> tuple[torch.nn.Module, Call]:
        model, call = self.copy(self.example.tensors)
        flat = FlatModule.around(model, call, input_names)
        return flat, Call(tuple(call.tensors), {}, tuple(input_names))

    def faithful_copy(self) -> tuple[Any, Call]:
        """The model and its arguments as the caller gave them."""
        return self._copy(None)

    def _copy(self, convert: Conversion | None) -> tuple[Any, Call]:
        example = self.example
        model, args, kwargs = private_copy((self._model, example.args, example.kwargs), convert)
        if isinstance(model, torch.nn.Module):
            _set_mode(model, self._training)
        return model, Call(args, kwargs, example.names)


def _set_mode(model: torch.nn.Module, training: bool) -> None:
    try:
        model.train(training)
    except NotImplementedError:  # The module of an exported program has its mode traced in.
        return
