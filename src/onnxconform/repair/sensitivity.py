"""Which nodes a lossy pass does most harm in, measured at the model's outputs."""

from __future__ import annotations

import heapq
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxconform.core.failure import Failure
from onnxconform.probes.series import EarlierFailures
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.source import Pass
from onnxconform.verifier.verification import Verification
from onnxconform.verifier.workspace import Advance, Checkpoint, Workspace


class Harm(NamedTuple):
    fails: bool
    noise: float
    """The energy of the outputs' errors, as a share of their own."""


Measure = Callable[[Sequence[str]], Harm]
"""With these nodes kept in float."""


def few_nodes(lossy: Sequence[str], measure: Measure) -> list[str]:
    """The most harmful until the check passes, and then without any that it can spare.

    Empty if it takes them all, which would leave the pass with nothing to do.
    """
    if measure(lossy).fails:
        return []
    kept: list[str] = []
    for node in _by_harm(lossy, measure):
        kept.append(node)
        if not measure(kept).fails:
            break
    for node in reversed(kept[:-1]):
        if not measure(others := [each for each in kept if each != node]).fails:
            kept = others
    return kept if len(kept) < len(lossy) else []


def _by_harm(lossy: Sequence[str], measure: Measure) -> Iterator[str]:
    """The most harmful group is halved again and again, so a harmless one costs a single trial."""
    groups = [((False, 0.0), lossy)] if lossy else []
    while groups:
        _, group = heapq.heappop(groups)
        if len(group) == 1:
            yield group[0]
            continue
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            fails, noise = measure([node for node in lossy if node not in half])
            heapq.heappush(groups, ((not fails, -noise), half))


@dataclass
class Trials:
    """A `Measure` on the caller's inputs, and on the probes that have failed before."""

    failed: Outcome
    position: int
    """Of the lossy pass."""
    passes_keeping: Callable[[Sequence[str]], Sequence[Pass]]
    """From that one on."""
    workspace: Workspace
    _count: int = 0

    def __call__(self, kept: Sequence[str]) -> Harm:
        self._count += 1
        self.workspace.report(Checkpoint())
        self.workspace.report(Advance(self._count, None, what="trying sets of nodes in float"))
        with tempfile.TemporaryDirectory(dir=self.workspace.scratch) as folder:
            return self._harm(self.passes_keeping(kept), Workspace(Path(folder)))

    def _harm(self, passes: Sequence[Pass], workspace: Workspace) -> Harm:
        check, models = self.failed.check, self.failed.models
        inputs = [each for each in check.inputs if isinstance(each, Given | EarlierFailures)]
        first, model, verification = models[0], models[self.position], None
        try:
            for onnx_pass in passes:
                model = onnx_pass.apply(model, workspace.scratch)
            contract = check.contract.before_passes.after_passes(first.proto, model.proto)
            check = check.but(contract=contract, inputs=inputs)
            verification = Verification(check, model, workspace, earlier_models=[first])
            verification.of_all_inputs()
            fails = verification.has_hidden_range and self._is_of_range
        except Failure:
            fails = True
        tallies = verification.pool.tallies.values() if verification else ()
        noise = sum(10 ** (-each.metrics.sqnr_db / 10) for each in tallies) if tallies else math.inf
        return Harm(fails, math.inf if math.isnan(noise) else noise)

    @property
    def _is_of_range(self) -> bool:
        return self.failed.failure is not None and self.failed.failure.kind == "range"
