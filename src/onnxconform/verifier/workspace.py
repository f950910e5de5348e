"""Where a check keeps its files, and how it says what it is doing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxconform.core.operators import Operators
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Blame
from onnxconform.results.bundle import Reproducer


@dataclass(frozen=True)
class Activity:
    """A step of a check, and who is suspected if the process dies in it."""

    name: str
    suspect: Blame
    optimizes: bool = False
    """Whether the suspect has an optimizer that could be switched off."""


@dataclass(frozen=True)
class Advance:
    """How many of the caller's inputs have been run."""

    done: int
    total: int | None
    failed: int


@dataclass(frozen=True)
class Checkpoint:
    """The start of one of a job's several checks, each of which has the whole time limit."""

    name: str = ""
    """Empty for the work between them."""


@dataclass(frozen=True)
class Used:
    """Operators of the case, told before they are run so that a crash does not lose them."""

    operators: Operators


Progress = Activity | Reproducer | Used | Advance | Checkpoint | Result
"""A `Reproducer` is what is being run, and a `Result` a failure that is about to be diagnosed."""


@dataclass(frozen=True)
class Workspace:
    scratch: Path
    report: Callable[[Progress], None] = lambda _: None
    wants_reproducer: bool = False
    """Whether to report each model and input before it is run, so that a crash leaves a bundle."""

    def begin(self, activity: str, suspect: Blame, *, optimizes: bool = False) -> None:
        self.report(Activity(activity, suspect, optimizes))
