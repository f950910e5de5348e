"""Eager's way through `steps`, with the caller's `feedback` between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxconform.core.compare import Output, agree
from onnxconform.core.errors import UsageError
from onnxconform.core.frames import with_origin
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.pytorch.arguments import tensors_like
from onnxconform.pytorch.arrays import to_numpy
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.outputs import flat_outputs, output_leaves
from onnxconform.pytorch.replaying import Recorder, Recording
from onnxconform.pytorch.running import returned_by
from onnxconform.pytorch.state import seed_from
from onnxconform.pytorch.tree import cloned
from onnxconform.verifier.comparators import note_once
from onnxconform.verifier.steps import Carried, Feedback, LaterStep, Rollout, changes_from

_UNFOLLOWED = "feedback computes outside torch, and both sides go on with eager's values from there"


@dataclass(frozen=True)
class EagerSteps:
    eager: Eager
    steps: int
    feedback: Feedback | None

    def __call__(self, start: Sample, notes: list[str]) -> Iterator[Sample]:
        rollout, model = Rollout(start.inputs), _OneModel(self.eager)
        inputs, label = start.inputs, f"step 1 from {start.label}"
        returned, outputs = model.call(inputs, label)
        for number in range(2, self.steps + 1):
            if model.has_changed:
                rollout.changing_calls[number - 1] = dict(inputs)
            seed_from(f"feedback {number}")  # Each eager run leaves the same random state.
            following = f"step {number} from {start.label}"
            new, recording, has_escapes = self._fed_back(inputs, returned, label, following)
            is_faithful = _gives(recording, inputs, outputs, new)
            if has_escapes or not is_faithful:
                note_once(notes, _UNFOLLOWED, f"first after {label}")
            rollout.carries.append(recording if is_faithful else _Always(new))
            inputs, label = LaterStep(new, rollout, number), following
            returned, outputs = model.call(inputs, label)
            yield Sample(label, inputs, outputs)

    def _fed_back(
        self, inputs: NamedValues, returned: Any, label: str, following: str
    ) -> tuple[NamedValues, Recording, bool]:
        eager, recorder = self.eager, Recorder()
        # It gets copies, so that only what it returns changes.
        kept, shown = eager.copies.arguments(inputs), eager.copies.arguments(inputs)
        for call in (kept, shown):
            for name, tensor in zip(eager.input_names, call.tensors, strict=True):
                recorder.follow(name, tensor)
        leaves: list[Any] = [leaf.value for leaf in output_leaves(returned)]
        for position, index in enumerate(eager.compared_outputs or range(len(leaves))):
            if index < len(leaves) and torch.is_tensor(leaves[index]):
                recorder.follow(position, leaves[index])
        with torch.no_grad(), recorder:
            changes = changes_from(self.feedback, shown.by_name, returned, label)
        arguments = kept.by_name | changes
        tensors = tensors_like(eager.example, arguments, following, are_by_name=True)
        named = dict(zip(eager.input_names, tensors, strict=True))
        new = {name: np.copy(to_numpy(tensor)) for name, tensor in named.items()}
        return new, recorder.recording(named), recorder.has_escapes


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
            raise UsageError(f"the model itself raises on {label}: {with_origin(error)}") from error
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


@dataclass(frozen=True)
class _Always:
    inputs: NamedValues

    def __call__(self, inputs: NamedValues, outputs: object) -> Carried:
        return Carried(self.inputs)


def _gives(
    recording: Recording, inputs: NamedValues, outputs: Sequence[Output], new: NamedValues
) -> bool:
    """Whether it repeats the call. It has missed any write through NumPy or an older view."""
    replayed = recording(inputs, [output.value for output in outputs]).inputs
    return agree(list(new.values()), list(replayed.values()))
