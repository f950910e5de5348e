"""The series of generated inputs that a check can have."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxconform.comparison.judgements import Dropped, Reason, Showing
from onnxconform.comparison.noise import Nudge, thresholds_of
from onnxconform.core.places import Site
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.sample import (
    LaterCall,
    NamedValues,
    Sample,
    first_changed,
    fork,
    line_before_the_fork,
)
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.probes.domain import Domain
from onnxconform.probes.ladder import climb
from onnxconform.probes.prober import Prober
from onnxconform.probes.sizes import SizeProbes
from onnxconform.probes.values import ValueProbes, search
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.inputs import Inputs, generated_heading, listed
from onnxconform.verifier.references import gives_the_same

_DRAWS = 4
_NUDGES = 4
_INPUTS_SHOWN = 3
# A counter may matter only after some calls, which a small model can afford.
_FURTHER_CALLS, _CHEAP = 13, 1 << 24
_PARTS_SHOWN = 4
_MOST_ALONE = 8


class GeneratedInputs(Inputs):
    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        lines = [
            generated_heading(sample),
            *listed(sample.inputs),
            _changed_decision(sample, tracker),
        ]
        return "\n".join(filter(None, lines))

    def disowns(
        self, sample: Sample, tracker: CoverageTracker, *, has_raised: bool
    ) -> Reason | None:
        if (seen := sample.observation) is None:
            return None
        if has_raised:
            if (
                seen.broadcasts - tracker.usual.broadcasts
                and seen.input_shapes != tracker.usual.input_shapes
            ):
                return Reason.BROADCAST
            reach = tracker.undefined_in(sample)
            if reach.may_raise or reach.shapes:
                return Reason.UNDEFINED
        if any(decision.is_branch for decision in seen.decisions):
            thresholds = thresholds_of(tracker.model)
            nudges = (Nudge(attempt, thresholds) for attempt in range(_NUDGES))
            for run in (tracker.reference.reruns.nudged(sample.inputs, nudge) for nudge in nudges):
                if (
                    run.outputs
                    and not seen.keeps_to(run)
                    and not gives_the_same(sample, run.outputs)
                ):
                    return Reason.KNIFE_EDGE
        return None


def _changed_decision(sample: Sample, tracker: CoverageTracker) -> str:
    """A sentence for the report; empty if the input took the example's path."""
    usual, seen = tracker.usual, sample.observation
    if seen is None:
        return ""
    position = fork(usual, seen)
    if position is not None and usual.path[position].site == seen.path[position].site:
        before, after = usual.path[position].outcome, seen.path[position].outcome
        if before is not None and after is not None:
            return _sentence(seen.path[position].site, before, after)
    if changed := first_changed(usual, seen):
        return _sentence(changed[1].site, changed[0].outcome, changed[1].outcome)
    if usual.path == seen.path:
        return ""
    lines = (tracker.paths.by_line(each.inputs) for each in (tracker.example, sample))
    site = line_before_the_fork(*lines)
    return f"it changes the decision at {site}" if site else ""


def _sentence(site: Site, before: object, after: object) -> str:
    if isinstance(before, bytes):  # The digest of many values.
        return f"it changes the decision at {site}"
    return f"it changes the decision at {site} from {before} to {after}"


@dataclass(frozen=True)
class Draws(GeneratedInputs):
    """A few inputs from the caller's function of a random generator."""

    draw: Callable[[np.random.Generator, str], NamedValues]
    """It also takes the draw's label."""

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        prober, start = Prober(tracker), len(tracker.records)
        for number in range(_DRAWS):
            label = f"draw {number + 1} of the probe function"
            if sample := prober.accepted(label, self.draw(prober.rng, label)):
                yield replace(sample, is_typical=True)
        if not any(record.was_compared for record in tracker.records[start:]):
            tracker.notes.append("every input that the probe function gave was dropped")


@dataclass(frozen=True)
class EarlierFailures(GeneratedInputs):
    """Probes on which another graph of the same model has failed. The reference is run anew."""

    probes: Sequence[Sample]

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        prober = Prober(tracker)
        for probe in self.probes:
            if run := prober.accepted(probe.label, probe.inputs):
                yield replace(probe, expected=run.expected, observation=run.observation)


@dataclass(frozen=True)
class Probes(GeneratedInputs):
    """The example at other sizes and, with `vary_values`, with other values."""

    domain: Domain = field(default_factory=Domain)
    vary_values: bool = True

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        """The plainest come first, so that a failure is reported on an input that reads well."""
        prober = Prober(tracker, self.domain)
        values, sizes = ValueProbes(prober), SizeProbes(prober, vary_values=self.vary_values)
        if not self.vary_values:
            yield from itertools.chain(sizes.nearby(), climb(sizes), sizes.ends())
            return
        yield from itertools.chain(values.first(), sizes.nearby(), values.further(), climb(sizes))
        larger = list(sizes.larger.values())[-1:]
        yield from itertools.chain(sizes.ends(), search(prober, larger))
        yield from values.together(larger[0] if larger else tracker.example)
        if Showing.NOISE in tracker.doubts().values():
            yield from values.wider()

    def advise(self, sample: Sample, tracker: CoverageTracker) -> str:
        inputs, example = sample.inputs, tracker.example.inputs
        resized = [a for a in tracker.axes if a.size_in(inputs) != a.size_in(example)]
        remedies = [f"sizes={{{a.formula.names[0]!r}: (least, most)}}" for a in resized[:1]]
        if self.vary_values and (names := _with_other_values(inputs, example)[:_INPUTS_SHOWN]):
            ranges = ", ".join(f"{name!r}: (low, high) or 'fixed'" for name in names)
            remedies.append(f"values={{{ranges}}}")
        if len(sample.expected) > 1:
            remedies.append("outputs=[...]")
        what = "this size" if resized else "it"
        return f"if the model is not meant for {what}, narrow the check: {', '.join(remedies)}"


def _with_other_values(inputs: NamedValues, example: NamedValues) -> list[str]:
    """The inputs that hold a value which the example lacks, or else those that differ at all."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    changed = [name for name, x in arrays.items() if x.tobytes() != example[name].tobytes()]
    return [name for name in changed if not np.isin(arrays[name], example[name]).all()] or changed


@dataclass(frozen=True)
class Defaults(GeneratedInputs):
    defaults: Mapping[str, Array]
    domain: Domain

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        prober = Prober(tracker)
        changes = {
            name: self._other_than(name, x, prober.rng)
            for name, x in self.defaults.items()
            if name not in self.domain.fixed and x.dtype.kind not in "Oc"
        }
        groups = [[name] for name in changes] if len(changes) <= _MOST_ALONE else [list(changes)]
        for names in groups:
            which = repr(names[0]) if len(names) == 1 else "each input that has one"
            inputs = prober.example | {name: changes[name] for name in names}
            yield from filter(
                None, [prober.accepted(f"another value than the default for {which}", inputs)]
            )

    def _other_than(self, name: str, default: Array, rng: np.random.Generator) -> Array:
        if name in self.domain.bounds:
            return self.domain.spanning(name, default, rng)
        if not is_inexact(default):
            return np.asarray(~default if default.dtype == bool else default + 1, default.dtype)
        # It keeps its signs, since a variance or a scale may be among them.
        values = np.where(default == 0, 0.25, widen(default)) * rng.uniform(
            1.25, 1.75, default.shape
        )
        return np.asarray(values).astype(default.dtype)


class LaterCalls(Inputs):
    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        """The example again shows state that builds up; another input shows a stale cache."""
        if (first := tracker.changes_state) is None:
            return
        example, another = tracker.example, tracker.another
        series = [first, example, *([another] if another else ())]
        if tracker.usual.work < _CHEAP:
            series += [example] * _FURTHER_CALLS
        inputs = [sample.inputs for sample in series]
        runs = tracker.reference.reruns.in_turn(inputs)
        if len(runs) < len(series):
            tracker.drop(f"call {len(runs) + 1} of one model", Dropped(Reason.REJECTED))
        for number, (alone, outputs) in enumerate(zip(series, runs, strict=False)):
            pairs = zip(outputs, alone.expected, strict=False)
            if number and not all(a.value.tobytes() == b.value.tobytes() for a, b in pairs):
                later = LaterCall(alone.inputs, inputs[:number])
                label = f"call {number + 1} of one model, on {alone.label}"
                yield Sample(label, later, outputs, generated=True, is_typical=alone.is_typical)

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        first = tracker.changes_state
        seen = first.observation if first and first.observation else tracker.usual
        changed = ", ".join(seen.state_changed[:_PARTS_SHOWN])
        return "\n".join(
            [
                f"this was {sample.label}; {EXAMPLE_PASSED}",
                *listed(sample.inputs),
                f"a call changes the model ({changed}), but an ONNX model keeps nothing between "
                "calls",
            ]
        )
