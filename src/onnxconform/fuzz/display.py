"""What `onnxconform fuzz` shows while it runs, and after."""

from __future__ import annotations

import contextlib
import sys
import textwrap
import time
from collections.abc import Iterator

from rich import console, progress

from onnxconform.core.errors import headline, printable
from onnxconform.core.target import Target
from onnxconform.fuzz.campaign import CampaignStats
from onnxconform.fuzz.experience import Fate
from onnxconform.fuzz.findings import Finding
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.repro import GRAPH_FILE

_SECONDS_BETWEEN_LINES = 30
_LONGEST_LINE = 160
_FATES = {
    Fate.PASSED: "passed",
    Fate.REFUSED: "have an operator or a kernel missing",
    Fate.INHERITED: "fail on onnxruntime without passes too, and are left out",
    Fate.FAILED: "failed",
    Fate.DROPPED: "were dropped",
}


class Display(contextlib.ExitStack):
    """A bar in a terminal, and in a log a line now and then."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self._last_line = time.monotonic()
        terminal = console.Console(stderr=True)
        status = progress.TextColumn("{task.description}", markup=False)
        columns = (progress.BarColumn(), progress.TimeRemainingColumn(), status)
        self._bar = progress.Progress(
            *columns, console=terminal, transient=True, redirect_stdout=sys.stdout.isatty()
        )
        self._task = self._bar.add_task(f"{target}: starting", total=1)
        self._is_live = terminal.is_terminal
        if self._is_live:
            self.enter_context(self._bar)

    def show(self, stats: CampaignStats, share_done: float) -> None:
        new = sum(finding.is_new for finding in stats.findings)
        status = printable(
            f"{self._target}: {stats.programs:,} programs, {_many(new, 'new finding')}"
        )
        if self._is_live:
            self._bar.update(self._task, completed=share_done, description=status)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{share_done:4.0%} {status}", file=sys.stderr, flush=True)

    def announce(self, finding: Finding) -> None:
        if finding.is_new:
            print(printable(f"found {finding.cause.case}"), flush=True)


def summary(target: Target, stats: CampaignStats, seconds: float) -> str:
    return printable("\n".join(_summary_lines(target, stats, seconds)))


def _summary_lines(target: Target, stats: CampaignStats, seconds: float) -> Iterator[str]:
    ranked = sorted(stats.findings, key=lambda finding: finding.rank)
    new = [finding for finding in ranked if finding.is_new]
    known = [finding for finding in ranked if finding.result.known]
    for finding in new:
        yield f"\n== {finding.cause.case}, in {_programs(finding.count)}"
        yield textwrap.indent(_described(finding), "  ")
    yield f"\n{target}: {_programs(stats.programs)} and {stats.checks:,} checks in {seconds:.0f} s"
    fates = (
        f"{stats.fates[fate]:,} {words}" for fate, words in _FATES.items() if stats.fates[fate]
    )
    yield f"  {'; '.join(fates)}"
    exported = stats.exported / max(stats.programs, 1)
    yield f"  {exported:.0%} exported; {stats.graph_pairs:,} pairs of ONNX operators passed"
    yield (
        f"  {_many(len(new), 'new finding')}; {_many(len(known), 'known fault')}, "
        f"in {_programs(sum(finding.count for finding in known))}"
    )
    for finding in (finding for finding in ranked if finding.result.ok):
        code = "; ".join(Listing(finding.program).body)
        yield f"  note: {finding.cause.case} did not fail again, and is left out: {code}"
    for note, count in stats.notes.items():
        yield f"  note: {note} ({count} times)" if count > 1 else f"  note: {note}"


def _described(finding: Finding) -> str:
    result = finding.result
    verdict = f"{result.verdict} (blame: {result.blame}): {headline(result.message)}"
    lines = [*Listing(finding.program).body, textwrap.shorten(verdict, _LONGEST_LINE)]
    lines += (f"also as {sign.trap.cause.case}" for sign in finding.other_signs)
    lines += [f"bundle: {result.bundle}"] if result.bundle else result.notes[-1:]
    if result.bundle and (result.bundle / GRAPH_FILE).exists():
        lines.append(f"smallest graph: {result.bundle / GRAPH_FILE}")
    return "\n".join(lines)


def _programs(count: int) -> str:
    return _many(count, "program")


def _many(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
