"""Making and calling copies of a model, so that no call changes the original.

`copy.deepcopy` is not enough: it refuses tensors that have a gradient history, as those of
`weight_norm` do, and it shares functions, so a lambda in the copy would still use the original.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer

from onnxconform.core import machine
from onnxconform.core.compare import Output
from onnxconform.core.draws import offsets_in
from onnxconform.core.introspection import globals_read
from onnxconform.core.sample import NamedValues, earlier_calls
from onnxconform.core.tolerance import Array
from onnxconform.graph.storage import is_heavy
from onnxconform.pytorch.annotations import checking_labels, collecting_extra_outputs
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.calls.outputs import flat_outputs, from_numpy, to_numpy
from onnxconform.pytorch.modes import gpu_guard
from onnxconform.pytorch.modes.draws import SharedDraws
from onnxconform.pytorch.modes.watcher import call_watched
from onnxconform.pytorch.reachability import (
    COLLECTIONS,
    STATE,
    reachable,
    stateful_slots,
    tensor_bytes,
)
from onnxconform.pytorch.state.process import fast_paths, reseed
from onnxconform.pytorch.state.shared import SharedState
from onnxconform.pytorch.state.snapshot import Snapshot
from onnxconform.pytorch.state.weight_file import Clones, WeightFile

T = TypeVar("T")
Conversion = Callable[[torch.Tensor], torch.Tensor]
_TRANSPARENT = (dict, *COLLECTIONS, types.MethodType, functools.partial, *STATE)
# A copy that takes more memory is not kept between calls, since the exporter needs one too.
_LARGEST_KEPT = 1 << 30


def private_copy(
    original: T,
    convert: Conversion | None = None,
    shared: SharedState | None = None,
    weights: Mapping[int, torch.Tensor] | None = None,
) -> T:
    """A deep copy but for what is `shared`, with `convert` applied to each of its tensors.

    `weights` are copies that exist already, by the id of their original.
    """
    memo: dict[int, Any] = {**(shared.holders if shared else {}), **(weights or {})}
    holders = []
    opaque = []
    for value in reachable(original):
        if isinstance(value, torch.nn.Parameter) and value.is_leaf and vars(value):
            holders.append((copy.deepcopy(value, memo), vars(value)))  # deepcopy drops those.
        elif id(value) in memo:
            continue
        elif isinstance(value, UninitializedBuffer):
            memo[id(value)] = _lazy_like(value)
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
            holders.append((memo[id(value)], vars(value)))
        elif type(value) is object:  # A sentinel, which is nothing but its identity.
            memo[id(value)] = value
        elif type(value) in (OrderedDict, set) and not value:
            memo[id(value)] = type(value)()  # A module has a dozen, and deepcopy is slow on them.
        elif isinstance(value, _TRANSPARENT):
            continue
        elif slots := shared.slots_to_copy(value) if shared else stateful_slots(value):
            # Made empty and filled later, since what it holds may lead back to it.
            memo[id(value)] = _shell(value, slots)
            holders.append((memo[id(value)], slots))
        else:
            opaque.append(value)
    for value in opaque:
        _copy_or_share(value, memo)
    copied = copy.deepcopy(original, memo)
    for holder, slots in holders:
        _fill(holder, copy.deepcopy(slots, memo))
    if convert is not None:
        for tensor in {id(v): v for v in memo.values() if isinstance(v, torch.Tensor)}.values():
            tensor.data = convert(tensor).detach()
    return copied


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.double()
    return tensor.to(torch.complex128) if tensor.dtype == torch.complex64 else tensor


def _lazy_like(buffer: Any) -> Any:
    """A lazy buffer has no values yet, and so refuses to be copied."""
    return type(buffer)(device=buffer.device, dtype=buffer.dtype)


def _copy_or_share(value: object, memo: dict[int, Any]) -> None:
    finished = len(memo)
    try:
        copy.deepcopy(value, memo)
    except Exception:  # A lock, a file, a scripted function: it holds no tensor, so share it.
        for key in list(memo)[finished:]:  # What was begun on the way is only half made.
            if key != id(memo):  # Under that key, deepcopy keeps the originals alive.
                del memo[key]
        memo[id(value)] = value


def _shell(holder: Any, slots: dict[str, Any]) -> Any:
    if not isinstance(holder, types.FunctionType):
        return copy.copy(holder)
    code = holder.__code__
    cells = zip(code.co_freevars, holder.__closure__ or (), strict=True)
    closure = tuple(types.CellType() if name in slots else cell for name, cell in cells)
    namespace = holder.__globals__
    if any(name in slots for name in globals_read(code)):
        namespace = dict(namespace)
    shell = types.FunctionType(code, namespace, holder.__name__, holder.__defaults__, closure)
    shell.__kwdefaults__ = holder.__kwdefaults__
    shell.__dict__.update(holder.__dict__)
    return shell


def _fill(shell: Any, slots: dict[str, Any]) -> None:
    if not isinstance(shell, types.FunctionType):
        vars(shell).update(slots)
        return
    cells = dict(zip(shell.__code__.co_freevars, shell.__closure__ or (), strict=True))
    for name, value in slots.items():
        if name in cells:
            cells[name].cell_contents = value
        elif name in ("__defaults__", "__kwdefaults__"):
            setattr(shell, name, value)
        else:
            shell.__globals__[name] = value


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


class _Spare(NamedTuple):
    model: Any
    call: Call
    weights: Clones
    of_model: Snapshot
    of_arguments: Snapshot


class Copies:
    """Copying takes longer than a small model's call, so one that is unchanged is used again."""

    def __init__(
        self, model: Any, example: Call, input_names: Sequence[str], *, training: bool
    ) -> None:
        self.model = model
        self._example = example
        self._inputs = dict(zip(input_names, example.tensors, strict=True))
        self._training = training
        self.draws = 0
        """Of the example. If it makes any, every call takes its draws from the tables."""
        self._shared = SharedState((model, example.args, example.kwargs))
        self._spare: _Spare | None = None
        self.size = tensor_bytes(model)
        self._files: dict[torch.dtype | None, WeightFile] = {}

    @contextlib.contextmanager
    def fresh(
        self, inputs: NamedValues | None = None, convert: Conversion | None = None
    ) -> Iterator[tuple[Any, Call]]:
        """The model and its arguments, to be used up in the block.

        With `inputs`, each is a tensor of its own, even where the caller passed one twice.
        """
        file = self._file(torch.float64 if convert is widened else None)
        model, call = self._copy(weights := file.clones(), convert)
        if self.draws:  # Or each export of a diagnosis would freeze another side of a coin.
            reseed("a fresh copy")
        try:
            for earlier in () if inputs is None else earlier_calls(inputs):
                call_model(model, self.arguments(earlier, convert))
            yield model, call if inputs is None else self._with_inputs(call, inputs, convert)
        finally:
            self._shared.restore()
            # An exporter's caches may hold on to them. With a spare, no call writes to them.
            if self._spare:
                weights.release()

    @contextlib.contextmanager
    def lent(self, inputs: NamedValues, convert: Conversion | None = None) -> Iterator[Loan]:
        """Like `fresh`, for a block that does nothing to the model but call it."""
        if convert or earlier_calls(inputs):
            with self.fresh(inputs, convert) as (model, call):
                yield Loan(model, call)
            return
        spare, self._spare = self._spare, None
        spare = spare or self._new_spare()
        loan = Loan(spare.model, self._with_inputs(spare.call, inputs))
        try:
            yield loan
        finally:
            loan.changed = spare.of_model.changes()
            is_affordable = self.size - self._file().size <= _LARGEST_KEPT
            if is_affordable and not loan.changed and not spare.of_arguments.changes():
                self._spare = spare
                spare.weights.release()
            if self._shared.restore():
                loan.changed.append("a variable outside the model")

    def arguments(self, inputs: NamedValues, convert: Conversion | None = None) -> Call:
        """For a further call of a copy, since the first may have changed its own."""
        example = self._example
        args, kwargs = private_copy((example.args, example.kwargs), convert, self._shared)
        return self._with_inputs(Call(args, kwargs, example.names), inputs, convert)

    @property
    def shared_state(self) -> list[object]:
        """It compares equal until a variable outside the model is written to."""
        return self._shared.stamps()

    def restore_shared_state(self) -> None:
        self._shared.restore()

    def replace_model(self, model: Any) -> None:
        self.model, self._spare, self._files = model, None, {}

    def _file(self, dtype: torch.dtype | None = None) -> WeightFile:
        """An empty one for a small model."""
        if dtype not in self._files:
            self._files[dtype] = WeightFile(self.model if is_heavy(self.size) else None, dtype)
        return self._files[dtype]

    def _new_spare(self) -> _Spare:
        model, call = self._copy(weights := self._file().clones())
        others = [x for x in (*call.args, *call.kwargs.values()) if not torch.is_tensor(x)]
        call = call.with_tensors(self._inputs.values())  # Only their places are needed.
        return _Spare(model, call, weights, Snapshot(model), Snapshot(others))

    def _copy(self, weights: Clones, convert: Conversion | None = None) -> tuple[Any, Call]:
        original = (self.model, self._example.args, self._example.kwargs)
        model, args, kwargs = private_copy(original, convert, self._shared, weights.by_id)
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
        call = call.with_tensors(map(convert, tensors) if convert else tensors)
        return replace(call, offsets=offsets_in(inputs, self.draws)) if self.draws else call


def returned_by(
    model: Any, call: Call, seed: int = 0, watchers: Sequence[Any] = ()
) -> tuple[Any, dict[str, torch.Tensor]]:
    """What the model returns, and the outputs that `as_output` adds."""
    reseed(f"eager {seed}")
    if call.offsets is not None:  # Below the others, which see only the model's own operators.
        watchers = [SharedDraws(call.offsets), *watchers]
    if gpu_guard.uses_a_gpu():
        watchers = [gpu_guard.GpuGuard(), *watchers]
    with (
        torch.no_grad(),
        fast_paths(False),
        checking_labels(),
        collecting_extra_outputs() as extras,
    ):
        try:
            return call_watched(model, call, watchers), extras
        except torch.AcceleratorError:
            machine.device_has_failed = True
            raise


def call_model(model: Any, call: Call, seed: int = 0, watchers: Sequence[Any] = ()) -> list[Output]:
    return flat_outputs(*returned_by(model, call, seed, watchers))
