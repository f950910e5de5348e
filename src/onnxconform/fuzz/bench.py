"""Checking programs on one target, in processes that any of them may kill."""

from __future__ import annotations

import hashlib
import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch

from onnxconform.api.check import export_task, exporter_requirements
from onnxconform.backends.interface import Backend
from onnxconform.comparison.comparators import Allclose
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.target import Target
from onnxconform.core.tolerance import Array, Tolerance, largest_magnitude
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.task import Task
from onnxconform.fuzz.experience import Fate
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.program import Program
from onnxconform.isolation.supervisor import Isolation, Job, WorkerLost
from onnxconform.options.parsed import Options
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.verifier.check import Check
from onnxconform.verifier.contract import Interface
from onnxconform.verifier.outcome import Outcome, outcome_of
from onnxconform.verifier.source import ExportOutcome
from onnxconform.verifier.workspace import Activity, Checkpoint, Progress, Workspace

T = TypeVar("T")
Losses = Mapping[str, tuple[Verdict, str]]
"""By checkpoint, the verdict and the message of each step that has cost a process."""
REFUSALS = (Verdict.UNSUPPORTED, Verdict.NO_KERNEL)
# A job starts again after each loss. After this many, it shrinks no further.
_MOST_LOSSES = 24
_LARGE, _MOST_SCALE = 50, 10
_LEAST_ATOL = {"float16": 3e-2, "float32": 1e-4, "float64": 1e-5}
_HEARTBEAT_SECONDS = 0.5
_SHARE_OF_THE_LIMIT, _LEAST_SECONDS = 0.2, 5
_STRAY_CRASH = "a crash did not happen again; an earlier program may have corrupted the memory"


class Gross(Tolerance):
    """Random programs cancel digits all the time, so a tiny output is not held to its own scale."""

    def bounds(self, expected: Array, usual_magnitude: float = 0.0) -> tuple[float, float]:
        rtol, atol = super().bounds(expected, usual_magnitude)
        least = _LEAST_ATOL.get(expected.dtype.name, 0)
        # As where a Fourier transform of large values is zero.
        scale = min(max(largest_magnitude(expected) / _LARGE, 1), _MOST_SCALE)
        return rtol, max(atol, least * (scale if expected.dtype.name == "float32" else 1))


def is_differential(target: Target) -> bool:
    """With passes or another backend, it is charged only with what those change."""
    return bool(target.passes) or target != target.at_home


@dataclass(frozen=True)
class Setup:
    """A target, and what its names stand for."""

    target: Target
    options: Mapping[str, Any]
    warm: bool = True

    def task(self, listing: Listing) -> Task:
        example, *others = (tuple(map(torch.from_numpy, call)) for call in listing.calls)
        options = Options.parse({**self.options, **options_of(listing), "test_with_inputs": others})
        return export_task(listing.build(), example, None, options, warm=self.warm)


def options_of(listing: Listing) -> dict[str, Any]:
    """Without a wrapper or probes, so that a few lines of script can do the same."""
    axes = {"dynamic_axes": listing.dynamic_axes} if listing.dynamic_axes else {}
    folding = {} if listing.program.is_optimized else {"do_constant_folding": False}
    return {"flatten": False, "probe": False, **axes, **folding}


@dataclass(frozen=True)
class Observed:
    fate: Fate
    failure: Failure | None = None
    outcome: Outcome | None = None
    """With the exported model first among its models. None if the export gave none."""

    def is_like(self, other: Observed) -> bool:
        """Shrinking changes which outputs there are, so the one that differs does not count."""
        if self.failure is None or other.failure is None:
            return False
        return self.fate is other.fate and is_same_failure(self.failure, other.failure)


def is_same_failure(first: Failure, second: Failure) -> bool:
    return first.signature._replace(output="") == second.signature._replace(output="")


class Bench:
    """A job that has cost a process is run again, and is then told how that step ended."""

    def __init__(self, setup: Setup, losses: Losses, workspace: Workspace) -> None:
        self.setup, self.workspace = setup, workspace
        self.losses = losses
        self._losses_met = 0
        self._seen: dict[str, Observed] = {}

    @property
    def checks(self) -> int:
        return len(self._seen)

    def observe(self, program: Program) -> Observed:
        listing = Listing(program)
        inputs = [(x.dtype, x.shape, x.tobytes()) for x in program.inputs.values()]
        key = digest(listing.module, inputs, program.dynamic_size, program.is_optimized)
        if key not in self._seen:
            is_spent = self._losses_met >= _MOST_LOSSES
            self._seen[key] = Observed(Fate.DROPPED) if is_spent else self._observe(listing, key)
        return self._seen[key]

    def export(self, check: Check, key: str) -> ExportOutcome | Failure:
        export = self._guarded(f"export {key}", lambda: check.source.produce(self.workspace))
        if not isinstance(export, Failure) and isinstance(export.outcome, Failure):
            return export.outcome
        return export

    def verify(self, check: Check, export: ExportOutcome, key: str) -> Outcome:
        outcome = self._guarded(key, lambda: outcome_of(check, export, self.workspace))
        if isinstance(outcome, Failure):
            return Outcome(check, [export.model], failure=outcome)
        return outcome

    def _observe(self, listing: Listing, key: str) -> Observed:
        check: Check = self.setup.task(listing).build(self.workspace)
        # A wrong declaration is found by what it breaks, under the id that baselines have for it.
        assert isinstance(check.contract, Interface)
        contract = replace(check.contract, checks_declarations=False)
        check = check.but(comparator=Allclose(Gross()), contract=contract, is_straight_line=True)
        if isinstance(export := self.export(check, key), Failure):
            return Observed(self._fate(export, at_home=True), export)
        if is_differential(self.setup.target):
            plain = check.but(passes=(), backend=Backend.resolve(Target.backend))
            outcome = self.verify(plain, export, f"at home {key}")
            if outcome.failure:
                return Observed(self._fate(outcome.failure, at_home=True), outcome.failure, outcome)
        outcome = self.verify(check, export, key)
        return Observed(self._fate(outcome.failure, at_home=False), outcome.failure, outcome)

    def _fate(self, failure: Failure | None, *, at_home: bool) -> Fate:
        if failure is None:
            return Fate.PASSED
        if failure.verdict is Verdict.INCONCLUSIVE:
            return Fate.DROPPED
        if failure.verdict in REFUSALS:
            return Fate.REFUSED
        return Fate.INHERITED if at_home and is_differential(self.setup.target) else Fate.FAILED

    def _guarded(self, key: str, step: Callable[[], T]) -> T | Failure:
        if key in self.losses:
            verdict, message = self.losses[key]
            self._losses_met += 1
            return Failure(
                verdict, Stage.EXPORT if key.startswith("export") else Stage.RUN, message
            )
        self.workspace.report(Checkpoint(key))
        result = step()
        self.workspace.report(Checkpoint())
        return result


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass
class _Heartbeat:
    """Where a job died matters only if it is taken up again. The others just keep their clock."""

    report: Callable[[Progress], None]
    last: float = field(default_factory=time.monotonic)

    def __call__(self, progress: Progress) -> None:
        if isinstance(progress, Checkpoint) and time.monotonic() > self.last + _HEARTBEAT_SECONDS:
            self.last = time.monotonic()
            self.report(progress)


Work = Callable[[Callable[[], Bench]], T]
"""It does the same each time, so that it can be started again after a crash."""


def _on_a_bench(
    setup: Setup, losses: Losses, work: Work[T], resumes: bool, workspace: Workspace
) -> T:
    workspace.report(Checkpoint())
    if not resumes:
        workspace = replace(workspace, report=_Heartbeat(workspace.report))
    torch.set_num_threads(1)  # The tensors are tiny, and each core has a worker.
    with as_for_a_check():
        return work(lambda: Bench(setup, losses, workspace))


class Workers:
    """Several isolated processes, each with a thread that waits on it."""

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self.timeout = count, timeout
        self._all = [Isolation() for _ in range(count)]
        self._idle: queue.LifoQueue[Isolation] = queue.LifoQueue()
        for isolation in self._all:
            self._idle.put(isolation)
        self._threads = ThreadPoolExecutor(count)
        self._is_closed = False

    def submit(self, work: Callable[[Isolation], T]) -> Future[T]:
        def with_a_process() -> T:
            isolation = self._idle.get()
            try:
                return work(isolation)
            finally:
                self._idle.put(isolation)

        return self._threads.submit(with_a_process)

    def finish(self, setup: Setup, work: Work[T]) -> T:
        """Carry it out in the next free process, and wait for that."""
        return self.submit(partial(self.carry_out, setup, work, notes=[], resume=True)).result()

    def carry_out(
        self, setup: Setup, work: Work[T], isolation: Isolation, notes: list[str], *, resume: bool
    ) -> T:
        """With `resume`, start the work again after each check that kills its process.

        Raises `WorkerLost` without it, or if that happens between checks, where only eager runs.
        """
        losses: dict[str, tuple[Verdict, str]] = {}
        timeout, needs = self.timeout, exporter_requirements(Options.parse(setup.options))
        needs = replace(needs, modules=[__name__, *needs.modules])
        while not self._is_closed:
            place = _Place()
            job = Job(partial(_on_a_bench, setup, losses, work, resume), timeout, needs)
            with isolation.run(job, place) as outcome:
                if not isinstance(outcome, WorkerLost):
                    return outcome
            if resume and outcome.verdict is Verdict.CRASH and not losses:
                again = isolation.retry(job)
                if again is not None and not isinstance(again, WorkerLost):
                    notes.append(_STRAY_CRASH)
                    return again
            if not (resume and place.checkpoint):
                raise outcome
            losses[place.checkpoint] = outcome.verdict, outcome.during(place.activity)
            if outcome.verdict is Verdict.TIMEOUT:
                # Shrinking a hang waits for it many times. The write-up has the whole limit.
                timeout = max(_SHARE_OF_THE_LIMIT * self.timeout, min(self.timeout, _LEAST_SECONDS))
        raise CancelledError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for isolation in self._all:
            isolation.stop()
        self._threads.shutdown()
        for isolation in self._all:  # A thread may have started another process meanwhile.
            isolation.stop()


def last_line(error: Exception) -> str:
    """How a job ended that `carry_out` could not finish: a death, or the end of a traceback."""
    return str(error).strip().rpartition("\n")[2]


@dataclass
class _Place:
    """How far a job has got."""

    checkpoint: str = ""
    activity: str = ""

    def __call__(self, progress: Progress) -> None:
        if isinstance(progress, Checkpoint):
            self.checkpoint = progress.name
        elif isinstance(progress, Activity):
            self.activity = progress.name
