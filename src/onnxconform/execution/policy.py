"""How to run a check."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from onnxconform.core.result import Result
from onnxconform.core.verdicts import KnownFailure
from onnxconform.verifier.workspace import ReproScript


@dataclass(frozen=True, kw_only=True)
class RunPolicy:
    isolate: bool = False
    timeout: float | None = None
    """Implies isolation."""
    debugging: bool = False
    """Run in this process and let it print, whatever the two above say."""
    diagnose: bool = True
    known: tuple[KnownFailure, ...] = ()
    """Failures that are expected, and so are neither confirmed nor diagnosed."""
    records_operators: bool = False
    artifacts: Path | None = None
    """The folder under which a new failure leaves its bundle."""
    title: str = ""
    """Names the bundle, which then replaces that of an earlier run."""
    command: str = ""
    """A shell command that repeats the check."""
    attachments: ReproScript | None = None
    """The bundle's script, in place of the one that the task would write."""
    rerun: ReproScript | None = None
    """A script that runs the whole test again, for a model that cannot be stored."""
    failed_assertion: Result | None = None
    """What a test found wrong after this check had passed. The check is run for its bundle."""

    @property
    def is_isolated(self) -> bool:
        return (self.isolate or self.timeout is not None) and not self.debugging
