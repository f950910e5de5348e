"""Several isolated processes, each with a thread that waits on it."""

from __future__ import annotations

import dataclasses
import queue
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

from onnxconform.core.verdicts import Verdict
from onnxconform.execution.isolation import Isolation, WorkerLost
from onnxconform.execution.policy import RunPolicy
from onnxconform.fuzz.jobs import BenchJob
from onnxconform.verifier.workspace import Activity, Checkpoint, Progress

T = TypeVar("T")
_SHARE_OF_THE_LIMIT, _LEAST_SECONDS = 0.2, 5
_STRAY_CRASH = "a crash did not happen again; an earlier program may have corrupted the memory"


class Workers:
    def __init__(self, count: int, timeout: float) -> None:
        self.count = count
        self.policy = RunPolicy(timeout=timeout)
        # Shrinking a hang waits for it many times. What is left is confirmed with the whole limit.
        shorter = max(_SHARE_OF_THE_LIMIT * timeout, min(timeout, _LEAST_SECONDS))
        self._impatient = RunPolicy(timeout=shorter)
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

    def carry_out(self, job: BenchJob[T], isolation: Isolation, notes: list[str]) -> T:
        """Take the job up again after each check that kills its process.

        Raises `WorkerLost` if that happens between checks, where only eager is at work, or in a
        job that is not worth repeating.
        """
        first_crash, policy = None, self.policy
        while not self._is_closed:
            place = _Place()
            with isolation.run(job, policy, place) as outcome:
                if not isinstance(outcome, WorkerLost):
                    notes += [_STRAY_CRASH] if first_crash and not job.losses else []
                    return outcome
            if not job.is_worth_repeating:
                raise outcome
            if outcome.verdict is Verdict.CRASH and not first_crash and not job.losses:
                first_crash = outcome  # It counts only if it happens in a new process too.
            elif place.checkpoint:
                loss = outcome.verdict, outcome.during(place.activity)
                job = dataclasses.replace(job, losses={**job.losses, place.checkpoint: loss})
                if outcome.verdict is Verdict.TIMEOUT:
                    policy = self._impatient
            else:
                raise outcome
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
