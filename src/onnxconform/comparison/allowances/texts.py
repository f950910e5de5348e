"""Text that rounding has changed, as when two tokens are all but tied."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxconform.comparison.allowances.allowance import (
    Claim,
    RoundingAllowance,
    plain_run,
    random_outputs,
)
from onnxconform.comparison.noise import Nudge, thresholds_of
from onnxconform.core.compare import Miss, nonempty
from onnxconform.core.steps import observed_from_the_start
from onnxconform.core.tolerance import Array

_NUDGES = 8


class RoundedText(RoundingAllowance):
    """No text is near another, so it has to be one that a nudged run of the reference gives."""

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        left = []
        for miss in misses:
            is_text = miss.expected_block.dtype == object
            for other in claim.measured(_other_texts).get(miss.output_index, ()) if is_text else ():
                miss = miss.only(other.flat[miss.where] != miss.actual)
            left.append(miss)
        return nonempty(left)


def _other_texts(claim: Claim) -> dict[int, list[Array]]:
    """By the position of each output that is text, and not random."""
    sample, plain, drawn = claim.sample, claim.measured(plain_run), claim.measured(random_outputs)
    found: dict[int, list[Array]] = {}
    for attempt in range(_NUDGES):
        nudge = Nudge(attempt, thresholds_of(claim.model))
        observe = functools.partial(claim.reruns.nudged, nudge=nudge)
        run = observed_from_the_start(sample.inputs, ("text", attempt), observe)
        outputs = (run.outputs or ()) if plain.keeps_to(run) else ()
        for position, (usual, other) in enumerate(zip(sample.expected, outputs, strict=False)):
            is_alike = other.value.dtype == object and other.value.shape == usual.value.shape
            if is_alike and position not in drawn:
                found.setdefault(position, []).append(other.value)
    return found
