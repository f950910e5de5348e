"""Eager PyTorch as the reference."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxconform.comparison.noise import Choice, Nudge
from onnxconform.comparison.run import Reordered, Reruns, observed
from onnxconform.core.compare import Output
from onnxconform.core.draws import offsets_of, other_offsets, with_offsets
from onnxconform.core.errors import UsageError
from onnxconform.core.introspection import with_origin
from onnxconform.core.operators import Operators
from onnxconform.core.places import Place, Site
from onnxconform.core.sample import NamedValues, Observation, Occurrence, Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.calls.outputs import from_numpy, to_numpy
from onnxconform.pytorch.lines import line_that_keeps_state, lines_that_draw
from onnxconform.pytorch.modes.draws import Generators, SharedDraws
from onnxconform.pytorch.modes.numbers import filled_like
from onnxconform.pytorch.modes.operators import OperatorTracer
from onnxconform.pytorch.modes.orders import Choices, OpenOrders
from onnxconform.pytorch.modes.outline import Outliner, outline_of
from onnxconform.pytorch.modes.repeats import RepeatedTests
from onnxconform.pytorch.modes.rounding import Perturber, Unrounded, in_float32
from onnxconform.pytorch.modes.submodules import tap_layers
from onnxconform.pytorch.modes.undefined import (
    ATTEMPTS,
    Irregularities,
    Irregularity,
    IrregularityKind,
    UnmaskedRows,
)
from onnxconform.pytorch.modes.watcher import AtTheDispatcher, Watcher, has_scripts
from onnxconform.pytorch.observer import ObservationCache, Observer, operators_called
from onnxconform.pytorch.state.copies import Copies, Tensors, call_model, returned_by, widened
from onnxconform.pytorch.state.process import default_dtype, fast_paths, insist_on_seeds, may_seed
from onnxconform.pytorch.tracer import EscapeRecorder, under_the_tracer
from onnxconform.verifier.ports import OutputSelection
from onnxconform.verifier.references import (
    Doubt,
    Internals,
    LayerVisitor,
    Paths,
    Reference,
    TracedRun,
)
from onnxconform.verifier.trace import Trace
from onnxconform.verifier.workspace import Activity

_OTHER_SEEDS = range(1, 9)
_ROW_ATTEMPTS = 3
# Nudging a larger weight is slow, and adds next to nothing to the rounding of its long sums.
_LARGEST_NUDGED = 1 << 20


def rejection(label: str, error: Exception) -> UsageError:
    return UsageError(f"the model itself raises on {label}: {with_origin(error)}")


class Eager(Reference):
    name = "eager"
    activity = Activity("the eager run", Blame.MODEL)

    def __init__(
        self, model: Any, example: Call, input_names: Sequence[str], *, training: bool
    ) -> None:
        """`input_names` has one for each tensor of the example."""
        self.example = example
        self.input_names = list(input_names)
        self.selection = OutputSelection()
        self.needs_each_input = True
        """Whether a graph that lacks an input which the model reads deserves a note."""
        self._is_steady = self._has_run = False
        self._shares_draws = True
        self.remembered: ObservationCache | None = None
        self.copies = Copies(model, example, input_names, training=training)
        self.observer = Observer(self.copies, self.input_names, self.compared)

    @property
    def draws(self) -> int:
        return self.copies.draws if self._shares_draws else 0

    def with_own_draws(self) -> Eager:
        other = copy.copy(self)
        other._shares_draws = False
        return other

    def seeded(self, inputs: NamedValues, seed: int) -> NamedValues:
        """A seed changes only the draws that the graph does not share."""
        if self._shares_draws or not (seed and self.copies.draws):
            return inputs
        return with_offsets(inputs, other_offsets(self.copies.draws, seed))

    def inputs_of(self, tensors: Sequence[torch.Tensor]) -> NamedValues:
        return Tensors(dict(zip(self.input_names, tensors, strict=True)))

    def compared(self, outputs: list[Output]) -> list[Output]:
        """Those of the model's outputs that the graph has, in its order."""
        return self.selection(outputs)

    def given_sample(self, label: str, tensors: Sequence[torch.Tensor]) -> Sample:
        """A sample of the caller's own, so it is the caller's mistake if the model rejects it."""
        inputs = self.inputs_of(tensors)
        try:
            sample = Sample(label, inputs, (self.run if self._has_run else self._run_first)(inputs))
            if not (may_seed() or self._is_steady or self.repeats(sample, seeds=[0])):
                insist_on_seeds()
                return Sample(label, inputs, self.run(inputs))
            self._is_steady = True
            return sample
        except UsageError:
            raise
        except Exception as error:
            raise rejection(label, error) from error

    def run(
        self,
        inputs: NamedValues,
        *,
        seed: int = 0,
        watcher: Watcher | None = None,
        below: Any = None,
    ) -> list[Output]:
        """`below` is any other context for the call."""
        watchers: list[Any] = list(filter(None, (watcher, below)))
        if watcher and self.observer.has_scripts:
            watchers = [AtTheDispatcher(watcher)]
        with self.copies.lent(self.seeded(inputs, seed)) as loan:
            return self.compared(call_model(loan.model, loan.call, seed, watchers))

    def _run_first(self, inputs: NamedValues) -> list[Output]:
        """It finds out whether the model draws, so that no other model pays for being watched."""
        self._has_run, generators, counter = True, Generators(), SharedDraws(offsets_of([]))
        outputs = self.run(inputs, below=generators.watched())
        # A model that cannot be watched keeps its draws, and the report says that it is random.
        with contextlib.suppress(Exception):
            if generators.have_moved:
                outputs, self.copies.draws = self.run(inputs, below=counter), counter.count
        self.may_have_own_draws = generators.have_moved and may_seed()
        if self.copies.draws:
            insist_on_seeds()
        return outputs

    @property
    def paths(self) -> Paths:
        return _EagerPaths(self)

    @property
    def reruns(self) -> Reruns:
        return _EagerReruns(self)

    @property
    def internals(self) -> Internals:
        return _EagerInternals(self)

    def operators(self, inputs: NamedValues, notes: list[str]) -> Operators:
        kept = self.remembered or ObservationCache()
        if kept.operators is None:
            problems: list[str] = []
            kept.operators = operators_called(self.copies, inputs, problems), problems
        notes += kept.operators[1]
        return kept.operators[0]

    def index_of(self, name: str) -> str:
        first, *rest = self.example.tensor_leaves[self.input_names.index(name)].steps
        return "".join([super().index_of(first.text), *(step.text for step in rest)])

    def doubt(self, sample: Sample, actual: Sequence[Array]) -> Doubt | None:
        if self.repeats(sample, _OTHER_SEEDS):
            return None
        return Doubt(Blame.MODEL, "eager, run again on the same input: other outputs")

    def initialize_lazy_buffers(self) -> None:
        """An exporter needs their sizes, which the first call settles. It updates no statistics."""
        if any(map(torch.nn.parameter.is_lazy, getattr(self.copies.model, "buffers", tuple)())):
            with self.copies.fresh(self.inputs_of(self.example.tensors)) as (model, call):
                call_model(model.eval(), call)
            self.copies.replace_model(model)


class _EagerPaths(Paths):
    def __init__(self, eager: Eager) -> None:
        super().__init__(eager.run)
        self._eager, self._observer = eager, eager.observer

    @property
    def shows_its_work(self) -> bool:
        return not (self._observer.why_unwatched or self._observer.has_scripts)

    def of_example(self, example: Sample, notes: list[str]) -> Observation:
        seen = self._observer.of_example(example, lambda: self._eager.repeats(example, seeds=[0]))
        if problem := self._observer.why_unwatched:
            notes.append(f"the model's decisions could not be followed: {problem}")
        if not self._eager.needs_each_input:
            seen.inputs_read = frozenset()
        return seen

    def observe(self, inputs: NamedValues) -> Observation:
        return self._recalled("run", inputs, lambda: self._observer.observe(inputs))

    def by_line(self, inputs: NamedValues) -> Observation:
        return self._observer.observe(inputs, lines=True)

    def forced(self, inputs: NamedValues, decision: Site, outcome: float) -> Observation:
        forced = {decision: [functools.partial(filled_like, number=outcome)]}
        return self._observer.observe(inputs, forced=forced)

    def frozen(self, inputs: NamedValues, site: Site | None = None) -> Observation:
        forced: defaultdict[Site, list[Callable[[Any], Any]]] = defaultdict(list)
        for decision in self._observer.decisions:
            if site in (None, decision.site) and decision.value is not None:
                forced[decision.site].append(functools.partial(_copy_of, decision.value))
        return self._observer.observe(inputs, forced=forced)

    def outline(self, inputs: NamedValues, *, lines: bool = False) -> Observation:
        if self._observer.why_unwatched:
            return Observation()

        def observe() -> Observation:
            eager = self._eager
            pairs = zip(eager.input_names, eager.example.tensors, strict=True)
            outlines = eager.inputs_of([outline_of(inputs[name], like) for name, like in pairs])
            return self._observer.observe(outlines, watchers=[Outliner()], lines=lines)

        return observe() if lines else self._recalled("outline", inputs, observe)

    def repeated_tests(self, inputs: NamedValues) -> set[Site]:
        watcher = RepeatedTests()
        # The decisions that it did not reach keep their notes.
        with contextlib.suppress(Exception):
            self._eager.run(inputs, watcher=watcher)
        return watcher.sites

    def _recalled(
        self, kind: str, inputs: NamedValues, observe: Callable[[], Observation]
    ) -> Observation:
        cache = self._eager.remembered
        return cache.recall(kind, inputs, observe) if cache else observe()


class _EagerReruns(Reruns):
    def __init__(self, eager: Eager) -> None:
        super().__init__(eager.run)
        self._eager, self._observer = eager, eager.observer

    def with_seed(self, inputs: NamedValues, seed: int) -> list[Output]:
        return self._eager.run(inputs, seed=seed)

    def in_turn(self, series: Sequence[NamedValues]) -> list[list[Output]]:
        copies, runs = self._eager.copies, []
        # The caller counts a call that raises as a dropped probe.
        with copies.fresh() as (model, _), contextlib.suppress(Exception):
            for inputs in series:
                runs.append(self._eager.compared(call_model(model, copies.arguments(inputs))))
        return runs

    def in_float64(self, inputs: NamedValues) -> Observation:
        with default_dtype(torch.float64):
            return self._observer.observe(inputs, convert=widened)

    def nudged(self, inputs: NamedValues, nudge: Nudge) -> Observation:
        def nudged(x: torch.Tensor) -> torch.Tensor:
            movable = (x.is_floating_point() or x.is_complex()) and x.layout == torch.strided
            is_large_weight = isinstance(x, torch.nn.Parameter) and x.numel() > _LARGEST_NUDGED
            x = in_float32(x) if nudge.widens_halves else x
            if not movable or (is_large_weight and not self._observer.why_unwatched):
                return x
            return from_numpy(nudge(to_numpy(x)), x)

        watchers = [OpenOrders(nudge.attempt), Perturber(nudge)]
        watchers += [Unrounded()] if nudge.widens_halves else []
        return self._observer.observe(inputs, nudged, watchers)

    def with_ties(self, sample: Sample, attempt: int) -> Reordered | None:
        seen = sample.observation
        if seen and seen.path and self._eager.paths.shows_its_work and not seen.orders_values:
            return None  # This spares a run.
        watcher = OpenOrders(attempt)
        try:
            outputs = self._eager.run(sample.inputs, watcher=watcher)
        except Exception:  # Nothing is excused then, so the mismatch is reported.
            return None
        return Reordered(watcher.operator, outputs) if watcher.operator else None

    def choices(self, inputs: NamedValues) -> list[Choice]:
        watcher = Choices()
        with contextlib.suppress(Exception):  # Indices are then held to a stricter rule.
            self._eager.run(inputs, watcher=watcher)
        return watcher.seen

    def with_undefined_varied(self, probe: Sample, example: Sample) -> Iterator[Observation]:
        if not (seen := self._irregularities(probe.inputs)):
            return
        if (usual := self._irregularities(example.inputs)) is None:
            return
        # A draw that the example's outputs do not show is none that the model is meant to make.
        draws = {each for each in usual if each.kind is IrregularityKind.DRAW}
        if draws and self._eager.repeats(example, _OTHER_SEEDS):
            usual = usual - draws
        if self._eager.draws:
            seen -= {Irregularity(IrregularityKind.DRAW, "bernoulli")}  # The graph shares it.
        for attempt in range(ATTEMPTS) if (new := seen - usual) else ():
            yield self._observer.observe(probe.inputs, below=Irregularities(new, attempt))

    def with_padding_varied(self, inputs: NamedValues) -> Iterator[Observation]:
        for attempt in range(_ROW_ATTEMPTS):
            seen = self._observer.observe(inputs, below=(rows := UnmaskedRows(attempt)))
            if not rows.has_seen_one:
                break
            yield seen
        modules: Iterable[Any] = getattr(self._eager.copies.model, "modules", tuple)()
        if any(isinstance(module, torch.nn.TransformerEncoder) for module in modules):
            yield observed(functools.partial(self._eager.run, below=fast_paths(True)), inputs)

    def _irregularities(self, inputs: NamedValues) -> set[Irregularity] | None:
        """None if the run cannot be watched to its end. Then nothing is excused."""
        watcher = Irregularities()
        with contextlib.suppress(Exception):
            self._eager.run(inputs, below=watcher)
            return watcher.seen
        return None


class _EagerInternals(Internals):
    def __init__(self, eager: Eager) -> None:
        self._copies, self._compared, self._seeded = eager.copies, eager.compared, eager.seeded

    def trace(self, inputs: NamedValues, seed: int = 0) -> Trace | None:
        if is_scripted(self._copies.model):
            return None
        with self._copies.fresh(self._seeded(inputs, seed)) as (model, call):
            tracer = OperatorTracer(model, call.tensors)
            # Only the dispatcher sees into a scripted helper.
            watcher = AtTheDispatcher(tracer) if has_scripts(model) else tracer
            tracer.trace.outputs = tracer.values_in(returned_by(model, call, seed, [watcher]))
        return tracer.trace

    def trace_as_exported(self, inputs: NamedValues, kept: Mapping[Occurrence, Any]) -> Trace:
        tracers = []

        def run(call: Call) -> None:
            tracers.append(tracer := OperatorTracer(model, call.tensors))
            watchers = [tracer, EscapeRecorder(model, kept)]
            tracer.trace.outputs = tracer.values_in(returned_by(model, call, 0, watchers))

        if not has_scripts(self._copies.model):
            with self._copies.fresh(inputs) as (model, call):
                under_the_tracer(model, call, run)
        return tracers[0].trace if tracers else Trace()

    def traced(self, inputs: NamedValues, kept: Mapping[Occurrence, Any]) -> TracedRun:
        if is_scripted(self._copies.model):
            return TracedRun({}, None)
        with self._copies.fresh(inputs) as (model, call):
            recorder = EscapeRecorder(model, kept)
            run = functools.partial(call_model, model, watchers=[recorder])
            outputs = under_the_tracer(model, call, run)
        return TracedRun(recorder.escapes, outputs and self._compared(outputs), recorder.raised_at)

    def lines_that_draw(self, inputs: NamedValues) -> list[Place]:
        return lines_that_draw(self._copies, inputs)

    def line_that_keeps_state(
        self, earlier: Sequence[NamedValues], inputs: NamedValues
    ) -> Place | None:
        return line_that_keeps_state(self._copies, earlier, inputs)

    def run_by_layer(self, inputs: NamedValues, visit: LayerVisitor) -> None:
        if not is_scripted(self._copies.model):
            with self._copies.fresh(inputs) as (model, call):
                tap_layers(model, visit)
                call_model(model, call)


def _copy_of(frozen: Any, _: Any) -> Any:
    return copy.deepcopy(frozen)
