"""Orders that PyTorch leaves open, as that of equal values in `sort` and `topk`."""

from __future__ import annotations

from collections.abc import Sequence

from onnxconform.comparison.allowances.allowance import (
    Allowance,
    Claim,
    chosen_indices,
    random_outputs,
)
from onnxconform.comparison.judgements import Excuse, InputRecord
from onnxconform.comparison.noise import Spread, beyond
from onnxconform.core.compare import Miss, compare, count_of

ORDERS, _ORDERS_BEFORE_GIVING_UP = 16, 3


class Ties(Allowance):
    """An element may differ where another order changes it, by what such an order can put there."""

    def unexplained(self, claim: Claim, misses: Sequence[Miss]) -> Sequence[Miss]:
        if not open_operator(claim):
            return misses
        sample, left = claim.sample, list(misses)
        choices, drawn = claim.measured(chosen_indices), claim.measured(random_outputs)
        spreads = [
            Spread(output.value, has_open_orders=True, choice=choices.get(n), is_exact=True)
            for n, output in enumerate(sample.expected)
        ]
        for attempt in range(ORDERS):
            run = claim.reruns.with_ties(sample, attempt)
            if run is None or len(run.outputs) != len(spreads):
                break
            for n, output in enumerate(run.outputs):
                if n not in drawn:
                    spreads[n].add(output.value)
                    if compare([output], [claim.actual[n]], claim.tolerance) is None:
                        left = [miss for miss in left if miss.output_index != n]
            before, left = count_of(left), beyond(spreads, claim.actual, left)
            if not left or (count_of(left) == before and attempt >= _ORDERS_BEFORE_GIVING_UP):
                break
        return left

    def cause(self, claim: Claim) -> str:
        return open_operator(claim)

    def note(self, excuse: Excuse, record: InputRecord) -> str:
        if record.is_probe:
            return ""
        return f"{excuse.cause} orders equal values differently, which PyTorch leaves open"


def open_operator(claim: Claim) -> str:
    """The last that was free to choose; empty if none was."""
    return claim.measured(_open_operator)


def _open_operator(claim: Claim) -> str:
    run = claim.reruns.with_ties(claim.sample, 0)
    return run.operator if run else ""
