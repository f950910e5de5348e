"""The two models of `compare`, input to input and output to output."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.api.compared_outputs import OutputsSpec, lacking_outputs, paired_outputs
from onnxconform.api.domains import renamed
from onnxconform.api.given_inputs import InputReader
from onnxconform.api.matching import Side, match_inputs, narrowed, unmatched
from onnxconform.core.notes import about
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.graph.reading import IR_WITH_PLAIN_INITIALIZERS, fed_inputs
from onnxconform.probes.domain import Domain
from onnxconform.verifier.axes import DynamicAxis, declared_axes, fixed_sizes, size_formulas
from onnxconform.verifier.selection import OutputSelection

REFERENCE, CANDIDATE = "the reference", "the candidate"


class Pairing:
    """Which of the two models' inputs and outputs belong together.

    Samples have the candidate's names, since that is the model which a bundle holds.
    """

    def __init__(
        self,
        reference: onnx.ModelProto,
        candidate: onnx.ModelProto,
        may_be_narrowed: bool,
        outputs: OutputsSpec | None,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self._may_be_narrowed = may_be_narrowed
        self.notes: list[str] = []
        self.halves: list[str] = []
        """The candidate's inputs and outputs that have float16 in place of float32."""
        self.names = self._candidates_names()
        """For each input of the reference."""
        self.own_names = {theirs: own for own, theirs in self.names.items()}
        self.selection = self._compared_outputs(outputs)
        self.reader = InputReader(reference, self.names)

    def read(self, given: object, label: str) -> NamedValues:
        return self.as_inputs(self.reader.named(given, label))

    def as_inputs(self, arguments: NamedValues) -> NamedValues:
        return {self.names.get(name, name): value for name, value in arguments.items()}

    def as_arguments(self, inputs: NamedValues) -> dict[str, Any]:
        return {self.own_names.get(name, name): value for name, value in inputs.items()}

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
        own, theirs = _defaults_of(self.reference), _defaults_of(self.candidate)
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


def _defaults_of(model: onnx.ModelProto) -> dict[str, Array]:
    if model.ir_version < IR_WITH_PLAIN_INITIALIZERS:
        return {}
    inputs = {value.name for value in model.graph.input}
    at_hand = (x for x in model.graph.initializer if x.name in inputs and not x.external_data)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in at_hand}
