"""The caller's `atol`, on a probe whose values are far larger than those it was chosen for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxconform.comparison.allowances.allowance import Allowance, Claim
from onnxconform.core.compare import Miss, nonempty
from onnxconform.core.tolerance import Tolerance, distance, is_inexact, widen

_MARGIN = 10


class LargerValues(Allowance):
    """The error that the model has on the caller's inputs may grow as the values do.

    So a model that is exact there gains nothing. Nor does a tolerance that is tighter than the
    default ever become looser than that.
    """

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        if claim.sample.magnification == 1 or not claim.tolerance.binding:
            return misses
        return nonempty(_beyond(claim, miss) for miss in misses)


def _beyond(claim: Claim, miss: Miss) -> Miss:
    output, factor = claim.expected[miss.output_index], claim.sample.magnification
    if not is_inexact(output.value):
        return miss
    rtol, atol = output.bounds(claim.tolerance)
    usual_rtol, usual_atol = output.bounds(Tolerance())
    sizes = np.abs(widen(miss.expected))
    given_error = claim.given_errors.get(miss.output_index, 0.0)
    with np.errstate(invalid="ignore"):
        allowed = rtol * sizes + factor * min(atol, _MARGIN * given_error)
        if rtol <= usual_rtol and atol <= usual_atol:
            allowed = np.minimum(allowed, usual_rtol * sizes + usual_atol)
    return miss.only(~(distance(miss.actual, miss.expected) <= allowed))
