"""Whose fault a failure is, found by changing one thing at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from onnxconform.backends import reference
from onnxconform.backends.interface import Backend
from onnxconform.core.compare import agree
from onnxconform.core.errors import UsageError, headline
from onnxconform.core.result import Blame, Failure, Result, Verdict
from onnxconform.core.tolerance import widen
from onnxconform.exporters.single_node import SingleNode
from onnxconform.graph.reading import STANDARD_DOMAINS, nodes
from onnxconform.graph.storage import StoredModel
from onnxconform.harness.exporting import export
from onnxconform.harness.job import Aim
from onnxconform.harness.location import first_disagreeing_node, first_wrong_submodule
from onnxconform.harness.passes import PassFailure
from onnxconform.harness.trial import Trial
from onnxconform.harness.verifying import SampleFailure, Verification

_FOUND_BY_RUNNING = (Verdict.MISMATCH, Verdict.RUNTIME_ERROR, Verdict.NO_KERNEL)
_OTHER_SEEDS = range(1, 9)
_LONGEST_FINDING = 140
_ADVICE = (
    "eager gives other outputs each time it runs, so nothing can be compared with it; "
    "leave training=False so that dropout is off, and pass random numbers in as inputs"
)


def diagnose(
    trial: Trial, models: Sequence[StoredModel], failure: Failure, result: Result
) -> Result:
    """`result` with its blame, the evidence for that, and the place where it goes wrong."""
    inquiry = _Inquiry(trial, models, failure)
    blame = inquiry.blame()
    notes = (*result.notes, _ADVICE) if blame is Blame.MODEL else result.notes
    result = dataclasses.replace(result, blame=blame, evidence=tuple(inquiry.evidence), notes=notes)
    trial.report(result)
    # A location is a courtesy: a graph that cannot be taken apart still has its verdict.
    with contextlib.suppress(Exception):
        return dataclasses.replace(result, location=inquiry.location(blame))
    return result


class _Inquiry:
    def __init__(self, trial: Trial, models: Sequence[StoredModel], failure: Failure) -> None:
        self.evidence: list[str] = []
        self._trial = trial
        self._models = models
        self._failure = failure
        self._sample = getattr(failure, "sample", trial.example)
        self._sound_backend: Backend | None = None

    def blame(self) -> Blame:
        verdict = self._failure.verdict
        by_value = verdict is Verdict.MISMATCH and self._trial.job.aim is Aim.VALUES
        sample, subject = self._sample, self._trial.subject
        if by_value and not subject.repeats(sample.tensors, sample.expected, _OTHER_SEEDS):
            self.evidence.append("eager, run again on the same input: other outputs")
            return Blame.MODEL
        if isinstance(self._failure, PassFailure):
            given = self._attempt("the model given to it", self._models[-1], self._trial.backend)
            invalid = given is not None and given.verdict is Verdict.INVALID_MODEL
            return Blame.EXPORTER if invalid and len(self._models) == 1 else Blame.OPTIMIZER
        if verdict not in _FOUND_BY_RUNNING:
            return self._author_of_the_graph()
        model, backend = self._models[-1], self._trial.backend
        plain: Failure | None = self._failure
        if backend.obeys_optimize:
            plain = self._attempt(f"{backend.name} without optimizations", model, backend, False)
        if plain is not None and verdict is Verdict.NO_KERNEL:
            standard = all(node.domain in STANDARD_DOMAINS for node in nodes(model.proto))
            return Blame.RUNTIME if standard else Blame.UNKNOWN
        opinions = self._second_opinions(model)
        if plain is None:
            self._sound_backend = backend
            doubted = any(self._fails_alike(opinion) for opinion in opinions.values())
            return Blame.UNKNOWN if doubted else Blame.RUNTIME_OPTIMIZER
        return self._runtime_or_graph(opinions, plain)

    def location(self, blame: Blame) -> str:
        if (
            not isinstance(self._failure, SampleFailure)
            or self._failure.verdict != Verdict.MISMATCH
        ):
            return ""
        trial, model = self._trial, self._models[-1]
        if not model.path.is_relative_to(trial.scratch):
            return ""  # Parts of the graph would have to be written among the user's files.
        if blame in (Blame.RUNTIME, Blame.RUNTIME_OPTIMIZER) and self._sound_backend:
            return first_disagreeing_node(trial, model, self._sample, self._sound_backend)
        return "" if blame is Blame.MODEL else first_wrong_submodule(trial, model, self._sample)

    def _runtime_or_graph(self, opinions: dict[str, Failure | None], plain: Failure) -> Blame:
        right = [name for name, opinion in opinions.items() if opinion is None]
        alike = any(self._fails_alike(opinion, plain) for opinion in opinions.values())
        # A single node's expected values are worked out from the specification: no export is wrong.
        by_specification = isinstance(self._trial.exporter, SingleNode) and not self._trial.passes
        if right and (by_specification or not alike):
            self._sound_backend = Backend.resolve(right[0])
            doubtful = right == ["reference"] and not self._reference_can_vouch()
            return Blame.UNKNOWN if doubtful else Blame.RUNTIME
        if right or by_specification:
            return Blame.UNKNOWN
        if "onnxruntime" in opinions and isinstance(plain, SampleFailure) and plain.misses:
            # A young backend may well share a slip with the reference, as both lean on NumPy.
            # And where ONNX leaves NaN open, two runtimes may share a habit: then all must agree.
            witnesses = list(opinions) if self._nan_goes_in() else ["onnxruntime"]
            alike = all(self._fails_alike(opinions[name], plain) for name in witnesses)
        author = self._author_of_the_graph()
        return author if alike or author is Blame.OPTIMIZER else Blame.UNKNOWN

    def _reference_can_vouch(self) -> bool:
        """It runs graphs that a runtime is right to refuse, and may be right by NumPy's luck."""
        failure = self._failure
        if not isinstance(failure, SampleFailure) or failure.verdict is not Verdict.MISMATCH:
            return False
        finite = all(np.isfinite(widen(miss.expected)).all() for miss in failure.misses)
        if self._nan_goes_in() or not finite:
            self.evidence.append("but ONNX seldom says what becomes of NaN and infinities")
            return False
        try:
            Verification(
                self._trial, self._models[-1], Backend.resolve("reference")
            ).of_everything()
        except Failure as other:
            self._record("on reference, with the other inputs", other)
            return False
        return True

    def _nan_goes_in(self) -> bool:
        return any(tensor.isnan().any() for tensor in self._sample.tensors)

    def _author_of_the_graph(self) -> Blame:
        """The graph is wrong: find the last step before which it was right."""
        trial = self._trial
        for onnx_pass, before in reversed(list(zip(trial.passes, self._models, strict=False))):
            if self._attempt(f"before the pass {onnx_pass.name}", before, trial.backend) is None:
                self.evidence.append(f"so the pass {onnx_pass.name} makes it wrong")
                return Blame.OPTIMIZER
        if not trial.options.do_constant_folding:
            return Blame.EXPORTER
        label = "without the exporter's optimizer"
        plain = export(trial, warm=trial.job.warm, without_optimizer=True).outcome
        if isinstance(plain, Failure):
            self._record(label, plain)
            return Blame.EXPORTER
        outcome = self._attempt(label, plain, trial.backend)
        # For an exporter that raised, to have returned at all tells where it raised.
        return Blame.OPTIMIZER if outcome is None or not self._models else Blame.EXPORTER

    def _second_opinions(self, model: StoredModel) -> dict[str, Failure | None]:
        own = self._trial.backend
        witnesses = [Backend.resolve("onnxruntime")]
        failure = self._failure
        # Its blind spots change values, so it can still speak to a count, a dtype or a shape.
        by_form = failure.verdict is Verdict.MISMATCH and not getattr(failure, "misses", ())
        if not by_form and (gap := reference.blind_spot(model.proto)):
            self.evidence.append(f"reference is not asked, since {gap}")
        else:
            witnesses.append(Backend.resolve("reference"))
        return {
            witness.name: self._attempt(f"on {witness.name}", model, witness, False)
            for witness in witnesses
            if (witness.function, witness.providers) != (own.function, own.providers)
        }

    def _attempt(
        self, label: str, model: StoredModel, backend: Backend, optimize: bool = True
    ) -> Failure | None:
        """How the failing input fares with one thing changed; None if it is right."""
        verification = Verification(self._trial, model, backend, optimize=optimize)
        outcome = None
        try:
            if self._trial.job.aim is Aim.STRUCTURE:
                verification.of_structure()
            else:
                verification.of_sample(self._sample)
        except Failure as failure:
            outcome = failure
        except UsageError as error:
            outcome = Failure(Verdict.NO_KERNEL, str(error))
        self._record(label, outcome)
        return outcome

    def _record(self, label: str, outcome: Failure | None) -> None:
        if outcome is None:
            finding = "right"
        elif outcome.verdict is Verdict.MISMATCH and self._fails_alike(outcome):
            finding = "wrong in the same way"
        else:
            finding = f"{outcome.verdict}: {headline(outcome.message)}"
        if len(finding) > _LONGEST_FINDING:
            finding = finding[:_LONGEST_FINDING] + " ..."
        self.evidence.append(f"{label}: {finding}")

    def _fails_alike(self, other: Failure | None, own: Failure | None = None) -> bool:
        """The same wrong values, dtype or shape; or an error where there was an error."""
        own = own or self._failure
        if other is None or other.verdict is not own.verdict:
            return False
        if isinstance(own, SampleFailure) and isinstance(other, SampleFailure) and own.misses:
            return agree(own.actual or [], other.actual or [])
        return own.verdict is not Verdict.MISMATCH or headline(own.message) == headline(
            other.message
        )
