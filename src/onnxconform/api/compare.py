"""`compare`: one ONNX model against another, which needs no torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Unpack

import numpy as np
import onnx

from onnxconform.bundles.writing import Bundler
from onnxconform.comparison.masks import by_leading_axes
from onnxconform.comparison.postprocess import Postprocess
from onnxconform.core.draws import without_offsets
from onnxconform.core.errors import UsageError, headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.naming import ByOutput
from onnxconform.core.result import Result, about
from onnxconform.core.sample import NamedValues, Sample, converted
from onnxconform.core.steps import GraphSteps
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.graph.reading import IR_WITH_PLAIN_INITIALIZERS, fed_inputs
from onnxconform.graph.storage import ModelSource, StoredModel
from onnxconform.graph.weights import values_of
from onnxconform.isolation.streams import Stream
from onnxconform.options.inputs import GivenInputs, InputReader, is_a_data_set
from onnxconform.options.keywords import CompareOptions
from onnxconform.options.parsed import Options, chosen_comparator, chosen_probes
from onnxconform.probes.domain import Domain, as_far_as_needed, renamed, require_fit
from onnxconform.probes.generator import ASK_FOR_INPUTS, Generated, InputGenerator
from onnxconform.probes.series import Defaults
from onnxconform.verifier.axes import DynamicAxis, declared_axes, fixed_sizes, size_formulas
from onnxconform.verifier.check import Check
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.onnx_file import file_name_of, interface_of, name_for, open_model
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.ports import (
    OutputSelection,
    OutputsSpec,
    Side,
    lacking_outputs,
    match_inputs,
    narrowed,
    paired_outputs,
    unmatched,
)
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Workspace

_ONLY_GENERATED = (
    "accuracy was measured on one generated input, which says little; pass real inputs"
)
REFERENCE, CANDIDATE = "the reference", "the candidate"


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
    parsed = Options.parse(options, CompareOptions)
    return run_task(compare_task(reference, candidate, inputs, parsed), parsed.policy)


def compare_task(
    reference: ModelSource, candidate: ModelSource, inputs: GivenInputs | None, options: Options
) -> Task:
    if is_a_data_set(inputs):
        inputs = Stream("inputs", inputs)
    return Task(
        partial(_build, reference, candidate, inputs, options),
        requirements=options.requirements,
        leave_bundle=Bundler.for_a_graph(options, name_for(candidate)),
        can_be_repeated=not isinstance(inputs, Stream),
    )


def _build(
    first: ModelSource,
    second: ModelSource,
    inputs: GivenInputs | None,
    options: Options,
    workspace: Workspace,
) -> Check:
    right = open_model(first, REFERENCE, workspace.scratch)
    tested = open_model(second, CANDIDATE, workspace.scratch)
    passes, backend = options.resolved_passes(), options.resolved_backend()
    pairing = ModelPair(right, tested, options.expects_less_precision, options.outputs)
    notes = pairing.notes
    reference = OnnxModel(
        right,
        backend,
        workspace.scratch,
        pairing.outputs,
        pairing.own_names,
        ignored=pairing.selection.ignored,
        shares_draws=True,
    )
    own_domain, domain = pairing.domains(options.domain)

    workspace.report(reference.activity)
    given = _given(inputs, options, reference, pairing, own_domain)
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
    postprocess = _postprocess(options, pairing, example)
    comparator = chosen_comparator(options, example.expected, output_names, notes, postprocess)
    probes = chosen_probes(options, domain, pairing.read)
    if options.probe is True and pairing.defaults:
        probes.append(Defaults(pairing.defaults, domain))
    where = options.where
    return Check(
        source=OnnxFile(tested),
        file_name=file_name_of(second),
        passes=passes,
        backend=backend,
        contract=contract,
        reference=reference,
        example=example,
        inputs=[given, *probes],
        comparator=comparator,
        masking=where and by_leading_axes(lambda x: np.asarray(where(pairing.as_arguments(x)))),
        postprocess=postprocess,
        notes=notes,
    )


def _postprocess(options: Options, pairing: ModelPair, example: Sample) -> Postprocess | None:
    if options.postprocess is None:
        return None
    paths = [output.path for output in example.expected]
    return Postprocess(
        options.postprocess,
        lambda inputs: dict(converted(pairing.as_arguments(inputs), np.copy)),
        lambda outputs: ByOutput(outputs, paths),
        example,
    )


def _given(
    inputs: GivenInputs | None,
    options: Options,
    reference: OnnxModel,
    pairing: ModelPair,
    domain: Domain,
) -> Given:
    def samples_of(given: object, label: str) -> Iterator[Sample]:
        for name, values in pairing.reader.labelled(given, label).items():
            yield _given_sample(reference, name, pairing.as_inputs(values))

    if isinstance(inputs, Stream):
        return _streamed(inputs, samples_of)
    if inputs is not None:
        return Given(list(samples_of(inputs, "the inputs")))
    generator = InputGenerator(pairing.reference, pairing.candidate, pairing.names, domain)
    try:
        example = generator.example_for(reference)
    except Failure as failure:
        raise _unusable(failure, "every generated input", ASK_FOR_INPUTS) from failure
    if options.accept is None:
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


class ModelPair:
    """Which of the two models' inputs and outputs belong together.

    Samples have the candidate's names, since that is the model which a bundle holds.
    """

    def __init__(
        self,
        reference: StoredModel,
        candidate: StoredModel,
        may_be_narrowed: bool,
        outputs: OutputsSpec | None,
    ) -> None:
        self._stored = reference, candidate
        self.reference, self.candidate = reference.proto, candidate.proto
        self._may_be_narrowed = may_be_narrowed
        self.notes: list[str] = []
        self.halves: list[str] = []
        """The candidate's inputs and outputs that have float16 in place of float32."""
        self.names = self._candidates_names()
        """For each input of the reference."""
        self.own_names = {theirs: own for own, theirs in self.names.items()}
        self.selection = self._compared_outputs(outputs)
        self.reader = InputReader(self.reference, self.names)

    def read(self, given: object, label: str) -> NamedValues:
        return self.as_inputs(self.reader.named(given, label))

    def as_inputs(self, arguments: NamedValues) -> NamedValues:
        return {self.names.get(name, name): value for name, value in arguments.items()}

    def as_arguments(self, inputs: NamedValues) -> dict[str, Any]:
        return {self.own_names.get(name, name): x for name, x in without_offsets(inputs).items()}

    @property
    def outputs(self) -> dict[int | str, str]:
        """For each of the candidate's, the reference's position and name."""
        own = self.reference.graph.output
        return {n: own[n].name if isinstance(n, int) else n for n in self.selection.order or ()}

    @property
    def sequences(self) -> list[bool]:
        """For each of the candidate's outputs, whether the reference's is one; empty if none is."""
        own, theirs = (
            list(map(_is_a_sequence, m.graph.output)) for m in (self.reference, self.candidate)
        )
        pairs = zip(self.outputs, theirs, strict=False)
        return [own[n] if isinstance(n, int) else x for n, x in pairs] if any(own + theirs) else []

    def axes(self, example: NamedValues) -> list[DynamicAxis]:
        """The candidate's; and the reference's, where the candidate has fixed one."""
        fixed = fixed_sizes(self.candidate)
        lost = [
            DynamicAxis(self.names[name], axis, formula)
            for (name, axis), formula in size_formulas(self.reference).items()
            if (self.names[name], axis) in fixed
        ]
        return [*declared_axes(self.candidate, example), *lost]

    def domains(self, written: Domain) -> tuple[Domain, Domain]:
        """With the reference's names for axes, and with the candidate's. Either may be written."""
        theirs = size_formulas(self.candidate)
        twins = {name: name for formula in theirs.values() for name in formula.names}
        own: dict[str, str] = {}
        for (name, axis), formula in size_formulas(self.reference).items():
            twin = theirs.get((self.names[name], axis), formula)
            twin = twin if len(twin.names) == len(formula.names) else formula
            own |= zip(formula.names, twin.names, strict=True)
        inputs = {name: name for name in (*self.own_names, *self.defaults)}
        domain = renamed(written, twins | own, self.names | inputs)
        sizes = {name: domain.sizes[twin] for name, twin in own.items() if twin in domain.sizes}
        return dataclasses.replace(domain, sizes=sizes), domain

    @functools.cached_property
    def defaults(self) -> dict[str, Array]:
        """Of the reference's inputs that have one, and that a caller may therefore set.

        Some exporters list every weight as an input. Optimizers fold those, and rightly so.
        """
        own, theirs = map(_defaults_of, self._stored)
        are_all_inputs = len(own) == len(self.reference.graph.initializer)
        if not (are_all_inputs and any(x.ndim > 1 for x in own.values())):
            return own
        if self._may_be_narrowed:  # Other weights would leave a calibrated range.
            return {}
        kept = (name for name in own if name in theirs and np.array_equal(own[name], theirs[name]))
        return {name: own[name] for name in kept if is_inexact(own[name])}

    def _candidates_names(self) -> dict[str, str]:
        own, theirs = self._sides(fed_inputs)
        positions = match_inputs(theirs, own, "give the inputs the same names in both")
        self.halves += narrowed(theirs, own, positions)
        pairs = zip(positions, theirs.ports, strict=True)
        names = {own.ports[position].name: port.name for position, port in pairs}
        lacking = unmatched(own, positions)
        self.notes += [about(f"{CANDIDATE} has no input for ", name) for name in lacking]
        return {port.name: port.name for port in own.ports} | names

    def _compared_outputs(self, outputs: OutputsSpec | None) -> OutputSelection:
        own, theirs = self._sides(lambda model: model.graph.output)
        selection = paired_outputs(theirs, own, outputs, may_lack_some=False)
        self.halves += narrowed(theirs, own, selection.order or ())
        lacking = lacking_outputs(theirs, own, selection, outputs)
        self.notes += [about(f"{CANDIDATE} has no output for ", name) for name in lacking]
        return selection

    def _sides(
        self, values_of: Callable[[onnx.ModelProto], Iterable[onnx.ValueInfoProto]]
    ) -> tuple[Side, Side]:
        return Side.declared(REFERENCE, values_of(self.reference)), Side.declared(
            CANDIDATE, values_of(self.candidate), may_be_narrowed=self._may_be_narrowed
        )


def _is_a_sequence(value: onnx.ValueInfoProto) -> bool:
    kind = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    )
    return bool(kind.HasField("sequence_type"))


def _defaults_of(model: StoredModel) -> dict[str, Array]:
    if model.proto.ir_version < IR_WITH_PLAIN_INITIALIZERS:
        return {}
    graph = model.proto.graph
    inputs = {value.name for value in graph.input}
    defaults = (tensor for tensor in graph.initializer if tensor.name in inputs)
    return values_of(defaults, model.path.parent)
