"""Eager's way through `steps`, with the caller's `feedback` between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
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
    LaterStep,
    Rollout,
    changes_from,
    step_label,
)
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.arguments import tensors_like
from onnxconform.pytorch.arrays import to_numpy
from onnxconform.pytorch.eager import Eager, rejection
from onnxconform.pytorch.outputs import flat_outputs, output_leaves
from onnxconform.pytorch.replaying import Recorder
from onnxconform.pytorch.running import returned_by
from onnxconform.pytorch.state import reseed
from onnxconform.pytorch.tree import cloned

_UNFOLLOWED = "feedback computes outside torch, and both sides go on with eager's values from there"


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
        inputs, label = start.inputs, step_label(1, start)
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
        eager, recorder = self.eager, Recorder()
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
