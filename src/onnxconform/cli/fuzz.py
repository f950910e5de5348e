"""`onnxconform fuzz`: a campaign on each target of the matrix."""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxconform.baselines.entries import FUZZ_CASES, Baseline
from onnxconform.baselines.recording import read_for_recording, record_baseline
from onnxconform.core.errors import UsageError, printable
from onnxconform.core.machine import processes_for
from onnxconform.core.packages import STACK, installed
from onnxconform.core.shell import command_line
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.fuzz.aim import Aim
from onnxconform.fuzz.bench import Setup, Workers, digest
from onnxconform.fuzz.campaign import Campaign, CampaignStats
from onnxconform.fuzz.display import Display, summary
from onnxconform.fuzz.experience import Fate
from onnxconform.fuzz.findings import Finding, KnownFaults, WriteUp
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.wrappers import known_to_a_wrapper
from onnxconform.options.flags import comma_separated, read_seconds
from onnxconform.options.keywords import MATRIX_FLAGS
from onnxconform.options.matrix import Cell, Matrix, packages_of_all
from onnxconform.plugin.selection import Selection, Shard
from onnxconform.results.journal import Plan, ResultsWriter
from onnxconform.results.records import Record

_DEFAULT_PROGRAMS, _MOST_AIMED_PROGRAMS = 1000, 600
_MOST_AIMED_CHECKS = 600
_DEFAULT_TIMEOUT = 30.0
_DEFAULT_ARTIFACTS = "onnxconform-findings"


def main(arguments: argparse.Namespace) -> int:
    matrix = Matrix.from_options({x.name: getattr(arguments, x.key) for x in MATRIX_FLAGS})
    matrix.require_usable()
    with contextlib.ExitStack() as stack:
        fuzzing = _Fuzzing(arguments, matrix.cells(), stack)
        print(printable("\n".join([*matrix.description(), f"seed {arguments.seed}"])), flush=True)
        return fuzzing.run()


@dataclass(frozen=True)
class _Budget:
    programs: float
    seconds: float

    def share_spent(self, programs: int, seconds: float) -> float:
        return max(programs / self.programs if self.programs else 1, seconds / self.seconds)


class _Fuzzing:
    def __init__(
        self, arguments: argparse.Namespace, cells: list[Cell], stack: contextlib.ExitStack
    ) -> None:
        """All that can be wrong with the options is said here, before any file is written."""
        self._arguments, self._cells = arguments, cells
        self._command = command_line(["onnxconform", *arguments.argv])
        self._shard = Shard.parse(arguments.onnx_shard) if arguments.onnx_shard else Shard()
        uses = Selection.read((), comma_separated(arguments.onnx_uses)).uses
        self._aim = Aim.at(uses, str(arguments.seed)) if uses else None
        self._budget = _budget(arguments, self._shard, len(cells))
        self._artifacts = Path(arguments.onnx_artifacts or _DEFAULT_ARTIFACTS).expanduser()
        if self._artifacts.exists() and not self._artifacts.is_dir():
            raise UsageError(f"{self._artifacts} is not a folder, so bundles cannot go there")
        self._record = Path(arguments.onnx_record).expanduser() if arguments.onnx_record else None
        self._baselines = [read_for_recording(self._record)] if self._record else []
        self._baselines += [
            Baseline.read(Path(p).expanduser()) for p in arguments.onnx_baseline or ()
        ]
        timeout = read_seconds(arguments.onnx_timeout or str(_DEFAULT_TIMEOUT))
        count = processes_for("auto" if arguments.workers is None else arguments.workers)
        self._workers = stack.enter_context(Workers(max(count, 1), timeout))
        self._packages = [*STACK, *packages_of_all(cells)]
        self._records: list[Record] = []
        self._other_signs: list[Record] = []
        self._results: ResultsWriter | None = None
        if arguments.onnx_results:
            path, versions = Path(arguments.onnx_results).expanduser(), installed(*self._packages)
            writer = ResultsWriter(path, self._command, versions)
            self._results = stack.enter_context(contextlib.closing(writer))
            self._results.follow(self._plan())
        self._interrupted = stack.enter_context(_deferring_an_interrupt())

    def run(self) -> int:
        untested = []
        for cell in self._cells:
            if not self._interrupted.is_set():
                stats = self._fuzz(cell)
                is_void = not (stats.fates[Fate.PASSED] or stats.findings or stats.stray_crashes)
                untested += [str(cell.target)] if is_void else []
        new = [record for record in self._records if record.is_new]
        if self._record:
            added, _ = record_baseline(self._record, new + self._other_signs, (), self._packages)
            print(printable(f"recorded {self._record}: {added} added"))
        if self._interrupted.is_set():
            raise KeyboardInterrupt
        if untested:
            raise UsageError(f"no program could be run on {', '.join(untested)}")
        return 1 if new and not self._record else 0

    def _fuzz(self, cell: Cell) -> CampaignStats:
        arguments, target, started = self._arguments, cell.target, time.monotonic()
        setup = Setup(target, cell.options, warm=not arguments.onnx_cold)
        notes: list[str] = []
        plan, budget, most_checks = self._aimed_programs(setup, notes), self._budget, math.inf
        if self._aim and arguments.programs is None and arguments.minutes is None:
            budget = _Budget(len(plan), math.inf)
            most_checks = math.inf if self._record else _MOST_AIMED_CHECKS
        campaign = Campaign(
            WriteUp(setup, self._workers, self._artifacts, self._command),
            self._known(cell, setup),
            f"{arguments.seed} {self._shard.number}/{self._shard.count}",
            self._aim,
            plan,
            most_checks,
        )
        campaign.stats.notes.update(notes)

        def spent(programs: int) -> float:
            return budget.share_spent(programs, time.monotonic() - started)

        def announce(finding: Finding) -> None:
            if finding.is_new:
                self._add(finding.record(target))
            display.announce(finding)

        with Display(target) as display:
            stats = campaign.run(
                lambda programs: spent(programs) < 1 and not self._interrupted.is_set(),
                announce,
                lambda stats: display.show(stats, spent(stats.programs)),
            )
        for finding in (finding for finding in stats.findings if finding.result.known):
            self._add(finding.record(target))
        for finding in (finding for finding in stats.findings if finding.is_new):
            self._other_signs += finding.records_of_other_signs(target)
        if stats.stray_crashes:
            self._add(self._of_stray_crashes(target, stats.stray_crashes))
        passed = stats.fates[Fate.PASSED]
        verdict = Verdict.PASS if passed else Verdict.SKIPPED
        case = f"{FUZZ_CASES}programs[seed {arguments.seed}, shard {self._shard.number}]"
        seconds, message = time.monotonic() - started, f"{passed} of {stats.programs} passed"
        self._add(Record(case, target, verdict, seconds=seconds, message=message))
        print(summary(target, stats, seconds), flush=True)
        return stats

    def _aimed_programs(self, setup: Setup, notes: list[str]) -> list[Program]:
        if self._aim is None:
            return []
        count = int(self._arguments.programs or _MOST_AIMED_PROGRAMS)
        plan = self._aim.plan(count, setup, self._workers, notes)
        return plan[self._shard.number - 1 :: self._shard.count]

    def _known(self, cell: Cell, setup: Setup) -> KnownFaults:
        if self._arguments.onnx_no_baseline:
            return KnownFaults()
        is_aimed = self._aim is not None
        if cell.family is None:
            return known_to_a_wrapper(setup, self._baselines, self._workers, is_aimed=is_aimed)
        return KnownFaults.of(cell.target, self._baselines, cell.family, is_aimed=is_aimed)

    def _of_stray_crashes(self, target: Target, crashes: list[str]) -> Record:
        """No program can be named for them, but they are no less a failure."""
        case = f"{FUZZ_CASES}a crash that does not recur"
        baselines = () if self._arguments.onnx_no_baseline else self._baselines
        entries = (entry for baseline in baselines for entry in baseline.entries_for(case))
        is_known = any(entry.applies_to(case, target) for entry in entries)
        return Record(case, target, Verdict.CRASH, Blame.UNKNOWN, is_known, message=crashes[0])

    def _add(self, record: Record) -> None:
        self._records.append(record)
        if self._results:
            self._results.add(record)

    def _plan(self) -> Plan:
        """How many findings there will be is not known, but each target ends with a record."""
        arguments, targets = self._arguments, [cell.target for cell in self._cells]
        aim = self._aim.operators if self._aim else ()
        selection = digest(arguments.seed, arguments.programs, arguments.minutes, targets, *aim)
        return Plan(selection, self._shard.number, self._shard.count, len(targets))


def _budget(arguments: argparse.Namespace, shard: Shard, targets: int) -> _Budget:
    if (written := arguments.minutes) is not None:
        with contextlib.suppress(ValueError):
            if 0 < float(written) < math.inf:
                return _Budget(math.inf, 60 * float(written) / targets)
        raise UsageError(f"--minutes takes a number above 0, not {written!r}")
    written = str(_DEFAULT_PROGRAMS) if arguments.programs is None else arguments.programs
    if not written.isdecimal() or not int(written):
        raise UsageError(f"--programs takes a whole number above 0, not {written!r}")
    return _Budget((int(written) + shard.count - shard.number) // shard.count, math.inf)


@contextlib.contextmanager
def _deferring_an_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that what is begun can be finished."""
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        print("finishing the programs that are begun; interrupt again to quit", file=sys.stderr)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield interrupted
