"""Results that a quantized operator has rounded to a step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxconform.comparison.allowances.allowance import Claim, RoundingAllowance, plain_run
from onnxconform.core.compare import Miss, by_output, nonempty
from onnxconform.core.tolerance import Array, distance, is_inexact, widen

_MOST_STEPS = 1
# As a share of a step, how far float32 may leave a value from a whole number of them.
_SLACK = 0.01
_MANY = 16
_ONE_SIDED = 0.9


class QuantizationStep(RoundingAllowance):
    """A value that lies halfway between two steps may land on either."""

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        left: list[Miss] = []
        for position, own in by_output(misses).items():
            step = _step_of(claim, position)
            if step is None or _is_biased(claim, position):
                left += own
                continue
            for miss in own:
                is_near = distance(miss.actual, miss.expected) <= (_MOST_STEPS + _SLACK) * step
                left.append(miss.only(~(is_near & _is_whole(miss.actual, step))))
        return nonempty(left)


def is_no_rounding(claim: Claim, position: int) -> bool:
    """Whether a quantized model's output is off in a way that no choice between two steps gives."""
    if not claim.measured(plain_run).is_quantized:
        return False
    step = _step_of(claim, position)
    is_between_steps = step is not None and not _is_whole(claim.actual[position], step).all()
    return is_between_steps or _is_biased(claim, position)


def _is_biased(claim: Claim, position: int) -> bool:
    """Most values off to one side, as a wrong zero point leaves them."""
    expected, actual = claim.expected[position].value, claim.actual[position]
    if expected.dtype.kind in "Ocb":
        return False
    wanted, got = widen(expected), widen(actual)
    noise = 1e-5 * np.abs(wanted)
    above, below = (np.count_nonzero(x > noise) for x in (got - wanted, wanted - got))
    most = max(above, below)
    if most == expected.size and len(np.unique(wanted)) > 2:
        return True
    return bool(most >= max(_MANY, expected.size // 2, _ONE_SIDED * (above + below)))


def _step_of(claim: Claim, position: int) -> float | None:
    """That one of the model's steps of which the output holds only whole numbers."""
    expected = claim.expected[position].value
    steps = claim.measured(plain_run).quantization_steps if is_inexact(expected) else ()
    fitting = [step for step in steps if _is_whole(expected, step).all()]
    # Zeros, or a value or two, fit steps that they have nothing to do with.
    return fitting[0] if len(fitting) == 1 and expected.any() else None


def _is_whole(values: Array, step: float) -> Array:
    counts = widen(values).reshape(-1) / step
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(counts - np.round(counts)) <= _SLACK)
