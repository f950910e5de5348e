"""Eager's way through `steps`. The caller's `feedback` is recorded, so that any side can use it.

The caller's `feedback` is called only once a step, since it may draw from an iterator or keep a
list. Each side's next inputs come from replaying that one call on its own values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxconform.core.compare import Output, agree
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.steps import (
    Carried,
    Carry,
    Feedback,
    FirstStep,
    LaterStep,
    Rollout,
    changes_from,
    step_label,
)
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.calls.arguments import tensors_like
from onnxconform.pytorch.calls.outputs import flat_outputs, from_numpy, output_leaves, to_numpy
from onnxconform.pytorch.calls.tree import cloned, tensors_in, with_tensors
from onnxconform.pytorch.eager import Eager, rejection
from onnxconform.pytorch.modes.watcher import Watcher
from onnxconform.pytorch.state.copies import returned_by
from onnxconform.pytorch.state.process import reseed

_UNFOLLOWED = "feedback computes outside torch, and both sides go on with eager's values from there"
_ESCAPES = frozenset({"numpy", "__array__", "item", "tolist", "__float__"})
_PLACEHOLDER = torch.empty(0)


class _Link(NamedTuple):
    carry: Carry
    is_whole: bool
    """Whether it does with a side's own values all that `feedback` did with eager's."""


@dataclass(frozen=True)
class EagerSteps:
    eager: Eager
    steps: int
    feedback: Feedback | None
    is_streamed: bool = False
    _links: dict[str, _Link] = field(default_factory=dict)
    """By the label of the step that each leads to, since a check may take the steps again."""

    def __call__(self, start: Sample, notes: list[str]) -> Iterator[Sample]:
        rollout, model = Rollout(start.inputs), _OneModel(self.eager)
        inputs = start.inputs.right if isinstance(start.inputs, FirstStep) else start.inputs
        label = step_label(1, start)
        returned, outputs = model.call(inputs, label)
        for number in range(2, self.steps + 1):
            if model.has_changed:
                rollout.changing_calls[number - 1] = dict(inputs)
            following, values = step_label(number, start), [o.value for o in outputs]
            link = self._links.get(following)
            link = link or self._link(inputs, returned, values, label, following)
            if not self.is_streamed:
                self._links[following] = link
            if not link.is_whole and _UNFOLLOWED not in notes:
                notes.append(_UNFOLLOWED)
            rollout.carries.append(link.carry)
            inputs, label = LaterStep(link.carry(inputs, values).inputs, rollout, number), following
            returned, outputs = model.call(inputs, label)
            yield Sample(label, inputs, outputs)

    def _link(
        self, inputs: NamedValues, returned: Any, outputs: list[Array], label: str, following: str
    ) -> _Link:
        reseed(following)  # Each eager run leaves the same random state.
        eager, recorder = self.eager, _FeedbackRecorder()
        # It gets copies, so that only what it returns changes.
        kept, shown = eager.copies.arguments(inputs), eager.copies.arguments(inputs)
        for call in (kept, shown):
            for name, tensor in zip(eager.input_names, call.tensors, strict=True):
                recorder.follow(name, tensor)
        leaves: list[Any] = [leaf.value for leaf in output_leaves(returned)]
        for position, index in enumerate(eager.selection.order or range(len(leaves))):
            if isinstance(index, int) and index < len(leaves) and torch.is_tensor(leaves[index]):
                recorder.follow(position, leaves[index])
        with torch.no_grad(), recorder:
            changes = changes_from(self.feedback, shown.by_name, returned, label)
        arguments = kept.by_name | changes
        tensors = tensors_like(eager.example, arguments, following, are_by_name=True)
        named = dict(zip(eager.input_names, tensors, strict=True))
        new = {name: np.copy(to_numpy(tensor)) for name, tensor in named.items()}
        recording = recorder.recording(named)
        # A recording misses any write through NumPy, or through a view that is older than it.
        if agree(list(new.values()), list(recording(inputs, outputs).inputs.values())):
            return _Link(recording, not recorder.has_escapes)
        return _Link(lambda *_: Carried(new), is_whole=False)


class _OneModel:
    """A copy of the model that keeps what its calls leave in it."""

    def __init__(self, eager: Eager) -> None:
        self._eager = eager
        self._changed: Any = None

    @property
    def has_changed(self) -> bool:
        return self._changed is not None

    def call(self, inputs: NamedValues, label: str) -> tuple[Any, list[Output]]:
        """What it returns, and the compared outputs; neither shares memory with anything else."""
        try:
            returned, extras = self._returned(dict(inputs))
        except Exception as error:
            raise rejection(label, error) from error
        outputs = self._eager.compared(flat_outputs(returned, extras))
        return cloned(returned), [dataclasses.replace(o, value=np.copy(o.value)) for o in outputs]

    def _returned(self, inputs: NamedValues) -> tuple[Any, dict[str, torch.Tensor]]:
        copies = self._eager.copies
        if self.has_changed:
            try:
                return returned_by(self._changed, copies.arguments(inputs))
            finally:
                copies.restore_shared_state()
        with copies.lent(inputs) as loan:
            result = returned_by(loan.model, loan.call)
        self._changed = loan.model if loan.changed else None
        return result


@dataclass(frozen=True, eq=False)
class _Operand:
    """An input by its name, or an output by its position."""

    key: str | int
    like: torch.Tensor


@dataclass(frozen=True, eq=False)
class _Constant:
    """It is the same for every side: a tensor from elsewhere, or an integer or boolean one."""

    value: torch.Tensor


class _Computed:
    pass


_Value = _Operand | _Constant | _Computed


@dataclass(frozen=True)
class _Operation:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    """With placeholders for the operands."""
    operands: list[_Value]
    results: list[_Value]
    generator: torch.Generator
    random_state: torch.Tensor


class _FeedbackRecorder(Watcher):
    """Follows the floating-point tensors that it is given through the calls in its context."""

    def __init__(self) -> None:
        super().__init__()
        self.has_escapes = False
        """Whether values were taken out of torch, where they cannot be followed."""
        self._followed: dict[int, tuple[torch.Tensor, _Value]] = {}
        self._operations: list[_Operation] = []
        self._choices: dict[int, Array] = {}

    def follow(self, key: str | int, tensor: torch.Tensor) -> None:
        if _is_state(tensor):
            self._followed[id(tensor)] = tensor, _Operand(key, tensor.new_empty(0))
        elif isinstance(key, int):
            self._choices[key] = np.copy(to_numpy(tensor))

    def recording(self, results: Mapping[str, torch.Tensor]) -> _Recording:
        values = {name: self._value_of(tensor) for name, tensor in results.items()}
        return _Recording(self._operations, values, self._choices)

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        if not any(id(tensor) in self._followed for tensor in tensors):
            return func(*args, **kwargs)
        self.has_escapes |= name in _ESCAPES
        operands, versions = list(map(self._value_of, tensors)), [x._version for x in tensors]
        generator = kwargs.get("generator") or torch.default_generator
        random_state = generator.get_state()
        result = func(*args, **kwargs)
        for tensor, operand, version in zip(tensors, operands, versions, strict=True):
            if tensor._version != version and _is_state(tensor):
                self._followed[id(tensor)] = tensor, operand
        results = list(map(self._new_value, tensors_in(result)))
        if results or name == "__setitem__":
            arguments = with_tensors((args, kwargs), [_PLACEHOLDER] * len(tensors))
            self._operations.append(
                _Operation(func, arguments, operands, results, generator, random_state)
            )
        return result

    def _value_of(self, tensor: torch.Tensor) -> _Value:
        if followed := self._followed.get(id(tensor)):
            return followed[1]
        is_weight = isinstance(tensor, torch.nn.Parameter)
        return _Constant(tensor if is_weight else tensor.detach().clone())

    def _new_value(self, tensor: torch.Tensor) -> _Value:
        if _is_state(tensor):
            self._followed[id(tensor)] = tensor, _Computed()
        return self._value_of(tensor)


@dataclass(frozen=True)
class _Recording:
    """A `Carry`. It keeps no followed tensor, so a long rollout does not keep all its states."""

    operations: Sequence[_Operation]
    results: Mapping[str, _Value]
    choices: Mapping[int, Array]
    """The outputs that are integers or booleans."""

    def __call__(self, inputs: NamedValues, outputs: Sequence[Array]) -> Carried:
        tensors: dict[_Value, torch.Tensor] = {}

        def tensor_of(value: _Value) -> torch.Tensor:
            if value in tensors:
                return tensors[value]
            if isinstance(value, _Operand):
                array = inputs[value.key] if isinstance(value.key, str) else outputs[value.key]
                return tensors.setdefault(value, from_numpy(np.copy(array), value.like))
            assert isinstance(value, _Constant)
            is_weight = isinstance(value.value, torch.nn.Parameter)
            return tensors.setdefault(value, value.value if is_weight else value.value.clone())

        differs = not all(np.array_equal(outputs[n], chosen) for n, chosen in self.choices.items())
        for operation in self.operations:
            computed = _replayed(operation, list(map(tensor_of, operation.operands)))
            for value, tensor in zip(operation.results, computed, strict=True):
                if isinstance(value, _Constant):
                    differs |= not torch.equal(tensor, value.value)
                else:
                    tensors[value] = tensor
        arrays = {name: to_numpy(tensor_of(value)) for name, value in self.results.items()}
        return Carried(arrays, differs)


def _replayed(operation: _Operation, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    args, kwargs = with_tensors(operation.arguments, operands)
    random_state = operation.generator.get_state()
    operation.generator.set_state(operation.random_state)
    try:
        with torch.no_grad():
            return tensors_in(operation.function(*args, **kwargs))
    finally:
        operation.generator.set_state(random_state)


def _is_state(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
