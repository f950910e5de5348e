"""What the baselines say about the causes that a campaign may meet."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxconform.core.target import Target
from onnxconform.fuzz.bench import REFUSALS, is_differential
from onnxconform.fuzz.causes import Cause
from onnxconform.fuzz.jobs import Failing
from onnxconform.fuzz.steering import Fate, Trap
from onnxconform.results.baseline import Baseline, shipped_baselines
from onnxconform.results.entry import Entry


@dataclass(frozen=True)
class KnownFaults:
    entries: Sequence[tuple[Entry, Sequence[Cause]]] = ()
    traps: Sequence[Trap] = ()
    """From the shipped entries alone: recording a run must not change the programs of its seed."""

    @classmethod
    def of(cls, target: Target, own: Sequence[Baseline], family: str | None) -> KnownFaults:
        """`family` is the built-in exporter whose shipped entries apply, if any do."""
        entries = list(_entries(own, target))
        if family is None:
            return cls(entries)
        as_built_in = dataclasses.replace(target, exporter=family)
        if not is_differential(target):
            entries += _entries(shipped_baselines(), as_built_in)
        return cls(entries, list(_shipped_traps(as_built_in, is_extended=as_built_in != target)))

    def entry_for(self, failing: Failing) -> Entry | None:
        """One that names its cause, or a more general one."""
        cause = failing.trap.cause
        for entry, causes in self.entries:
            expected = entry.failure
            if any(each.explains(cause) for each in causes) and not entry.excepts(cause.case):
                verdict = expected.verdict  # A fault that corrupts memory has several.
            elif entry.names(cause.case):
                verdict = failing.verdict
            else:
                continue
            if expected.matches(verdict, failing.message):
                return entry
        return None


def _shipped_traps(target: Target, *, is_extended: bool) -> Iterator[Trap]:
    plain = dataclasses.replace(target.at_home, passes=())
    for baseline in shipped_baselines():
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
