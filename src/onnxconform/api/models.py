"""What `check` and `verify` have in common: a PyTorch model as the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from onnxconform.api.keywords import Options
from onnxconform.core.loading import name_of
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.execution.pickling import Pickler
from onnxconform.execution.task import CaseTask
from onnxconform.pytorch.arguments import tensors_like
from onnxconform.pytorch.call import Call
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.pickling import pickler_for
from onnxconform.pytorch.reachability import holds_state
from onnxconform.pytorch.state import as_for_a_check


@dataclass(frozen=True)
class ModelTask(CaseTask):
    model: Any
    args: Any
    kwargs: Any
    options: Options

    @property
    def name(self) -> str:
        return name_of(self.model).rpartition(":")[2]

    def process_state(self) -> contextlib.AbstractContextManager[object]:
        return as_for_a_check()

    def pickler(self) -> Pickler:
        return pickler_for(self.model)

    def further_samples(self, eager: Eager) -> list[Sample]:
        samples = []
        for number, args in enumerate(self.options.test_with_inputs):
            label = f"test_with_inputs[{number}]"
            samples.append(eager.given_sample(label, tensors_like(eager.example, args, label)))
        return samples


def reading_arguments(eager: Eager) -> Callable[[Any, str], NamedValues]:
    """A function from arguments like the example's, and their label, to a sample's inputs."""
    return lambda args, label: eager.inputs_of(tensors_like(eager.example, args, label))


def notes_on_hidden_tensors(call: Call, where: str) -> list[str]:
    """Arguments that the caller may take for inputs, though they are not."""
    return [
        f"{leaf.path} is a {type(leaf.value).__name__}, whose values are fixed in {where}; "
        "to have them as inputs, pass tensors, or register its type as a pytree"
        for leaf in call.leaves
        if not torch.is_tensor(leaf.value) and not callable(leaf.value)
        if holds_state(leaf.value)
    ]
