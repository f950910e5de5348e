"""`compare`: one ONNX model against another, which needs no torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from onnxconform.api.accepting import chosen_comparator
from onnxconform.api.domains import as_far_as_needed, require_fit
from onnxconform.api.given_inputs import GivenInputs, is_a_data_set
from onnxconform.api.keywords import CompareOptions, Options
from onnxconform.api.opening import interface_of, name_for, open_model
from onnxconform.api.pairing import CANDIDATE, REFERENCE, Pairing
from onnxconform.api.probing import chosen_probes
from onnxconform.api.reproducing import CheckTask
from onnxconform.comparison.masks import by_leading_axes
from onnxconform.core.errors import UsageError, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.result import Result
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.execution.runner import run_task
from onnxconform.execution.streams import Stream
from onnxconform.graph.storage import ModelSource
from onnxconform.probes.defaults import Defaults
from onnxconform.probes.domain import Domain
from onnxconform.probes.generation import ASK_FOR_INPUTS, Generated, InputGenerator
from onnxconform.verifier.axes import fixed_sizes
from onnxconform.verifier.case import Case
from onnxconform.verifier.graph_steps import GraphSteps
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Workspace

_ONLY_GENERATED = (
    "accuracy was measured on one generated input, which says little; pass real inputs"
)


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    inputs: GivenInputs | None = None,
    **options: Unpack[CompareOptions],
) -> Result:
    """Run two ONNX models on the same inputs, and hold the candidate to the reference's outputs.

    Each is a file, its bytes or a ModelProto. `inputs` is a dict of arrays, an iterable of such
    dicts, an .npz file or a folder of ONNX test data; by default they are generated.
    """
    task = CompareTask.of(reference, candidate, inputs, options)
    return run_task(task, task.options.policy)


@dataclass(frozen=True)
class CompareTask(CheckTask):
    reference: ModelSource
    candidate: ModelSource
    inputs: GivenInputs | None
    options: Options

    @classmethod
    def of(
        cls,
        reference: ModelSource,
        candidate: ModelSource,
        inputs: GivenInputs | None,
        options: Mapping[str, object],
    ) -> CompareTask:
        if is_a_data_set(inputs):
            inputs = Stream("inputs", inputs)
        return cls(reference, candidate, inputs, Options.parse(options, CompareOptions))

    @property
    def name(self) -> str:
        return name_for(self.candidate)

    @property
    def can_be_repeated(self) -> bool:
        return not isinstance(self.inputs, Stream)

    def case(self, workspace: Workspace) -> Case:
        options = self.options
        right = open_model(self.reference, REFERENCE, workspace.scratch)
        tested = open_model(self.candidate, CANDIDATE, workspace.scratch)
        passes, backend = options.resolved_passes(), options.resolved_backend()
        pairing = Pairing(
            right.proto, tested.proto, options.expects_less_precision, options.outputs
        )
        notes = pairing.notes
        reference = OnnxModel(
            right,
            backend,
            workspace.scratch,
            pairing.outputs,
            pairing.own_names,
            ignored=pairing.selection.ignored,
        )
        own_domain, domain = pairing.domains(options.domain)

        workspace.report(reference.activity)
        given = self._given(reference, pairing, own_domain)
        example = given.given[0]
        if options.steps > 1:
            sample_for = functools.partial(_given_sample, reference)
            steps = GraphSteps(
                options.steps, options.feedback, pairing.as_arguments, pairing.read, sample_for
            )
            given = dataclasses.replace(given, later_steps=steps)
        require_fit(domain, example.inputs)
        axes = as_far_as_needed(pairing.axes(example.inputs), domain)
        contract = dataclasses.replace(
            interface_of(tested.proto, example, axes, pairing.halves),
            sequences=pairing.sequences,
            remedy_for_frozen_axis="if that is meant, pass sizes={sizes}",
        )
        fixed = fixed_sizes(tested.proto)
        if not any(axis.required and (axis.input_name, axis.axis) in fixed for axis in axes):
            contract.require_fit(tested.proto, example)
        output_names = [value.name for value in tested.proto.graph.output]
        comparator = chosen_comparator(options, example.expected, output_names, notes)
        probes = chosen_probes(options.probe, domain, pairing.read)
        if options.probe is True and pairing.defaults:
            probes.append(Defaults(pairing.defaults, domain))
        where = options.where
        return Case(
            source=OnnxFile(tested),
            passes=passes,
            backend=backend,
            contract=contract,
            reference=reference,
            example=example,
            inputs=[given, *probes],
            comparator=comparator,
            masking=where and by_leading_axes(lambda x: np.asarray(where(pairing.as_arguments(x)))),
            notes=notes,
        )

    def _given(self, reference: OnnxModel, pairing: Pairing, domain: Domain) -> Given:
        def samples_of(given: object, label: str) -> Iterator[Sample]:
            for name, values in pairing.reader.labelled(given, label).items():
                yield _given_sample(reference, name, pairing.as_inputs(values))

        if isinstance(stream := self.inputs, Stream):
            return _streamed(stream, samples_of)
        if self.inputs is not None:
            return Given(list(samples_of(self.inputs, "the inputs")))
        generator = InputGenerator(pairing.reference, pairing.candidate, pairing.names, domain)
        try:
            example = generator.example_for(reference)
        except Failure as failure:
            raise _unusable(failure, "every generated input", ASK_FOR_INPUTS) from failure
        if self.options.accept is None:
            return Generated([example])
        pairing.notes.append(_ONLY_GENERATED)
        return Generated([dataclasses.replace(example, generated=False)])


def _streamed(stream: Stream, samples_of: Callable[[object, str], Iterator[Sample]]) -> Given:
    """Its first input is the example."""

    def read() -> Iterator[Sample]:
        for number, item in enumerate(stream):
            yield from samples_of(item, f"inputs[{number}]")

    samples = read()
    example = next(samples)
    return Given([example], lambda: samples, stream.count and stream.count - 1, is_streamed=True)


def _given_sample(reference: OnnxModel, label: str, inputs: NamedValues) -> Sample:
    try:
        return Sample(label, inputs, reference.run(inputs))
    except Failure as failure:
        raise _unusable(failure, label, "give inputs that it takes") from failure


def _unusable(failure: Failure, label: str, remedy: str) -> UsageError:
    """With no outputs from the reference there is no verdict on the candidate."""
    problem = headline(failure.message)
    if failure.stage is Stage.LOAD:
        return UsageError(
            f"{REFERENCE} is unusable ({problem}); mend it, or choose another backend"
        )
    return UsageError(f"{REFERENCE} fails on {label} ({problem}); {remedy}")
