"""Calling copies of a model, so that no call changes the original or a later call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from onnxconform.core import device
from onnxconform.core.compare import Output
from onnxconform.core.sample import NamedValues, earlier_calls
from onnxconform.core.tolerance import Array
from onnxconform.pytorch import gpu_guard
from onnxconform.pytorch.annotations import checking_labels, collecting_extra_outputs
from onnxconform.pytorch.arrays import from_numpy, to_numpy
from onnxconform.pytorch.call import Call
from onnxconform.pytorch.copying import Conversion, private_copy
from onnxconform.pytorch.outputs import flat_outputs
from onnxconform.pytorch.reachability import tensor_bytes
from onnxconform.pytorch.shared_state import SharedState
from onnxconform.pytorch.snapshot import Snapshot
from onnxconform.pytorch.state import fast_paths, reseed

# A larger copy is not kept between calls, so that it is not in memory beside the exporter's.
_LARGEST_KEPT = 1 << 30


class Tensors(Mapping[str, Array]):
    """The caller's tensors, seen as arrays. Eager gets them back with their class and device."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return to_numpy(self.tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


@dataclass
class Loan:
    """A copy of the model that is lent for one call."""

    model: Any
    call: Call
    changed: list[str] = field(default_factory=list)
    """Once it is given back, what the call changed."""


class Copies:
    """Copying takes longer than a small model's call, so one that is unchanged is used again."""

    def __init__(
        self, model: Any, example: Call, input_names: Sequence[str], *, training: bool
    ) -> None:
        self.model = model
        self._example = example
        self._inputs = dict(zip(input_names, example.tensors, strict=True))
        self._training = training
        self._shared = SharedState((model, example.args, example.kwargs))
        self._spare: tuple[Any, Call, Snapshot, Snapshot] | None = None
        self._keeps_a_spare = tensor_bytes(model) <= _LARGEST_KEPT

    @contextlib.contextmanager
    def fresh(
        self, inputs: NamedValues | None = None, convert: Conversion | None = None
    ) -> Iterator[tuple[Any, Call]]:
        """The model and its arguments, to be used up in the block.

        With `inputs`, each is a tensor of its own, even where the caller passed one twice.
        """
        model, call = self._copy(convert)
        try:
            for earlier in () if inputs is None else earlier_calls(inputs):
                call_model(model, self.arguments(earlier, convert))
            yield model, call if inputs is None else self._with_inputs(call, inputs, convert)
        finally:
            self._shared.restore()

    @contextlib.contextmanager
    def lent(self, inputs: NamedValues, convert: Conversion | None = None) -> Iterator[Loan]:
        """Like `fresh`, for a block that does nothing to the model but call it."""
        if convert or earlier_calls(inputs):
            with self.fresh(inputs, convert) as (model, call):
                yield Loan(model, call)
            return
        spare, self._spare = self._spare, None
        if spare is None:
            model, call = self._copy()
            others = [x for x in (*call.args, *call.kwargs.values()) if not torch.is_tensor(x)]
            call = call.with_tensors(self._inputs.values())  # Only their places are needed.
            spare = model, call, Snapshot(model), Snapshot(others)
        model, call, of_model, of_arguments = spare
        loan = Loan(model, self._with_inputs(call, inputs))
        try:
            yield loan
        finally:
            loan.changed = of_model.changes()
            if not loan.changed and not of_arguments.changes() and self._keeps_a_spare:
                self._spare = spare
            if self._shared.restore():
                loan.changed.append("a variable outside the model")

    def arguments(self, inputs: NamedValues, convert: Conversion | None = None) -> Call:
        """For a further call of a copy, since the first may have changed its own."""
        example = self._example
        args, kwargs = private_copy((example.args, example.kwargs), convert, self._shared)
        return self._with_inputs(Call(args, kwargs, example.names), inputs, convert)

    def restore_shared_state(self) -> None:
        self._shared.restore()

    def replace_model(self, model: Any) -> None:
        self.model, self._spare = model, None

    def _copy(self, convert: Conversion | None = None) -> tuple[Any, Call]:
        original = (self.model, self._example.args, self._example.kwargs)
        model, args, kwargs = private_copy(original, convert, self._shared)
        if isinstance(model, torch.nn.Module):
            # The module of an exported program has its mode traced in.
            with contextlib.suppress(NotImplementedError):
                model.train(self._training)
        return model, Call(args, kwargs, self._example.names)

    def _with_inputs(
        self, call: Call, inputs: NamedValues, convert: Conversion | None = None
    ) -> Call:
        if isinstance(inputs, Tensors):
            tensors = [tensor.detach().clone() for tensor in inputs.tensors.values()]
        else:
            tensors = [from_numpy(np.copy(inputs[n]), like) for n, like in self._inputs.items()]
        return call.with_tensors(map(convert, tensors) if convert else tensors)


def returned_by(
    model: Any, call: Call, seed: int = 0, watchers: Sequence[Any] = ()
) -> tuple[Any, dict[str, torch.Tensor]]:
    """What the model returns, and the outputs that `as_output` adds."""
    reseed(f"eager {seed}")
    with (
        torch.no_grad(),
        fast_paths(False),
        checking_labels(),
        collecting_extra_outputs() as extras,
        contextlib.ExitStack() as stack,
    ):
        for watcher in (*([gpu_guard.GpuGuard()] if gpu_guard.uses_a_gpu() else ()), *watchers):
            stack.enter_context(watcher)
        try:
            return model(*call.args, **call.kwargs), extras
        except torch.AcceleratorError:
            device.has_failed = True
            raise


def call_model(model: Any, call: Call, seed: int = 0, watchers: Sequence[Any] = ()) -> list[Output]:
    return flat_outputs(*returned_by(model, call, seed, watchers))
