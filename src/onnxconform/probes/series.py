"""The sources of generated inputs that a case can have."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxconform.core.observation import first_changed
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.probes.explaining import changed_decision
from onnxconform.probes.ladder import climb
from onnxconform.probes.prober import Prober
from onnxconform.probes.search import search
from onnxconform.probes.size_probes import SizeProbes
from onnxconform.probes.value_probes import ValueProbes
from onnxconform.verifier.inputs import Inputs, generated_heading, listed
from onnxconform.verifier.nudging import Nudge
from onnxconform.verifier.references import INFINITY, NAN
from onnxconform.verifier.rounding import thresholds_of
from onnxconform.verifier.survey import Survey

_DRAWS = 4
_NUDGES = 4
_SEEDS = range(1, 4)


class _Generated(Inputs):
    def describe(self, sample: Sample, survey: Survey) -> str:
        lines = [
            generated_heading(sample),
            *listed(sample.inputs),
            changed_decision(sample, survey),
        ]
        return "\n".join(filter(None, lines))

    def disowns(self, sample: Sample, survey: Survey) -> bool:
        """If the reference leaves its result open, draws it, or decides it by rounding."""
        reference, example, seen = survey.reference, survey.example, sample.observation
        irregular = reference.irregularities(sample.inputs)
        if seen and (changed := first_changed(survey.usual, seen)) and changed[0].is_branch:
            irregular -= {NAN, INFINITY}  # These may be just what the branch is there for.
        if irregular and irregular - reference.irregularities(example.inputs):
            return True
        if not reference.repeats(sample, _SEEDS):
            return reference.repeats(example, _SEEDS)
        if seen is None or not any(decision.is_branch for decision in seen.decisions):
            return False
        nudges = (Nudge(attempt, thresholds_of(survey.model)) for attempt in range(_NUDGES))
        nudged = (reference.observe_nudged(sample.inputs, nudge) for nudge in nudges)
        return any(run.outputs is not None and not seen.keeps_to(run) for run in nudged)


@dataclass(frozen=True)
class Draws(_Generated):
    """A few inputs from a function of a random generator and the draw's label."""

    draw: Callable[[np.random.Generator, str], NamedValues]
    origin: str = "the probe function"

    def samples(self, survey: Survey) -> Iterator[Sample]:
        prober, compared = Prober(survey), survey.compared
        for number in range(_DRAWS):
            label = f"draw {number + 1} of {self.origin}"
            yield from filter(None, [prober.accepted(label, self.draw(prober.rng, label))])
        if survey.compared == compared:
            survey.notes.append(
                f"{survey.reference.name} rejected every input that {self.origin} gave"
            )


@dataclass(frozen=True)
class Probes(_Generated):
    """The example at other sizes and, with `vary_values`, with other values."""

    vary_values: bool = True
    remedy_for_size: str = (
        "leave the axis static, or give it a range with torch.export.Dim in dynamic_shapes"
    )

    def samples(self, survey: Survey) -> Iterator[Sample]:
        """The plainest come first, so that a failure is reported on an input that reads well."""
        prober = Prober(survey)
        values, sizes = ValueProbes(prober), SizeProbes(prober, vary_values=self.vary_values)
        yield from values.first() if self.vary_values else ()
        yield from sizes.nearby()
        yield from values.further() if self.vary_values else ()
        yield from climb(sizes)
        yield from search(prober, list(sizes.larger.values())[-1:]) if self.vary_values else ()

    def describe(self, sample: Sample, survey: Survey) -> str:
        if _shapes(sample.inputs) != _shapes(survey.example.inputs):
            advice = f"if the model is not meant for this size, {self.remedy_for_size}"
        else:
            advice = (
                'if the model is not meant for it, pass probe="shapes" '
                "(the example's values only), a function rng -> args, or probe=False"
            )
        return f"{super().describe(sample, survey)}\n{advice}"


def _shapes(inputs: NamedValues) -> list[tuple[int, ...]]:
    return [x.shape for x in inputs.values() if isinstance(x, np.ndarray)]
