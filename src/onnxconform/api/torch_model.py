"""What `check` and `verify` have in common: a PyTorch model as the reference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxconform.comparison.masks import Masking, by_leading_axes
from onnxconform.comparison.postprocess import Postprocess
from onnxconform.core.compare import Output
from onnxconform.core.loading import name_of
from onnxconform.core.naming import aliases, require_own_names
from onnxconform.core.result import about
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.isolation.streams import Stream
from onnxconform.isolation.supervisor import Requirements
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import Call, require_within_limits, tensors_like
from onnxconform.pytorch.calls.outputs import to_numpy
from onnxconform.pytorch.calls.tree import cloned, tensors_in, with_leaves, with_tensors
from onnxconform.pytorch.dynamic_shapes import of_program, spelled_out
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.pickling import pickler_for
from onnxconform.pytorch.reachability import holds_state
from onnxconform.pytorch.state.copies import returned_by
from onnxconform.pytorch.state.process import RandomState, may_seed, preserved_random_state
from onnxconform.pytorch.state.settings import TorchSettings
from onnxconform.pytorch.steps import EagerSteps
from onnxconform.verifier.inputs import Given

_FURTHER = "test_with_inputs"
_END = object()


@dataclass(frozen=True)
class TorchModel:
    """The caller's model, with its example and the options."""

    model: Any
    args: Any
    kwargs: Any
    options: Options

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: Any, options: Options) -> TorchModel:
        """This runs in the caller's process, with their tensors and their random state."""
        require_within_limits(args, kwargs)
        shapes, further = options.dynamic_shapes, options.test_with_inputs
        if isinstance(model, torch.export.ExportedProgram):
            # Its example and its dynamic axes serve, unless the caller gives others.
            if type(args) is tuple and not (args or kwargs) and model.example_inputs:
                args, kwargs = model.example_inputs
            if shapes is None and not options.dynamic_axes:
                shapes = of_program(model, Call.of(model.module(), args, kwargs))
        shapes = spelled_out(shapes, model, args, kwargs)
        if not isinstance(further, list | tuple | Stream):
            state = RandomState.current() if may_seed() else None
            further = Stream(_FURTHER, further, functools.partial(_batches_of, state=state))
        return cls(
            model, args, kwargs, options.but(dynamic_shapes=shapes, test_with_inputs=further)
        )

    @property
    def name(self) -> str:
        return name_of(self.model).rpartition(":")[2]

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.options.test_with_inputs, Stream)

    def requirements(self, beside: Requirements) -> Requirements:
        return dataclasses.replace(
            beside,
            modules=[__name__, *beside.modules],
            tools=[*beside.tools, *self.options.tools],
            pickler=lambda: pickler_for(self.model),
            settings=TorchSettings.to_send(),
        )

    def given(self, eager: Eager, example: Sample) -> Given:
        options, further = self.options, self.options.test_with_inputs

        def labelled() -> Iterator[tuple[str, list[torch.Tensor]]]:
            for number, args in enumerate(further):
                label = f"{_FURTHER}[{number}]"
                yield label, tensors_like(eager.example, args, label)

        # The mistakes in a list are told before the export, which may take minutes.
        count = further.count if isinstance(further, Stream) else len(list(labelled()))
        steps = EagerSteps(eager, options.steps, options.feedback, self.is_streamed)
        return Given(
            [example],
            lambda: (eager.given_sample(*each) for each in labelled()),
            count,
            self.is_streamed,
            steps if options.steps > 1 else None,
        )

    def masking(self, eager: Eager) -> Masking | None:
        if (where := self.options.where) is None:
            return None

        def mask_for(inputs: NamedValues) -> Array:
            mask = where(eager.copies.arguments(inputs).by_name)
            return to_numpy(mask) if isinstance(mask, torch.Tensor) else np.asarray(mask)

        return by_leading_axes(mask_for)

    def postprocess(self, eager: Eager, example: Sample) -> Postprocess | None:
        if (function := self.options.postprocess) is None:
            return None
        with eager.copies.lent(example.inputs) as loan:
            returned, _ = returned_by(loan.model, loan.call)

        def arguments(inputs: NamedValues) -> dict[str, Any]:
            by_name = eager.copies.arguments(inputs).by_name
            return dict(with_tensors(by_name, map(to_numpy, tensors_in(by_name))))

        def structure(outputs: Mapping[str, Array]) -> Any:
            return with_leaves(returned, lambda leaf: outputs.get(f"out{leaf.path}"))

        return Postprocess(function, arguments, structure, example)


def reading_arguments(eager: Eager) -> Callable[[Any, str], NamedValues]:
    """A function from arguments like the example's, and their label, to a sample's inputs."""
    return lambda args, label: eager.inputs_of(tensors_like(eager.example, args, label))


def require_own_output_names(given: Sequence[str], outputs: Sequence[Output]) -> None:
    paths = [output.path for output in outputs]
    keys = [next(iter(aliases(path.removeprefix("out"))), path) for path in paths]
    require_own_names("output_names", given, paths, keys)


def notes_on_hidden_tensors(call: Call, where: str) -> list[str]:
    """Arguments that the caller may take for inputs, though they are not."""
    return [
        about(
            "",
            leaf.path,
            f" is a {type(leaf.value).__name__}, whose values are fixed in {where}; "
            "to have them as inputs, pass tensors, or register its type as a pytree",
        )
        for leaf in call.leaves
        if not torch.is_tensor(leaf.value) and not callable(leaf.value)
        if holds_state(leaf.value)
    ]


def _batches_of(source: Iterable[Any], state: RandomState | None) -> Iterator[Any]:
    """With random numbers of its own from `state` on, if each eager run seeds them anew.

    Each is a copy: a loader may reuse its buffers, and a slice would be pickled with all its base.
    """
    if state is None:
        yield from map(cloned, source)
        return
    batches = None
    while True:
        with preserved_random_state():
            state.restore()
            batches = iter(source) if batches is None else batches
            batch = next(batches, _END)
            state = RandomState.current()
        if batch is _END:
            return
        yield cloned(batch)
