"""The two models of `compare`, input to input and output to output."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import onnx

from onnxconform.api.given_inputs import InputReader
from onnxconform.api.matching import Side, match_inputs, match_outputs, narrowed, unmatched
from onnxconform.core.sample import NamedValues
from onnxconform.graph.reading import fed_inputs
from onnxconform.verifier.axes import fixed_sizes, size_formulas

REFERENCE, CANDIDATE = "the reference", "the candidate"


class Pairing:
    """Which of the two models' inputs and outputs belong together.

    Samples have the candidate's names, since that is the model which a bundle holds.
    """

    def __init__(
        self, reference: onnx.ModelProto, candidate: onnx.ModelProto, may_be_narrowed: bool
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self._may_be_narrowed = may_be_narrowed
        self.notes: list[str] = []
        self.halves: list[str] = []
        """The candidate's inputs and outputs that have float16 in place of float32."""
        self.names = self._candidates_names()
        """For each input of the reference."""
        self.own_names = {theirs: own for own, theirs in self.names.items()}
        self.outputs = self._compared_outputs()
        self.reader = InputReader(reference, self.names)

    def read(self, given: object, label: str) -> NamedValues:
        return self.as_inputs(self.reader.named(given, label))

    def as_inputs(self, arguments: NamedValues) -> NamedValues:
        return {self.names[name]: value for name, value in arguments.items()}

    def as_arguments(self, inputs: NamedValues) -> dict[str, Any]:
        return {self.own_names[name]: value for name, value in inputs.items()}

    def _candidates_names(self) -> dict[str, str]:
        own, theirs = self._sides(fed_inputs)
        positions = match_inputs(theirs, own, "give the inputs the same names in both")
        self.halves += narrowed(theirs, own, positions)
        pairs = zip(positions, theirs.ports, strict=True)
        names = {own.ports[position].name: port.name for position, port in pairs}
        self.notes += [f"{CANDIDATE} has no input for {n}" for n in unmatched(own, positions)]
        fixed = fixed_sizes(self.candidate)
        for name, axis in size_formulas(self.reference):
            if (size := fixed.get((names.get(name, ""), axis))) is not None:
                self.notes.append(
                    f"axis {axis} of {name!r} is dynamic in {REFERENCE}, "
                    f"but {CANDIDATE} takes only the size {size}"
                )
        return {port.name: port.name for port in own.ports} | names

    def _compared_outputs(self) -> dict[int, str]:
        own, theirs = self._sides(lambda model: model.graph.output)
        positions = match_outputs(theirs, own)
        self.halves += narrowed(theirs, own, positions)
        self.notes += [f"{CANDIDATE} has no output for {n}" for n in unmatched(own, positions)]
        return {position: own.ports[position].name for position in positions}

    def _sides(
        self, values_of: Callable[[onnx.ModelProto], Iterable[onnx.ValueInfoProto]]
    ) -> tuple[Side, Side]:
        return Side.declared(REFERENCE, values_of(self.reference)), Side.declared(
            CANDIDATE, values_of(self.candidate), may_be_narrowed=self._may_be_narrowed
        )
