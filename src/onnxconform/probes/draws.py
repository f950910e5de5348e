"""The example with other random numbers."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from onnxconform.comparison.judgements import Dropped, Reason
from onnxconform.comparison.run import observed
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
        reference, example, prober = tracker.reference, tracker.example, Prober(tracker)
        is_random = reference.draws or reference.may_have_own_draws
        count = is_random and (_MANY if tracker.usual.work < _CHEAP else _FEW)
        for seed in range(1, 1 + count):
            label, samples = f"the example with other draws (set {seed})", []
            if reference.draws:
                inputs = with_offsets(prober.example, other_offsets(reference.draws, seed))
                samples.append(prober.accepted(label, inputs))
            if reference.may_have_own_draws:
                run = functools.partial(reference.reruns.with_seed, seed=seed)
                if outputs := observed(run, example.inputs).outputs:
                    samples.append(Sample(label, example.inputs, outputs, generated=True))
                else:
                    tracker.drop(label, Dropped(Reason.REJECTED))
            # Many a model draws for a purpose that it has only in training.
            yield from (x for x in samples if x and not gives_the_same(example, x.expected))

    def describe(self, sample: Sample, tracker: CoverageTracker) -> str:
        return f"this was {sample.label}; {EXAMPLE_PASSED}"
