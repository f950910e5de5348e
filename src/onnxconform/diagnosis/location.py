"""Where in the model's code a failure starts. Each kind of failure has its own way there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxconform.backends.interface import Backend
from onnxconform.core.compare import agree
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.operators import torch_operators_in
from onnxconform.core.places import Frozen, Place, Site
from onnxconform.core.sample import NamedValues, earlier_calls
from onnxconform.core.target import FLOAT32
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import RUNTIME_BLAMES, Blame, Verdict
from onnxconform.diagnosis import nodes
from onnxconform.diagnosis.alignment import Alignment, is_near
from onnxconform.diagnosis.counterparts import Counterparts, distance
from onnxconform.diagnosis.frozen_values import OF_VALUES, Freezing, in_words
from onnxconform.diagnosis.makers import maker_of
from onnxconform.diagnosis.operators import Culprit, OperatorSearch, place_of
from onnxconform.graph.editing import with_outputs
from onnxconform.graph.origins import label_of, traced_call
from onnxconform.graph.reading import values_read
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.check import Check
from onnxconform.verifier.references import Internals
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.trace import Trace, TracedValue, trace_of_graph
from onnxconform.verifier.workspace import Workspace

_OTHER_SEEDS = range(1, 9)
_FEW = 8
_MENDED = 100


@dataclass(frozen=True)
class Locator:
    check: Check
    failure: Failure
    blame: Blame
    models: Sequence[StoredModel]
    """The source's, and what each pass has made of it, as far as they exist."""
    sound_backend: Backend | None
    """One that gets the last of them right."""
    workspace: Workspace

    def outside_the_graph(self) -> list[Culprit]:
        """What the export has refused, frozen or lost; or what makes the model unrepeatable."""
        failure, sample = self.failure, self.failure.sample
        if failure.stage is Stage.EXPORT or failure.kind == "dynamic axes":
            places = self.check.source.obstacles(failure, self.workspace)
            return [Culprit(in_words(place)) for place in places] or self._operators_in_the_error()
        if sample is None or self.blame in RUNTIME_BLAMES:
            return []
        if self.blame is Blame.MODEL:
            place = self._draw()
        elif failure.stage is Stage.DECLARATION:
            place = None
        elif sample is self.check.example:
            place = self._kept_state()
        else:
            place = self._kept_state() or self._freezing.frozen_as_in(self.check.example)
        return [Culprit(place)] if place else []

    def in_the_graph(self) -> Culprit | None:
        check, failure, sound = self.check, self.failure, self.sound_backend
        if not self.models or failure.stage is Stage.CONTRACT or self.blame is Blame.MODEL:
            return None
        if failure.verdict is not Verdict.MISMATCH:
            position = nodes.named_in(failure.error or failure.message, self._model.proto.graph)
            if position is None and failure.stage is not Stage.PASS:
                position = nodes.first_that_raises(check, self._model, self._fed)
            return self._maker_of(position, "the node at which it fails")
        if self.blame not in RUNTIME_BLAMES:
            return self._first_wrong()
        # Only the operators can tell a slight error from the node that magnifies it.
        is_fine = check.backend.precision == FLOAT32
        if self.blame is Blame.RUNTIME and is_fine and self._right and self._right.calls:
            with contextlib.suppress(Failure):  # It may not take so many outputs.
                if culprit := self._first_wrong():
                    return culprit
        if sound is None:
            return None
        position = nodes.first_that_disagrees(check, self._model, self._fed, sound, self._error)
        return self._maker_of(position, "the first node that disagrees")

    @property
    def _internals(self) -> Internals:
        return self.check.reference.internals

    @property
    def _inputs(self) -> NamedValues:
        return (self.failure.sample or self.check.example).inputs

    @property
    def _fed(self) -> NamedValues:
        return self.failure.fed or self._inputs

    @property
    def _error(self) -> float:
        failure = self.failure
        if not (failure.output and failure.sample and failure.actual):
            return math.inf
        position = failure.position
        return distance(failure.sample.expected[position].value, failure.actual[position])

    @functools.cached_property
    def _model(self) -> StoredModel:
        return self.models[-1].within(self.workspace.scratch)

    @functools.cached_property
    def _right(self) -> Trace | None:
        """Many a model runs other code while it is exported, which counts if it is right."""
        if self.blame is not Blame.MODEL and self._may_have_escapes:
            exported = self._internals.trace_as_exported(self._inputs, {})
            expected = (self.failure.sample or self.check.example).expected
            if all(_has_output(exported, output.value) for output in expected):
                return exported
        return self._internals.trace(self._inputs)

    def _trace(self, model: StoredModel, backend: Backend) -> Trace:
        return trace_of_graph(model, backend, self.check.contract.feeds(model.proto, self._inputs))

    def _first_wrong(self) -> Culprit | None:
        failure, right = self.failure, self._right
        if not (failure.output and failure.sample and failure.actual and right):
            return None
        backend = self.check.backend
        if backend.precision != FLOAT32:  # Its every value would differ from the reference's.
            backend = Backend.resolve("onnxruntime")
        graph, position = self._trace(self._model, backend), failure.position
        expected, actual = failure.sample.expected[position].value, failure.actual[position]
        error = self._error
        output = _output_like(expected, right, position)
        wrong = _output_like(actual, graph, position)
        if output is None or wrong is None:
            return None
        if wrong.array is not None and distance(expected, wrong.array) < error / _MENDED:
            return None  # The fault does not show with every value laid open, or in one step.
        if not right.calls:
            found = nodes.first_without_counterparts(Counterparts(graph, right, error), wrong)
            what = "the first node whose values have no counterpart in the reference"
            return Culprit(Place(what, nodes=list(map(label_of, found)))) if found else None
        search = OperatorSearch(sides := Alignment(right, graph, error), output, wrong)
        culprit = search.first_wrong()
        twin = culprit.twin or wrong
        frozen = self._frozen_for(search.start, [twin, *twin.parents], sides)
        return frozen or self._narrowed(culprit, graph)

    def _narrowed(self, culprit: Culprit, graph: Trace) -> Culprit:
        """Of the nodes that an operator has, to the one that a runtime or a pass gets wrong."""
        is_by_a_pass = self.blame is Blame.OPTIMIZER and len(self.models) > 1
        backend = self.check.backend if is_by_a_pass else self.sound_backend
        if backend is None or len(suspects := nodes.with_feeders(graph, culprit.place.nodes)) < 2:
            return culprit
        try:
            sound = self._trace(self.models[0] if is_by_a_pass else self._model, backend)
        except Failure:  # It may not take so many outputs.
            return culprit
        if (node := nodes.first_unlike_its_namesake(suspects, sound)) is None:
            return culprit
        place = dataclasses.replace(culprit.place, nodes=[label_of(node)])
        return dataclasses.replace(culprit, place=place)

    def _frozen_for(
        self, suspect: TracedValue, wrong: Sequence[TracedValue], sides: Alignment
    ) -> Culprit | None:
        """A file may have been exported on any input, so what it has frozen is not known."""
        if not isinstance(self.check.source, OnnxFile) or not self._may_have_escapes:
            return None
        freezing, numbers = self._freezing, _numbers_in(wrong)
        place = freezing.frozen_at_one_of(numbers, suspect)
        place = place or freezing.frozen_before(suspect, numbers, sides)
        return Culprit(place) if place else None

    @functools.cached_property
    def _may_have_escapes(self) -> bool:
        seen = self.check.reference.paths.observe(self._inputs)
        return seen.reads_sizes or bool(seen.decisions)

    def _maker_of(self, position: int | None, what: str) -> Culprit | None:
        if position is None:
            return None
        node = self._model.proto.graph.node[position]
        if not (self._right and self._right.calls):
            return Culprit(Place(what, nodes=[label_of(node)]))
        graph = self._trace_as_far_as(position)
        if (value := maker_of(node, sides := Alignment(self._right, graph))) is None:
            return Culprit(Place(what, nodes=[label_of(node)]))
        culprit = Culprit(place_of(value, [node]), value)
        read = [graph.by_name[name] for name in node.input if name in graph.by_name]
        has_raised = self.failure.verdict is Verdict.RUNTIME_ERROR and self.failure.sample
        return (self._frozen_for(value, read, sides) if has_raised else None) or culprit

    def _trace_as_far_as(self, position: int) -> Trace:
        """Of as much of the graph as will run: all, the nodes before that one, or what it reads."""
        model, graph = self._model, self._model.proto.graph
        earlier = [name for node in graph.node[:position] for name in node.output if name]
        read = list(dict.fromkeys(values_read(graph.node[position])))
        for names in (None, [*earlier, *(name for name in read if name not in earlier)], read):
            with contextlib.suppress(Failure):
                part = model if names is None else with_outputs(model, names)
                return self._trace(part, self.sound_backend or self.check.backend)
        return Trace()

    def _operators_in_the_error(self) -> list[Culprit]:
        named = dict.fromkeys(torch_operators_in(self.failure.brief))
        values = self._right.values if named and self._right else ()
        calls = ([v for v in values if v.call and v.call.operator == name] for name in named)
        return [Culprit(place_of(own[0]), own[0]) for own in calls if own]

    @property
    def _freezing(self) -> Freezing:
        # Dynamo follows a tensor's values into Python, or else refuses the model.
        by_dynamo = any(map(traced_call, self.models[0].proto.graph.node))
        kinds = set(Frozen) - (OF_VALUES if by_dynamo else set())
        return Freezing(self._internals, self.failure, kinds)

    def _kept_state(self) -> Place | None:
        sample = self.failure.sample
        assert sample is not None
        inputs, reference = dict(sample.inputs), self.check.reference
        if earlier := earlier_calls(sample.inputs):
            keeps_state = not reference.repeats(dataclasses.replace(sample, inputs=inputs), [0])
        else:  # An export may have left the model as a first call does.
            earlier, keeps_state = [inputs], self._is_like_a_second_call(inputs)
        if not keeps_state:
            return None
        place = self._internals.line_that_keeps_state(earlier, inputs) or Place("")
        return in_words(dataclasses.replace(place, frozen=Frozen.STATE))

    def _is_like_a_second_call(self, inputs: NamedValues) -> bool:
        reference, actual = self.check.reference, self.failure.actual
        if not (actual and reference.paths.observe(inputs).state_changed):
            return False
        later = reference.reruns.in_turn([inputs] * 2)[1:]
        return any(agree([output.value for output in outputs], actual) for outputs in later)

    def _draw(self) -> Place | None:
        failure, right = self.failure, self._right
        if not (right and failure.sample and failure.output):
            return None
        expected = failure.sample.expected[failure.position].value
        if (output := _output_like(expected, right, failure.position)) is None:
            return None
        if not right.calls:
            node = nodes.first_that_draws(right, output)
            what = "the reference's first node that draws random numbers"
            return Place(what, nodes=[label_of(node)]) if node else None
        first = next(self._changed_by_a_seed(right, output), None)
        lines = {place.site: place for place in self._internals.lines_that_draw(self._inputs)}
        site = first and first.call and first.call.site
        if first and (not lines or (site and Site(site.file, site.line) in lines)):
            return place_of(first, remark="it is the first to give other values each time")
        return next(iter(lines.values()), None)

    def _changed_by_a_seed(self, right: Trace, output: TracedValue) -> Iterator[TracedValue]:
        counting = set(nodes.leading_to([output], right.values))
        for seed in _OTHER_SEEDS:
            other = self._internals.trace(self._inputs, seed) or Trace()
            for value, again in zip(right.values, other.values, strict=False):
                is_set = value.call is not None and "empty" not in value.call.operator
                if is_set and value in counting and not is_near(value, again):
                    yield value


def _output_like(array: Array, trace: Trace, position: int) -> TracedValue | None:
    """The output with these values. Sequences, and outputs left out, shift the positions."""

    def apart(value: TracedValue) -> float:
        return math.inf if value.array is None else distance(array, value.array)

    return min([*trace.outputs[position:], *trace.outputs[:position]], key=apart, default=None)


def _has_output(trace: Trace, array: Array) -> bool:
    arrays = (value.array for value in trace.outputs)
    return any(other is not None and agree([array], [other]) for other in arrays)


def _numbers_in(values: Sequence[TracedValue]) -> list[float]:
    """Those in the small constants among these and their operands."""
    constants = (x for value in values for x in (value, *value.parents) if not x.is_data)
    arrays = (each.array for each in constants)
    small = (x for x in arrays if x is not None and x.size <= _FEW and x.dtype.kind in "fiu")
    return list(dict.fromkeys(number for x in small for number in x.ravel().tolist()))
