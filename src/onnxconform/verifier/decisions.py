"""Which of the model's decisions the compared inputs have tested, and which they have not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from onnxconform.core.observation import Observation, Occurrence, Site, Step, first_changed, fork
from onnxconform.core.sample import Sample
from onnxconform.verifier.references import Reference, gives_the_same

# A guard raises at once, but may first read a few values for its message.
_STEPS_AFTER_A_GUARD = 8
# The first input to take a branch is often one, such as zeros, on which both branches agree.
_INPUTS_PER_BRANCH = 4
# Forcing numbers may do the larger of this much work and that of this many runs of the example.
_WORK, _RUNS = 1 << 27, 4
_UNCHANGED = "no input changed"


@dataclass
class Decisions:
    reference: Reference
    example: Sample
    usual: Observation
    """Of the example."""
    frontier: list[tuple[Sample, Observation]] = field(default_factory=list)
    """The samples that were the first to reach some decision."""
    _visits: Counter[Step] = field(default_factory=Counter)
    _paths: set[frozenset[Step]] = field(default_factory=set)
    _outcomes: dict[Occurrence, Hashable] = field(default_factory=dict)
    _changed: set[Site] = field(default_factory=set)
    _with_other_arguments: int = 0
    _out_of_reach: dict[Site, str] = field(default_factory=dict)

    @property
    def sources(self) -> frozenset[str]:
        """The inputs that some decision depends on."""
        runs = (self.usual, *(seen for _, seen in self.frontier))
        return frozenset().union(*(each.sources for seen in runs for each in seen.decisions))

    def record(self, sample: Sample, seen: Observation) -> None:
        """A sample that was run on the ONNX model and compared."""
        self._visits.update(seen.branches)
        self._paths.add(seen.branches)
        self._with_other_arguments += self.usual.has_other_arguments(seen)
        if any((decision.site, 0) not in self._outcomes for decision in seen.decisions):
            self.frontier.append((sample, seen))
        self._changed.update(self._tested_by(sample, seen))
        for occurrence, decision in seen.occurrences.items():
            self._outcomes.setdefault(occurrence, decision.outcome)

    def record_rejection(self, seen: Observation) -> None:
        """A decision whose other outcome is to raise only guards the model, and needs no test."""
        changed = first_changed(self.usual, seen) if seen.is_refusal else None
        if changed and len(seen.path) - changed[1].position <= _STEPS_AFTER_A_GUARD:
            self._changed.add(changed[1].site)

    def record_out_of_reach(self, site: Site, reason: str) -> None:
        self._out_of_reach.setdefault(site, reason)

    def is_new(self, sample: Sample) -> bool:
        """Whether a probe does what few compared inputs have done, or first tests a decision."""
        seen = sample.observation or self.usual
        unusual = seen.branches - self.usual.branches
        if any(self._visits[step] < _INPUTS_PER_BRANCH for step in unusual):
            return True
        if self.usual.has_other_arguments(seen) and self._with_other_arguments < _INPUTS_PER_BRANCH:
            return True
        if seen.escapes and seen.branches not in self._paths:
            return True
        unseen = (site for site, _ in seen.occurrences.keys() - self._outcomes.keys())
        return not self._changed.issuperset(unseen) or any(self._tested_by(sample, seen))

    def are_open(self, seen: Observation) -> bool:
        """Whether one of that run's decisions is still to be changed."""
        return any(decision.site not in self._changed for decision in seen.decisions)

    def untested(self) -> dict[Site, str]:
        """By source line, with the reason."""
        for (site, earlier), decision in self.usual.occurrences.items():
            if not earlier and site not in self._changed and decision.is_branch:
                self.record_rejection(self._forced(site, not decision.outcome))
        for sample, seen in self.frontier:
            # Only the earlier test can be changed, and it has a note of its own if it was not.
            if self.are_open(seen):
                self._changed |= self.reference.repeated_tests(sample.inputs)
        unchanged = [site for site, _ in self._outcomes if site not in self._changed]
        reasons = dict.fromkeys([*unchanged, *self._unseen_tests()], _UNCHANGED)
        return {
            Site(site.file, site.line): why for site, why in (reasons | self._out_of_reach).items()
        }

    def _tested_by(self, sample: Sample, seen: Observation) -> Iterator[Site]:
        """Those open decisions that it changes, where a graph that froze them would show it."""
        changed = {
            decision.site: decision.is_branch
            for occurrence, decision in seen.occurrences.items()
            if decision.site not in self._changed
            if self._outcomes.get(occurrence, decision.outcome) != decision.outcome
        }
        for site, is_branch in changed.items():
            if is_branch or not self._hides(site, sample, seen):
                yield site

    def _hides(self, site: Site, sample: Sample, seen: Observation) -> bool:
        """Whether the example's number there would reach an operator, and yet move no output."""
        frozen = self.reference.observe_frozen(sample.inputs, site)
        return frozen.arguments != seen.arguments and gives_the_same(sample, frozen.outputs)

    def _unseen_tests(self) -> Iterator[Site]:
        """Python tests a plain number unseen, as in `if float(x.sum()) > 100`.

        That the number has varied then says nothing, so others are put in its place to see
        whether there is anywhere else to go.
        """
        runs = max(_RUNS, _WORK // max(self.usual.work, 1))
        for site, nearby in self.usual.escapes.items():
            numbers = (math.inf, -math.inf, *nearby)[:runs] if site in self._changed else ()
            runs -= len(numbers)
            if any(self._leads_elsewhere(self._forced(site, number)) for number in numbers):
                yield site

    def _leads_elsewhere(self, forced: Observation) -> bool:
        if forced.outputs is None:  # Only a guard tests it.
            return False
        position = fork(self.usual, forced)
        if position is not None and forced.path[position].outcome is not None:
            return False  # That test was seen, and is a decision of its own.
        if forced.branches not in self._paths:
            return True
        return self.usual.has_other_arguments(forced) and not self._with_other_arguments

    def _forced(self, site: Site, outcome: float) -> Observation:
        return self.reference.observe_forced(self.example.inputs, site, outcome)
