"""One cause of failure, from its first program to its bundle."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from onnxconform.core.result import Result
from onnxconform.core.shell import command_line
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.execution.isolation import Isolation, WorkerLost
from onnxconform.execution.runner import run_isolated
from onnxconform.fuzz.bench import Setup
from onnxconform.fuzz.causes import Cause
from onnxconform.fuzz.jobs import Failing, Polish
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.repro import attachments_for
from onnxconform.fuzz.workers import Workers, last_line
from onnxconform.results.bundle import SCRIPT_FILE
from onnxconform.results.records import Record


@dataclass(eq=False)
class Finding:
    cause: Cause
    program: Program
    result: Result
    """For a new finding, that of an ordinary check once it is written up."""
    count: int = 1
    """Of the programs that failed for this cause."""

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
        program = self._polished(failing, isolation, notes)
        listing = Listing(program)
        policy = dataclasses.replace(
            self.workers.policy,
            records_operators=True,
            artifacts=self.artifacts,
            title=f"{failing.trap.cause.case}-{self.setup.target}",
            command=self.command,
            attachments=attachments_for(listing, self.setup, failing),
        )
        result = run_isolated(self.setup.task(listing), policy, isolation)
        if result.ok and failing.verdict is Verdict.CRASH:
            evidence = ("again, as an ordinary check: right",)
            result = Result(Verdict.CRASH, Blame.UNKNOWN, failing.message, evidence)
        return program, result.noting(*notes)

    def _polished(self, failing: Failing, isolation: Isolation, notes: list[str]) -> Program:
        if failing.verdict is Verdict.TIMEOUT:  # Each step would be waited out.
            return failing.program
        try:
            job = Polish(setup=self.setup, program=failing.program)
            return self.workers.carry_out(job, isolation, notes)
        except (WorkerLost, RuntimeError) as error:
            notes.append(f"its shapes and values were not shrunk: {last_line(error)}")
            return failing.program
