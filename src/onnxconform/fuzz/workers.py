"""The fuzzer's isolated processes, and their jobs: to try a few programs, or to polish one."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import queue
import random
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import torch

from onnxconform.api.check import warm_up_exporter
from onnxconform.core.failure import Signature
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.task import Job
from onnxconform.exporters.cache.warm import modules_for
from onnxconform.fuzz.bench import Bench, Losses, Setup
from onnxconform.fuzz.causes import Cause, symptom_of
from onnxconform.fuzz.experience import (
    Experience,
    Fate,
    Guide,
    Translation,
    Trap,
    Tried,
    adjacent_pairs,
)
from onnxconform.fuzz.generator import lone_statement, random_program
from onnxconform.fuzz.operators import FORMS, Form
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.shrinker import Shrinker
from onnxconform.fuzz.subgraphs import cause_in_the_graph
from onnxconform.isolation.supervisor import Isolation, WorkerLost
from onnxconform.options.keywords import Options
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.verifier.workspace import Activity, Checkpoint, Progress, Workspace

T = TypeVar("T")
_LONE_STATEMENT_EVERY = 2
_HEARTBEAT_SECONDS = 0.5
_SHARE_OF_THE_LIMIT, _LEAST_SECONDS = 0.2, 5
_STRAY_CRASH = "a crash did not happen again; an earlier program may have corrupted the memory"


@dataclass(frozen=True)
class Failing:
    """A shrunk program, and how it fails."""

    program: Program
    output_dtypes: tuple[str, ...]
    trap: Trap
    signature: Signature
    message: str

    @property
    def verdict(self) -> Verdict:
        return self.signature.verdict


@dataclass(frozen=True)
class Attempt:
    """What came of one program."""

    fate: Fate
    is_exported: bool = False
    tried: Tried = field(default_factory=Tried)
    failing: Failing | None = None
    checks: int = 0
    has_cost_a_process: bool = False
    stray_crash: str = ""
    """How a process died that did not when it ran the same again."""
    notes: tuple[str, ...] = ()


@dataclass
class _Heartbeat:
    """Where a job died matters only if it is taken up again. The others just keep their clock."""

    report: Callable[[Progress], None]
    last: float = field(default_factory=time.monotonic)

    def __call__(self, progress: Progress) -> None:
        if isinstance(progress, Checkpoint) and time.monotonic() > self.last + _HEARTBEAT_SECONDS:
            self.last = time.monotonic()
            self.report(progress)


@dataclass(frozen=True, kw_only=True)
class BenchJob(Job[T]):
    """It does the same each time it is run, so that it can be taken up again after a crash."""

    setup: Setup
    losses: Losses = field(default_factory=dict)

    @property
    def is_worth_repeating(self) -> bool:
        return True

    @abstractmethod
    def run_on(self, new_bench: Callable[[], Bench]) -> T: ...

    def run(self, policy: RunPolicy, workspace: Workspace) -> T:
        workspace.report(Checkpoint())
        if not self.is_worth_repeating:
            workspace = dataclasses.replace(workspace, report=_Heartbeat(workspace.report))
        torch.set_num_threads(1)  # The tensors are tiny, and each core has a worker.
        with as_for_a_check():
            return self.run_on(lambda: Bench(self.setup, self.losses, workspace))

    @property
    def modules(self) -> list[str]:
        return [*super().modules, *modules_for(self.setup.options["exporter"])]

    def warm_up(self) -> None:
        warm_up_exporter(Options.parse(self.setup.options))


@dataclass(frozen=True, kw_only=True)
class Explore(BenchJob[list[Attempt]]):
    seed: str
    numbers: range
    experience: Path

    @property
    def is_worth_repeating(self) -> bool:
        """Several programs are better taken apart than run again for each crash of one."""
        return len(self.numbers) == 1

    def run_on(self, new_bench: Callable[[], Bench]) -> list[Attempt]:
        return [self._attempt(number, new_bench()) for number in self.numbers]

    def _attempt(self, number: int, bench: Bench) -> Attempt:
        guide = _loaded(self.experience)
        rng = random.Random(f"{self.seed} {number}")
        form = self._form_to_survey(number)
        alone = lone_statement(form, rng, guide) if form else None
        program, tried = alone or random_program(rng, guide)
        seen = bench.observe(program)
        failing = None
        if seen.failure:
            failing = shrunk(Shrinker(bench, program, seen), bench, guide.experience)
            tried.failed = [statement.form for statement in failing.program.statements]
        elif seen.outcome:
            tried.passed = [statement.form for statement in program.statements]
            tried.graph_pairs = adjacent_pairs(seen.outcome.models[0].proto)
        exported = seen.outcome.models[0].proto if seen.outcome else None
        if form and alone and exported and (translation := Translation.of(exported)):
            tried.translations[form.code] = translation
        is_exported, has_lost = exported is not None, bool(self.losses)
        return Attempt(seen.fate, is_exported, tried, failing, bench.checks, has_lost)

    def _form_to_survey(self, number: int) -> Form | None:
        """Some of the first programs are each form by itself, in an order of the seed's."""
        turn, is_between = divmod(number, _LONE_STATEMENT_EVERY)
        if is_between or turn >= len(FORMS):
            return None
        return random.Random(self.seed).sample(FORMS, len(FORMS))[turn]


@dataclass(frozen=True, kw_only=True)
class Polish(BenchJob[Program]):
    program: Program

    def run_on(self, new_bench: Callable[[], Bench]) -> Program:
        bench = new_bench()
        shrinker = Shrinker(bench, self.program, bench.observe(self.program))
        shrinker.polish()
        return shrinker.program


def shrunk(shrinker: Shrinker, bench: Bench, experience: Experience) -> Failing:
    """It stops as soon as the program is one of a kind that has failed before."""
    shrinker.cut_statements()
    if (trap := _recognised(shrinker, experience)) is None:
        shrinker.remove_traits()
        trap = _recognised(shrinker, experience) or _new_trap(shrinker, bench)
    failure = shrinker.failure
    dtypes = shrinker.output_dtypes
    return Failing(shrinker.program, dtypes, trap, failure.signature, failure.message)


def _recognised(shrinker: Shrinker, experience: Experience) -> Trap | None:
    return experience.recognise(shrinker.pattern, shrinker.observed.fate, shrinker.failure)


def _new_trap(shrinker: Shrinker, bench: Bench) -> Trap:
    failure = shrinker.failure
    fate, outcome, cause = shrinker.observed.fate, shrinker.observed.outcome, None
    if fate is Fate.FAILED and outcome and not shrinker.fails_with_any_operator():
        cause = cause_in_the_graph(bench, outcome)
    trigger = shrinker.pattern if cause else shrinker.generalized()
    return Trap(trigger, fate, symptom_of(failure), cause or Cause.of(failure, trigger))


@functools.lru_cache(maxsize=2)
def _loaded(file: Path) -> Guide:
    return Guide(pickle.loads(file.read_bytes()))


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
