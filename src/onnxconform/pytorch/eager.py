"""Eager PyTorch as the reference. Every use is of a fresh copy, so that none changes another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.frames import with_origin
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame
from onnxconform.pytorch.annotations import checking_labels, collecting_extra_outputs
from onnxconform.pytorch.arrays import from_numpy, to_numpy
from onnxconform.pytorch.call import Call, is_scripted
from onnxconform.pytorch.copying import Conversion, private_copy
from onnxconform.pytorch.outputs import flat_outputs
from onnxconform.pytorch.shared_state import SharedState
from onnxconform.pytorch.state import default_dtype, seed_from, without_fast_paths
from onnxconform.pytorch.tracing import SubmoduleTracer
from onnxconform.pytorch.watching import FirstOfTies, Irregularities, SizeLimits, Watcher
from onnxconform.pytorch.wrapping import FunctionModule
from onnxconform.verifier.references import Doubt, Nudge, Reference
from onnxconform.verifier.trace import Trace
from onnxconform.verifier.workspace import Activity

_OTHER_SEEDS = range(1, 9)
_ADVICE = (
    "eager gives other outputs each time it runs, so nothing can be compared with it; "
    "leave training=False so that dropout is off, and pass random numbers in as inputs"
)


def as_module(model: Any, state_dict: Mapping[str, Any] | None = None) -> Any:
    """A module or a scripted function, which is the caller's own unless weights were loaded."""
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


class Eager(Reference):
    name = "eager"
    activity = Activity("the eager run", Blame.MODEL)

    def __init__(
        self, model: Any, example: Call, input_names: Sequence[str], *, training: bool
    ) -> None:
        """`input_names` has one for each tensor of the example."""
        self.example = example
        self.input_names = list(input_names)
        self.compared_outputs: Sequence[int] | None = None
        """Their positions, in the order of the graph's; None for all."""
        self._model = model
        self._training = training
        self._shared = SharedState((model, example.args, example.kwargs))

    def inputs_of(self, tensors: Sequence[torch.Tensor]) -> NamedValues:
        return _Tensors(dict(zip(self.input_names, tensors, strict=True)))

    def given_sample(self, label: str, tensors: Sequence[torch.Tensor]) -> Sample:
        """A sample of the caller's own, so it is the caller's mistake if the model rejects it."""
        inputs = self.inputs_of(tensors)
        try:
            return Sample(label, inputs, self.run(inputs))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the model itself raises on {label}: {with_origin(error)}") from error

    def run(self, inputs: NamedValues) -> list[Output]:
        return self._run(inputs)

    def run_again(self, inputs: NamedValues, seed: int) -> list[Output]:
        return self._run(inputs, seed=seed)

    def run_in_float64(self, inputs: NamedValues) -> list[Output]:
        with default_dtype(torch.float64):
            return self._run(inputs, convert=_widened)

    def run_nudged(self, inputs: NamedValues, nudge: Nudge) -> list[Output]:
        def nudged(x: torch.Tensor) -> torch.Tensor:
            movable = (x.is_floating_point() or x.is_complex()) and x.layout == torch.strided
            return from_numpy(nudge(to_numpy(x)), x) if movable else x

        return self._run(inputs, convert=nudged)

    def run_with_ties_by_index(self, inputs: NamedValues) -> list[Output] | None:
        watcher = FirstOfTies()
        try:
            outputs = self._run(inputs, watcher=watcher)
        except Exception:  # Nothing is excused then, so the mismatch is reported.
            return None
        return outputs if watcher.used else None

    def irregularities(self, inputs: NamedValues) -> set[str]:
        self._run(inputs, watcher=(watcher := Irregularities()))
        return watcher.seen

    def size_limits(self, inputs: NamedValues, notes: list[str]) -> set[tuple[int, int]]:
        watcher = SizeLimits()
        try:
            self._run(inputs, watcher=watcher)
        except Exception as error:
            problem = headline(describe(error))
            notes.append(f"the model's tests of sizes could not all be watched: {problem}")
        return watcher.seen

    def trace(self, inputs: NamedValues) -> Trace | None:
        if is_scripted(self._model):
            return None
        with self.copy(inputs) as (model, call):
            tracer = SubmoduleTracer(model)
            self._call(model, call, watcher=tracer)
        return tracer.trace if tracer.saw_a_submodule else None

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        if self.repeats(sample, _OTHER_SEEDS):
            return None
        return Doubt(Blame.MODEL, "eager, run again on the same input: other outputs", _ADVICE)

    @contextlib.contextmanager
    def copy(
        self, inputs: NamedValues | None = None, convert: Conversion | None = None
    ) -> Iterator[tuple[Any, Call]]:
        """The model and its arguments, to be used up in the block.

        With `inputs`, each is a tensor of its own, even where the caller passed one twice.
        """
        example = self.example
        original = (self._model, example.args, example.kwargs)
        model, args, kwargs = private_copy(original, convert, self._shared)
        if isinstance(model, torch.nn.Module):
            _set_mode(model, self._training)
        call = Call(args, kwargs, example.names)
        if inputs is not None:
            tensors = self._own_tensors(inputs)
            call = call.with_tensors(map(convert, tensors) if convert else tensors)
        try:
            yield model, call
        finally:
            self._shared.restore()

    def initialize_lazy_buffers(self) -> None:
        """An exporter needs their sizes, which the first call settles. It updates no statistics."""
        if any(map(torch.nn.parameter.is_lazy, getattr(self._model, "buffers", tuple)())):
            with self.copy(self.inputs_of(self.example.tensors)) as (model, call):
                self._call(model.eval(), call)
            self._model = model

    def _run(
        self,
        inputs: NamedValues,
        *,
        seed: int = 0,
        convert: Conversion | None = None,
        watcher: Watcher | None = None,
    ) -> list[Output]:
        with self.copy(inputs, convert) as (model, call):
            outputs = self._call(model, call, seed, watcher)
        if self.compared_outputs is None:
            return outputs
        return [outputs[position] for position in self.compared_outputs]

    @staticmethod
    def _call(
        model: Any, call: Call, seed: int = 0, watcher: Watcher | None = None
    ) -> list[Output]:
        seed_from(f"eager {seed}")
        with (
            watcher or contextlib.nullcontext(),
            torch.no_grad(),
            without_fast_paths(),
            checking_labels(),
            collecting_extra_outputs() as extras,
        ):
            return flat_outputs(model(*call.args, **call.kwargs), extras)

    def _own_tensors(self, inputs: NamedValues) -> list[torch.Tensor]:
        if isinstance(inputs, _Tensors):
            return [tensor.detach().clone() for tensor in inputs.tensors.values()]
        pairs = zip(self.input_names, self.example.tensors, strict=True)
        return [from_numpy(np.copy(inputs[name]), like) for name, like in pairs]


class _Tensors(Mapping[str, Array]):
    """The caller's tensors, seen as arrays. Eager gets them back with their class and device."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return to_numpy(self.tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.double()
    return tensor.to(torch.complex128) if tensor.dtype == torch.complex64 else tensor


def _set_mode(model: torch.nn.Module, training: bool) -> None:
    try:
        model.train(training)
    except NotImplementedError:  # The module of an exported program has its mode traced in.
        return
