"""Fuzzing one target: handing out programs, learning from them, and collecting the findings.

Results are taken in by number, and a program is steered by a number of results that depends on
its own number alone. So the programs of a seed are the same however many workers run them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.fuzz.aim import Aim
from onnxconform.fuzz.bench import last_line
from onnxconform.fuzz.experience import Experience, Fate
from onnxconform.fuzz.exploration import Attempt, Exploration, Failing
from onnxconform.fuzz.findings import Finding, KnownFaults, WriteUp
from onnxconform.fuzz.program import Program
from onnxconform.isolation.supervisor import Isolation, WorkerLost

# Programs come in rounds, and each round is steered by those before the last. Early rounds are
# short so as to learn soon, and later ones long so that many workers have enough to do.
_SHORTEST_ROUND, _LONGEST_ROUND = 8, 128
_MOST_IN_A_JOB = 8
_ENDED_EARLY = "the run ended early, since it has a finding; --programs or --record goes on"


@dataclass
class CampaignStats:
    fates: Counter[Fate] = field(default_factory=Counter)
    exported: int = 0
    checks: int = 0
    """Of programs and of their shrunk versions."""
    graph_pairs: int = 0
    findings: list[Finding] = field(default_factory=list)
    stray_crashes: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)

    @property
    def programs(self) -> int:
        return self.fates.total()


class Campaign:
    def __init__(
        self,
        write_up: WriteUp,
        known: KnownFaults,
        seed: str,
        aim: Aim | None = None,
        plan: Sequence[Program] = (),
        most_checks: float = math.inf,
    ) -> None:
        """With an aim, the first programs are those of its plan.

        Once it has a new finding it ends soon after `most_checks`, most of which then go to
        shrinking the same fault again.
        """
        self._aim, self._plan, self._most_checks = aim, plan, most_checks
        self._spent_at = math.inf
        """The first snapshot by which those were spent."""
        self.stats = CampaignStats()
        self._write_up, self._workers = write_up, write_up.workers
        self._known, self._seed = known, seed
        self._experience = Experience()
        for trap in known.traps:
            self._experience.avoid(trap)
        self._started = 0
        self._exploring: dict[int, Future[list[Attempt]]] = {}
        """By the number of their first program."""
        self._writing: dict[Future[tuple[Program, Result]], Finding] = {}
        self._round_starts = [0, 0, _SHORTEST_ROUND]
        """Of the round before that of the next program, of that round, and of the one after."""
        self._snapshots: dict[int, Path] = {}
        """The experience after so many programs, for the workers to read."""

    def run(
        self,
        goes_on: Callable[[int], bool],
        announce: Callable[[Finding], None],
        show: Callable[[CampaignStats], None],
    ) -> CampaignStats:
        """`goes_on` is given the number of programs so far. Those that are begun are finished."""
        with tempfile.TemporaryDirectory(prefix="onnxconform-") as folder:
            self._folder = Path(folder)
            self._save_experience()
            while True:
                self._hand_out(goes_on)
                if not self._exploring and not self._writing:
                    return self.stats
                if not self._next_is_done() and (running := self._running()):
                    wait(running, timeout=1, return_when=FIRST_COMPLETED)
                while self._next_is_done():
                    for attempt in self._exploring.pop(self.stats.programs).result():
                        self._take_in(attempt)
                for written in [future for future in self._writing if future.done()]:
                    finding = self._writing.pop(written)
                    finding.program, finding.result = written.result()
                    announce(finding)
                show(self.stats)

    def _running(self) -> list[Future[Any]]:
        futures: list[Future[Any]] = [*self._exploring.values(), *self._writing]
        return [future for future in futures if not future.done()]

    def _next_is_done(self) -> bool:
        future = self._exploring.get(self.stats.programs)
        return future is not None and future.done()

    def _hand_out(self, goes_on: Callable[[int], bool]) -> None:
        """Only a few jobs at a time, so that a finding need not wait long to be written up."""
        jobs_at_a_time = 2 * self._workers.count
        for _ in range(jobs_at_a_time - len(self._running())):
            steered_by, start, end = self._round_starts
            size = min(max((end - start) // jobs_at_a_time, 1), _MOST_IN_A_JOB)
            first = self._started
            count = len(list(itertools.takewhile(goes_on, range(first, min(first + size, end)))))
            if steered_by not in self._snapshots or not count:
                return
            if steered_by >= self._spent_at:
                self.stats.notes[_ENDED_EARLY] = 1
                return
            numbers = range(first, first + count)
            planned = dict(enumerate(self._plan[first : first + count], first))
            job = Exploration(self._seed, numbers, self._snapshots[steered_by], self._aim, planned)
            self._exploring[first] = self._workers.submit(functools.partial(self._explore, job))
            self._started += count
            if self._started == end:
                length = min(max(end // 8, _SHORTEST_ROUND), _LONGEST_ROUND)
                self._round_starts = [start, end, end + length]

    def _explore(self, job: Exploration, isolation: Isolation) -> list[Attempt]:
        notes: list[str] = []
        # Several programs are better taken apart than run again for each crash of one.
        setup, is_alone = self._write_up.setup, len(job.numbers) == 1
        try:
            first, *others = self._workers.carry_out(setup, job, isolation, notes, resume=is_alone)
            return [
                dataclasses.replace(first, notes=(*notes,), stray_crash="".join(notes)),
                *others,
            ]
        except (WorkerLost, RuntimeError) as error:  # Not even one of ours may end a night's run.
            how = last_line(error)
            crash = how if isinstance(error, WorkerLost) and error.verdict is Verdict.CRASH else ""
        if is_alone:
            note = f"a program was dropped: {how}"
            return [Attempt(Fate.DROPPED, has_cost_a_process=True, notes=(note,))]
        singly = (dataclasses.replace(job, numbers=range(n, n + 1)) for n in job.numbers)
        first, *others = (x for each in singly for x in self._explore(each, isolation))
        if not any(x.has_cost_a_process or x.notes for x in (first, *others)):
            note = f"this did not happen again: {how}"
            first = dataclasses.replace(first, notes=(note,), stray_crash=crash)
        return [first, *others]

    def _take_in(self, attempt: Attempt) -> None:
        stats = self.stats
        self._experience.learn(attempt.tried)
        stats.fates[attempt.fate] += 1
        stats.exported += attempt.is_exported
        stats.checks += attempt.checks
        stats.graph_pairs = len(self._experience.graph_pairs)
        stats.stray_crashes += filter(None, [attempt.stray_crash])
        stats.notes.update(attempt.notes)
        if attempt.failing:
            self._experience.avoid(attempt.failing.trap)
            if attempt.fate is Fate.FAILED:
                self._file(attempt.failing)
        if stats.programs in self._round_starts:
            self._save_experience()

    def _file(self, failing: Failing) -> None:
        entry = self._known.entry_for(failing)
        # A known fault never takes in a new one, whatever they have in common.
        alike = [each for each in self.stats.findings if each.result.known == bool(entry)]
        earlier = next((each for each in alike if each.explains(failing.trap.cause)), None)
        if earlier is None and entry is None:
            earlier = next((each for each in alike if each.root.is_shared_with(failing.root)), None)
        if earlier:
            earlier.take_in(failing)
            return
        result = Result(failing.verdict, message=failing.message)
        finding = Finding(failing.trap.cause, failing.program, result, failing.root)
        self.stats.findings.append(finding)
        if entry:
            finding.result = result.recognised_as(entry.failure)
        else:
            work = functools.partial(self._write_up, failing)
            self._writing[self._workers.submit(work)] = finding

    def _save_experience(self) -> None:
        programs = self.stats.programs
        is_failing = any(not finding.result.known for finding in self.stats.findings)
        if is_failing and self.stats.checks >= self._most_checks:
            self._spent_at = min(self._spent_at, programs)
        self._snapshots[programs] = self._folder / f"{programs}.pickle"
        self._snapshots[programs].write_bytes(pickle.dumps(self._experience))
        # No program that is unfinished, or yet to begin, is steered by any but the last two.
        for old in sorted(self._snapshots)[:-2]:
            self._snapshots.pop(old).unlink()
