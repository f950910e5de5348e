"""One cause of failure: whether a baseline knows it, and otherwise its write-up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from onnxconform.baselines.entries import Baseline, Entry, shipped_baselines
from onnxconform.bundles.writing import SCRIPT_FILE, Bundler
from onnxconform.core.result import Result
from onnxconform.core.shell import command_line
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.execution.runner import run_isolated
from onnxconform.execution.task import RunPolicy
from onnxconform.fuzz.bench import REFUSALS, Setup, Workers, is_differential, last_line
from onnxconform.fuzz.causes import Cause
from onnxconform.fuzz.experience import Fate, Trap
from onnxconform.fuzz.exploration import Failing, polished
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.repro import graph_file, script_for
from onnxconform.fuzz.roots import Root
from onnxconform.fuzz.subgraphs import Subgraph
from onnxconform.isolation.supervisor import Isolation, WorkerLost
from onnxconform.results.records import Record

_STEERING = "fuzz.toml"
"""Programs keep away from its faults, so a change to it changes the programs of every seed."""
Entries = Sequence[tuple[Entry, Sequence[Cause]]]


@dataclass(frozen=True)
class KnownFaults:
    entries: Entries = ()
    traps: Sequence[Trap] = ()
    """From shipped entries alone: recording a run must not change the programs of its seed."""
    shipped: Entries = ()
    is_inherited: Callable[[Failing], bool] = lambda _: True
    """Whether the exporter that the shipped entries are about has this very failure."""

    @classmethod
    def of(
        cls, target: Target, own: Sequence[Baseline], family: str | None, *, is_aimed: bool = False
    ) -> KnownFaults:
        """`family` is the built-in exporter whose shipped entries apply, if any do."""
        entries = list(_entries(own, target))
        if family is None:
            return cls(entries)
        as_built_in = dataclasses.replace(target, exporter=family)
        # An aimed run is not steered. It has traps only so as not to shrink what is known.
        steering = [
            x for x in shipped_baselines() if is_aimed or Path(x.source[0]).name == _STEERING
        ]
        traps = list(_traps(steering, as_built_in, is_extended=as_built_in != target))
        shipped = (
            () if is_differential(target) else list(_entries(shipped_baselines(), as_built_in))
        )
        return cls(entries, traps, shipped)

    def entry_for(self, failing: Failing) -> Entry | None:
        """None also where an entry of the user's for a pass cancels the shipped ones."""
        if own := _entry_for(failing, self.entries):
            return None if own.failure.verdict is Verdict.PASS else own
        shipped = _entry_for(failing, self.shipped)
        return shipped if shipped and self.is_inherited(failing) else None


def _entry_for(failing: Failing, entries: Entries) -> Entry | None:
    """One that names its cause, or a more general one."""
    cause = failing.trap.cause
    for entry, causes in entries:
        expected = entry.failure
        if any(each.explains(cause) for each in causes) and not entry.excepts(cause.case):
            verdict = expected.verdict  # A fault that corrupts memory has several.
        elif entry.names(cause.case):
            verdict = Verdict.PASS if expected.verdict is Verdict.PASS else failing.verdict
        else:
            continue
        if expected.matches(verdict, failing.message):
            return entry
    return None


def _traps(shipped: Sequence[Baseline], target: Target, *, is_extended: bool) -> Iterator[Trap]:
    plain = dataclasses.replace(target.at_home, passes=())
    for baseline in shipped:
        for entry, causes in _entries([baseline], plain):
            fate = Fate.INHERITED if is_differential(target) else Fate.FAILED
            if entry.failure.verdict in REFUSALS:
                fate = Fate.REFUSED
                # What is refused is never tried again, and another version may have learnt it.
                if is_extended or not baseline.is_current:
                    continue
            yield from (Trap(c.pattern, fate, c.symptom, c) for c in causes if c.pattern)


def _entries(baselines: Sequence[Baseline], target: Target) -> Iterator[tuple[Entry, list[Cause]]]:
    for entry in (entry for baseline in baselines for entry in baseline.entries):
        if entry.covers(target) and entry.fits_installed_versions:
            yield entry, list(filter(None, map(Cause.from_case, entry.cases)))


@dataclass(eq=False)
class Finding:
    cause: Cause
    program: Program
    result: Result
    """For a new finding, that of an ordinary check once it is written up."""
    root: Root = field(default_factory=Root)
    count: int = 1
    """Of the programs that failed for this cause, or for its other signs."""
    other_signs: list[Failing] = field(default_factory=list)
    """Failures with the same root and other ids. A baseline needs each of those."""

    def explains(self, cause: Cause) -> bool:
        own = (self.cause, *(sign.trap.cause for sign in self.other_signs))
        return any(each.explains(cause) for each in own)

    def take_in(self, failing: Failing) -> None:
        self.count += 1
        if not self.explains(failing.trap.cause):
            self.other_signs.append(failing)

    def records_of_other_signs(self, target: Target) -> list[Record]:
        return [
            Record(
                sign.trap.cause.case, target, sign.verdict, self.result.blame, message=sign.message
            )
            for sign in self.other_signs
        ]

    @property
    def is_new(self) -> bool:
        return not self.result.known and not self.result.ok

    @property
    def rank(self) -> tuple[bool, bool, str]:
        """Silent ones first, and then crashes."""
        verdict = self.result.verdict
        return verdict is not Verdict.MISMATCH, verdict is not Verdict.CRASH, self.cause.case

    def record(self, target: Target) -> Record:
        result = self.result
        code = "".join(f"\n  {line}" for line in Listing(self.program).body)
        bundle = result.bundle and result.bundle / SCRIPT_FILE
        return Record(
            self.cause.case,
            target,
            result.verdict,
            result.blame,
            result.known,
            message=result.noting(f"the program is{code}").details,
            repeat=command_line(["python", str(bundle)]) if bundle else "",
            operators=result.operators,
        )


@dataclass(frozen=True)
class WriteUp:
    """Polishes a program, then has it confirmed, diagnosed and bundled as any model would be."""

    setup: Setup
    workers: Workers
    artifacts: Path
    command: str

    def __call__(self, failing: Failing, isolation: Isolation) -> tuple[Program, Result]:
        notes: list[str] = []
        program, subgraph = self._polished(failing, isolation, notes)
        listing = Listing(program)
        policy = RunPolicy(
            timeout=self.workers.timeout,
            records_operators=True,
            artifacts=self.artifacts,
            title=f"{failing.trap.cause.case}-{self.setup.target}",
            command=self.command,
        )
        task, script = self.setup.task(listing), script_for(listing, self.setup, failing)
        if subgraph:
            script = graph_file(script, subgraph, self.setup)
        elif is_differential(self.setup.target):
            notes.append("no part of its graph fails by itself, so there is no script for one")
        assert isinstance(task.leave_bundle, Bundler)
        bundler = dataclasses.replace(task.leave_bundle, script=lambda *_: script)
        result = run_isolated(dataclasses.replace(task, leave_bundle=bundler), policy, isolation)
        if result.ok and failing.verdict is Verdict.CRASH:
            evidence = ("again, as an ordinary check: right",)
            result = Result(Verdict.CRASH, Blame.UNKNOWN, failing.message, evidence)
        return program, result.noting(*notes)

    def _polished(
        self, failing: Failing, isolation: Isolation, notes: list[str]
    ) -> tuple[Program, Subgraph | None]:
        if failing.verdict is Verdict.TIMEOUT:  # Each step would be waited out.
            return failing.program, failing.subgraph
        try:
            work = partial(polished, failing.program)
            program, part = self.workers.carry_out(self.setup, work, isolation, notes, resume=True)
            return program, part or failing.subgraph
        except (WorkerLost, RuntimeError) as error:
            notes.append(f"its shapes and values were not shrunk: {last_line(error)}")
            return failing.program, failing.subgraph
