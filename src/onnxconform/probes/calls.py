"""Further calls of a model that its first call has changed. An ONNX model keeps nothing."""

from __future__ import annotations

from collections.abc import Iterator

from onnxconform.comparison.judgements import Dropped, Reason
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.sample import LaterCall, Sample
from onnxconform.verifier.inputs import Inputs, listed
from onnxconform.verifier.survey import Survey

# A counter may matter only after some calls, which a small model can afford.
_FURTHER_CALLS, _CHEAP = 13, 1 << 24
_PARTS_SHOWN = 4


class LaterCalls(Inputs):
    def samples(self, survey: Survey) -> Iterator[Sample]:
        """The example again shows state that builds up; another input shows a stale cache."""
        if (first := survey.changes_state) is None:
            return
        example, another = survey.example, survey.another
        series = [first, example, *([another] if another else ())]
        series += [example] * _FURTHER_CALLS * (survey.usual.work < _CHEAP)
        inputs = [sample.inputs for sample in series]
        runs = survey.reference.run_in_turn(inputs)
        if len(runs) < len(series):
            survey.drop(f"call {len(runs) + 1} of one model", Dropped(Reason.REJECTED))
        for number, (alone, outputs) in enumerate(zip(series, runs, strict=False)):
            pairs = zip(outputs, alone.expected, strict=False)
            if number and not all(a.value.tobytes() == b.value.tobytes() for a, b in pairs):
                later = LaterCall(alone.inputs, inputs[:number])
                label = f"call {number + 1} of one model, on {alone.label}"
                yield Sample(label, later, outputs, generated=True, is_typical=alone.is_typical)

    def describe(self, sample: Sample, survey: Survey) -> str:
        first = survey.changes_state
        seen = first.observation if first and first.observation else survey.usual
        changed = ", ".join(seen.state_changed[:_PARTS_SHOWN])
        return "\n".join(
            [
                f"this was {sample.label}; {EXAMPLE_PASSED}",
                *listed(sample.inputs),
                f"a call changes the model ({changed}), but an ONNX model keeps nothing between "
                "calls; pass that state in as an input, and return the new state",
            ]
        )
