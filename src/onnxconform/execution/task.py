"""A check as it was asked for, and how to run it. It is built in the process that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxconform.core.result import Result
from onnxconform.core.verdicts import KnownFailure
from onnxconform.isolation.supervisor import Requirements
from onnxconform.verifier.check import Alteration, Check
from onnxconform.verifier.workspace import Reproducer, Workspace


@dataclass(frozen=True, kw_only=True)
class RunPolicy:
    isolate: bool = False
    timeout: float | None = None
    """Implies isolation."""
    debugging: bool = False
    """Run in this process and let it print, whatever the two above say."""
    is_settled: bool = False
    """Whether none of the user's code runs in this process between checks."""
    diagnose: bool = True
    known: tuple[KnownFailure, ...] = ()
    """Failures that are expected, and so are neither confirmed nor diagnosed."""
    records_operators: bool = False
    tests_the_passes: bool = False
    """They are then also given the export without its optimizer, which leaves them more to do."""
    artifacts: Path | None = None
    """The folder under which a new failure leaves its bundle."""
    title: str = ""
    """Names the bundle, which then replaces that of an earlier run."""
    command: str = ""
    """A shell command that repeats the check."""
    rerun: tuple[Sequence[str], Path] | None = None
    """The arguments and the folder with which pytest runs the whole test again."""
    failed_assertion: Result | None = None
    """What a test found wrong after this check had passed. The check is run for its bundle."""

    @property
    def is_isolated(self) -> bool:
        return (self.isolate or self.timeout is not None) and not self.debugging


@dataclass(frozen=True)
class Task:
    """`build`, `judge` and `conditions` may be sent to another process. The rest stays here."""

    build: Callable[[Workspace], Any]
    """Makes what is judged, a `Check` or a `Folder`. That runs the reference, which may crash."""
    judge: Callable[[Any, RunPolicy, Workspace], Result] | None = None
    """By default, the pipeline."""
    conditions: Callable[[], AbstractContextManager[object]] = nullcontext
    """The state of the process in which both are done."""
    requirements: Callable[[], Requirements] = Requirements
    """Asked for only if it is isolated."""
    leave_bundle: Callable[[Result, Reproducer | None, RunPolicy], Result] | None = None
    can_be_repeated: bool = True
    """False if it may use up the caller's data."""
    is_plain: bool = False
    """Whether it only compares outputs, so that a stored case can take its place."""
    hint: str = ""
    """Follows the first piece of advice on a failure that is not the model's own."""

    def altered(self, change: Alteration) -> Task:
        """A bare run of its check, with one thing changed."""
        return replace(self, build=partial(changed, self.build, change), judge=None)


def changed(build: Callable[[Workspace], Any], change: Alteration, workspace: Workspace) -> Any:
    built = build(workspace)
    return change(built) if isinstance(built, Check) else built.altered(change)
