"""Holding one ONNX model to eager PyTorch: the contract, the checker, then each sample."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from onnxconform.backends.interface import Backend, Session
from onnxconform.core.compare import Miss, compare, describe_misses
from onnxconform.core.result import EXAMPLE_PASSED, Blame, Failure, Verdict
from onnxconform.core.tolerance import Array
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.validity import checked
from onnxconform.harness.contract import require_contract, require_fit
from onnxconform.harness.job import Aim
from onnxconform.harness.probes import Probes, describe_probe, is_out_of_domain
from onnxconform.harness.rounding import beyond_rounding
from onnxconform.harness.samples import Sample
from onnxconform.harness.trial import Trial
from onnxconform.pytorch.watching import FirstOfTies
from onnxconform.results.bundle import Exhibit


class SampleFailure(Failure):
    """A failure on one input, with the outputs if there were any."""

    def __init__(
        self,
        verdict: Verdict,
        message: str,
        sample: Sample,
        actual: Sequence[Array] | None = None,
        misses: Sequence[Miss] = (),
    ) -> None:
        super().__init__(verdict, message)
        self.sample = sample
        self.actual = actual
        self.misses = misses


class Verification:
    """One model on one backend. Its methods raise a `Failure`, and add to `notes`."""

    def __init__(
        self, trial: Trial, model: StoredModel, backend: Backend, *, optimize: bool = True
    ) -> None:
        self.notes: list[str] = []
        self._trial = trial
        self._model = model
        self._backend = backend
        self._optimize = optimize
        self._noted_rounding = False

    def of_structure(self) -> None:
        with self._accepted():
            pass

    def of_everything(self) -> list[Array]:
        """Returns the outputs for the example."""
        example, *others = self._trial.given_samples
        with self._accepted():
            session = self._load()
            outputs = self._run(session, example)
            self._judge(example, outputs)
            probes = Probes(self._trial, self._model.proto)
            for sample in itertools.chain(others, probes):
                require_fit(self._trial, self._model.proto, sample)
                self._try(session, sample)
            self.notes += probes.notes
        return outputs

    def of_sample(self, sample: Sample) -> None:
        with self._accepted():
            self._judge(sample, self._run(self._load(), sample))

    @contextlib.contextmanager
    def _accepted(self) -> Iterator[None]:
        self._trial.enter("onnx.checker", Blame.UNKNOWN)
        require_contract(self._trial, self._model.proto)
        with checked(self._model, self.notes):
            yield

    def _load(self) -> Session:
        self._announce(f"the loading of the model by {self._backend.name}", self._trial.example)
        session = self._backend.load(self._model, optimize=self._optimize)
        self.notes += session.notes
        return session

    def _run(self, session: Session, sample: Sample) -> list[Array]:
        self._announce(f"the run by {self._backend.name} on {sample.label}", sample)
        try:
            actual = session.run(self._trial.feeds(self._model.proto, sample))
        except Failure as failure:
            raise SampleFailure(failure.verdict, failure.message, sample) from failure
        self._trial.enter("the eager run", Blame.MODEL)
        return actual

    def _announce(self, stage: str, sample: Sample) -> None:
        self._trial.enter(stage, Blame.RUNTIME)
        if self._trial.options.artifacts:
            self._trial.report(exhibit(self._trial, self._model, sample))

    def _try(self, session: Session, sample: Sample) -> None:
        try:
            self._judge(sample, self._run(session, sample))
        except SampleFailure as failure:
            if sample.generated and is_out_of_domain(self._trial, sample):
                return
            if sample.generated:
                failure.message += "\n" + describe_probe(self._trial, sample)
            else:
                failure.message += f"\nthe input was {sample.label}; {EXAMPLE_PASSED}"
            raise

    def _judge(self, sample: Sample, actual: list[Array]) -> None:
        tolerance = self._trial.tolerance
        difference = compare(sample.expected, actual, tolerance)
        if difference is None:
            return
        if not difference.misses:
            raise SampleFailure(Verdict.MISMATCH, difference.message, sample, actual)
        if self._trial.job.aim is Aim.SHAPES:
            return
        if self._differs_only_in_ties(sample, actual):
            self.notes.append("topk orders equal values differently, which PyTorch leaves open")
            return
        misses = difference.misses
        if errors := beyond_rounding(self._trial.subject, sample, self._model.proto, misses):
            if not tolerance.binding:
                difference = describe_misses(sample.expected, errors, tolerance)
            raise SampleFailure(Verdict.MISMATCH, difference.message, sample, actual, errors)
        if not self._noted_rounding:  # Once is enough: the probes would only repeat it.
            self._noted_rounding = True
            count = sum(miss.where.size for miss in misses)
            self.notes.append(
                f"{count} values miss the tolerance by rounding alone ({sample.label})"
            )
        # The caller chose the tolerance for their own inputs, not for ones 8 times as large.
        if tolerance.binding and not sample.generated:
            failure = SampleFailure(Verdict.MISMATCH, difference.message, sample, actual)
            failure.blame = Blame.UNKNOWN  # Nobody did wrong, but the caller asked for more.
            raise failure

    def _differs_only_in_ties(self, sample: Sample, actual: list[Array]) -> bool:
        subject = self._trial.subject
        model, call = subject.copy(sample.tensors)
        try:
            with FirstOfTies() as watcher:
                outputs = subject.run_copy(model, call)
        except Exception:  # The model may be one that cannot be watched, such as a scripted one.
            return False
        return watcher.used and compare(outputs, actual, self._trial.tolerance) is None


def exhibit(trial: Trial, model: StoredModel | None, sample: Sample) -> Exhibit:
    """What a bundle needs to run this sample again."""
    return Exhibit(
        model=model,
        inputs=trial.feeds(model.proto, sample) if model else {},
        expected=sample.expected,
        tolerance=trial.tolerance,
        target=trial.target,
    )
