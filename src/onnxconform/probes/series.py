"""The sources of generated inputs that a case can have."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onnxconform.comparison.judgements import Reason, Showing
from onnxconform.comparison.nudge import Nudge, thresholds_of
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.probes.domain import Domain
from onnxconform.probes.explaining import changed_decision
from onnxconform.probes.ladder import climb
from onnxconform.probes.prober import Prober
from onnxconform.probes.search import search
from onnxconform.probes.size_probes import SizeProbes
from onnxconform.probes.value_probes import ValueProbes
from onnxconform.verifier.inputs import Inputs, generated_heading, listed
from onnxconform.verifier.references import gives_the_same
from onnxconform.verifier.survey import Survey

_DRAWS = 4
_NUDGES = 4
_INPUTS_SHOWN = 3


class GeneratedInputs(Inputs):
    def describe(self, sample: Sample, survey: Survey) -> str:
        lines = [
            generated_heading(sample),
            *listed(sample.inputs),
            changed_decision(sample, survey),
        ]
        return "\n".join(filter(None, lines))

    def disowns(self, sample: Sample, survey: Survey, *, has_raised: bool) -> Reason | None:
        if (seen := sample.observation) is None:
            return None
        if has_raised:
            if (
                seen.broadcasts - survey.usual.broadcasts
                and seen.input_shapes != survey.usual.input_shapes
            ):
                return Reason.BROADCAST
            reach = survey.undefined_in(sample)
            if reach.may_raise or reach.shapes:
                return Reason.UNDEFINED
        if any(decision.is_branch for decision in seen.decisions):
            thresholds = thresholds_of(survey.model)
            nudges = (Nudge(attempt, thresholds) for attempt in range(_NUDGES))
            for run in (survey.reference.observe_nudged(sample.inputs, nudge) for nudge in nudges):
                if (
                    run.outputs
                    and not seen.keeps_to(run)
                    and not gives_the_same(sample, run.outputs)
                ):
                    return Reason.KNIFE_EDGE
        return None


@dataclass(frozen=True)
class Draws(GeneratedInputs):
    """A few inputs from the caller's function of a random generator."""

    draw: Callable[[np.random.Generator, str], NamedValues]
    """It also takes the draw's label."""

    def samples(self, survey: Survey) -> Iterator[Sample]:
        prober, start = Prober(survey), len(survey.records)
        for number in range(_DRAWS):
            label = f"draw {number + 1} of the probe function"
            if sample := prober.accepted(label, self.draw(prober.rng, label)):
                yield replace(sample, is_typical=True)
        if not any(record.was_compared for record in survey.records[start:]):
            survey.notes.append("every input that the probe function gave was dropped")


@dataclass(frozen=True)
class Probes(GeneratedInputs):
    """The example at other sizes and, with `vary_values`, with other values."""

    domain: Domain = field(default_factory=Domain)
    vary_values: bool = True

    def samples(self, survey: Survey) -> Iterator[Sample]:
        """The plainest come first, so that a failure is reported on an input that reads well."""
        prober = Prober(survey, self.domain)
        values, sizes = ValueProbes(prober), SizeProbes(prober, vary_values=self.vary_values)
        if not self.vary_values:
            yield from itertools.chain(sizes.nearby(), climb(sizes), sizes.ends())
            return
        yield from itertools.chain(values.first(), sizes.nearby(), values.further(), climb(sizes))
        larger = list(sizes.larger.values())[-1:]
        yield from itertools.chain(sizes.ends(), search(prober, larger))
        yield from values.together(larger[0] if larger else survey.example)
        if Showing.NOISE in survey.doubts().values():
            yield from values.wider()

    def describe(self, sample: Sample, survey: Survey) -> str:
        inputs, example = sample.inputs, survey.example.inputs
        resized = [a for a in survey.axes if a.size_in(inputs) != a.size_in(example)]
        remedies = [f"sizes={{{a.formula.names[0]!r}: (least, most)}}" for a in resized[:1]]
        if self.vary_values and (names := _with_other_values(inputs, example)[:_INPUTS_SHOWN]):
            ranges = ", ".join(f"{name!r}: (low, high) or 'fixed'" for name in names)
            remedies.append(f"values={{{ranges}}}")
        if len(sample.expected) > 1:
            remedies.append("outputs=[...]")
        what = "this size" if resized else "it"
        advice = f"if the model is not meant for {what}, narrow the check"
        return f"{super().describe(sample, survey)}\n{advice}: {', '.join(remedies)}"


def _with_other_values(inputs: NamedValues, example: NamedValues) -> list[str]:
    """The inputs that hold a value which the example lacks, or else those that differ at all."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    changed = [name for name, x in arrays.items() if x.tobytes() != example[name].tobytes()]
    return [name for name in changed if not np.isin(arrays[name], example[name]).all()] or changed
