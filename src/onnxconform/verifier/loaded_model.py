"""The model under test on its backend: with shared draws, its own state, and bounded memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxconform.backends.request import Feeds
from onnxconform.comparison.run import observed
from onnxconform.core.compare import in_expected_form
from onnxconform.core.draws import other_offsets, with_offsets
from onnxconform.core.errors import UsageError, describe
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.limits import growing_at_most, is_out_of_memory
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.steps import Follower, LaterStep
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.draws import RandomNodes
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.check import Check
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.draw_pairing import Pairing
from onnxconform.verifier.references import gives_the_same
from onnxconform.verifier.workspace import Workspace

# Where memory is really short, no room is enough for the example.
_MOST_DOUBLINGS = 8
_SEEDS = range(1, 9)
_SAME_DRAWS = "\nboth sides were given the same random numbers"
_NO_DRAWS = "\nthe reference draws random numbers, but the graph has no node that does"


@dataclass
class LoadedModel:
    """Its methods raise a `Failure`, and add to the tracker's notes."""

    check: Check
    models: Sequence[StoredModel]
    """Those that the passes were given, and last itself."""
    tracker: CoverageTracker
    workspace: Workspace
    _own_state: Follower = field(default_factory=Follower)
    _has_noted_other_tokens: bool = False

    def __post_init__(self) -> None:
        check, self.model = self.check, self.models[-1]
        self.as_it_is_run = self.model
        """With the reference's draws in place of its own, if they are shared."""
        self._pairing: Pairing | None = None
        if check.reference.draws and (random := RandomNodes(self.model)).count:
            self.as_it_is_run = random.replaced(self.workspace.scratch)
            self._pairing = Pairing(check.reference, random.count)
        self._announce(f"the loading of the model by {check.backend.name}", check.example)
        self._session = check.backend.load(self.model)
        self.tracker.notes += self._session.notes
        if self._pairing:
            try:  # The model that is shipped has its random nodes, so those have to run too.
                self._session.outputs(check.contract.feeds(self.model.proto, check.example.inputs))
            except Failure as failure:
                raise failure.on(check.example, check.example.inputs, None) from None
            del self._session
            self._session = check.backend.load(self.as_it_is_run)

    def inputs_for(self, sample: Sample) -> NamedValues:
        return self._with_draws(self._own_inputs(sample), sample)

    def run(
        self, sample: Sample, fed: NamedValues, *, is_bounded: bool
    ) -> tuple[NamedValues, list[Value]]:
        """With the inputs that it was run on in the end, whose draws may be paired anew."""

        def run(fed: NamedValues) -> list[Value]:
            self._announce(f"the run by {self.check.backend.name} on {sample.label}", sample, fed)
            feeds = self.feeds(fed)
            return self._run_within_room(fed, feeds) if is_bounded else self._session.outputs(feeds)

        outputs, received = run(fed), functools.partial(self.received, sample)
        pairing = self._pairing
        if pairing and pairing.improve(sample, fed, received(outputs), lambda x: received(run(x))):
            outputs = run(fed := pairing.fed(fed, sample))
        return fed, outputs

    def remember(self, sample: Sample, fed: NamedValues, actual: Sequence[Array]) -> None:
        """So that the next step goes on from this one."""
        if isinstance(sample.inputs, LaterStep):
            self._own_state.record(sample.inputs, fed, actual)

    def remark_on_draws(self, sample: Sample) -> str:
        """For a mismatch's message, if the sample's outputs depend on any."""
        reference = self.check.reference
        if not (reference.draws and reference.is_run):
            return ""
        others = (with_offsets(sample.inputs, other_offsets(reference.draws, n)) for n in _SEEDS)
        if all(gives_the_same(sample, observed(reference.run, x).outputs) for x in others):
            return ""
        return _SAME_DRAWS if self._pairing else _NO_DRAWS

    def feeds(self, inputs: NamedValues) -> Feeds:
        return self.check.contract.feeds(self.as_it_is_run.proto, inputs)

    def received(self, sample: Sample, outputs: Sequence[Value]) -> list[Array]:
        contract, proto = self.check.contract, self.model.proto
        outputs = contract.completed(proto, contract.widened(proto, outputs), sample.expected)
        return in_expected_form(sample.expected, list(flat_arrays(outputs)))

    def _own_inputs(self, sample: Sample) -> NamedValues:
        """In a later step, the model is fed the state that it has computed itself."""
        if not isinstance(step := sample.inputs, LaterStep):
            return sample.inputs

        def run(inputs: NamedValues, _: int) -> list[Array]:
            feeds = self.feeds(self._with_draws(inputs, sample))
            return self.received(sample, self._session.outputs(feeds))

        try:
            carried = self._own_state.carried_to(step, run)
        except (Failure, UsageError):
            raise
        except Exception as error:
            message = f"its outputs cannot be fed back: {describe(error)}"
            raise Failure(Verdict.RUNTIME_ERROR, Stage.RUN, message, "feedback") from error
        if carried.chose_otherwise and not self._has_noted_other_tokens:
            self._has_noted_other_tokens = True
            self.tracker.notes.append(
                "rounding made the sides choose other tokens, and both went on with "
                f"{self.check.reference.name}'s (first for {sample.label})"
            )
        return carried.inputs

    def _run_within_room(self, fed: NamedValues, feeds: Feeds) -> list[Value]:
        def run() -> list[Value]:
            with growing_at_most(self.tracker.room_for(fed)):
                return self._session.outputs(feeds)

        try:
            return run()
        except Failure as failure:
            if not (is_out_of_memory(failure.message) and self._makes_room_for_the_example()):
                raise
        return run()

    def _makes_room_for_the_example(self) -> bool:
        """Double the room until the example fits in half of it. False if it does already."""
        inputs, tracker = self.check.example.inputs, self.tracker
        feeds, before = self.feeds(self._with_draws(inputs, self.check.example)), tracker.doublings
        while tracker.doublings < _MOST_DOUBLINGS:
            try:
                with growing_at_most(tracker.room_for(inputs) // 2):
                    self._session.outputs(feeds)
                break
            except Failure as failure:
                if not is_out_of_memory(failure.message):
                    raise
            tracker.doublings += 1
        return tracker.doublings > before

    def _announce(self, activity: str, sample: Sample, fed: NamedValues | None = None) -> None:
        self.workspace.begin(activity, Blame.RUNTIME, optimizes=self.check.backend.obeys_optimize)
        if self.workspace.wants_reproducer:
            self.workspace.report(self.check.reproducer(self.models, sample, fed))

    def _with_draws(self, inputs: NamedValues, sample: Sample) -> NamedValues:
        return self._pairing.fed(inputs, sample) if self._pairing else inputs
