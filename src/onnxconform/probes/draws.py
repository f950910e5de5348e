"""The example with other random numbers."""

from __future__ import annotations

from collections.abc import Iterator

from onnxconform.core.draws import other_offsets, with_offsets
from onnxconform.core.result import EXAMPLE_PASSED
from onnxconform.core.sample import Sample
from onnxconform.probes.prober import Prober
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.inputs import Inputs
from onnxconform.verifier.references import gives_the_same

# A small model can afford many, and its few numbers show least.
_MANY, _FEW, _CHEAP = 32, 4, 1 << 24


class OtherDraws(Inputs):
    """A coin that the export has frozen is right on half of them."""

    def samples(self, tracker: CoverageTracker) -> Iterator[Sample]:
        if not (count := tracker.reference.draws):
            return
        prober = Prober(tracker)
        for seed in range(1, 1 + (_MANY if tracker.usual.work < _CHEAP else _FEW)):
            inputs = with_offsets(prober.example, other_offsets(count, seed))
            sample = prober.accepted(f"the example with other draws (set {seed})", inputs)
            # Many a model draws for a purpose that it has only in training.
            if sample and not gives_the_same(tracker.example, sample.expected):
                yield sample

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        return f"this was {sample.label}; {EXAMPLE_PASSED}"
