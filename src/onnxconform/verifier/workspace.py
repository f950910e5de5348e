"""Where a check keeps its files, and how it says what it is doing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxconform.core.compare import Output
from onnxconform.core.operators import Operators, merged
from onnxconform.core.result import Result
from onnxconform.core.tolerance import Array, Tolerance
from onnxconform.core.verdicts import Blame


@dataclass(frozen=True)
class Recipe:
    """How `torch.onnx.export` alone makes a reproducer's model."""

    keywords: dict[str, Any]
    inputs: list[Array]
    """All of the model's, also those that the graph has lost."""


@dataclass(frozen=True)
class Reproducer:
    """A model, one input for it, and what should come out."""

    model: Path | None
    """By its file, since an isolated check sends a reproducer for each input."""
    inputs: dict[str, Array]
    expected: Sequence[Output]
    tolerance: Tolerance
    target: dict[str, Any]
    terms: dict[str, Any]
    """What else a replay must allow or demand."""
    before_passes: Reproducer | None = None
    recipe: Recipe | None = None

    def given_to_the_passes(self, result: Result) -> Reproducer | None:
        """None unless a pass may be what caused this result."""
        is_suspect = result.blame in (Blame.OPTIMIZER, Blame.UNKNOWN)
        return self.before_passes if is_suspect and not result.is_wrong_before_passes else None

    def of_an_assertion(self) -> Reproducer:
        """For a failure that only the test can show again."""
        return dataclasses.replace(self, terms=self.terms | {"is_assertion": True})


@dataclass(frozen=True)
class Activity:
    """A step of a check, and who is suspected if the process dies in it."""

    name: str
    suspect: Blame
    optimizes: bool = False
    """Whether the suspect has an optimizer that could be switched off."""


@dataclass(frozen=True)
class Advance:
    """How far a long piece of work has come."""

    done: int
    total: int | None
    failed: int = 0
    what: str = "comparing inputs"


@dataclass(frozen=True)
class Checkpoint:
    """The start of one of a job's several checks, each of which has the whole time limit."""

    name: str = ""
    """Empty for the work between them."""


@dataclass(frozen=True)
class Used:
    """Operators of the check, told before they are run so that a crash does not lose them."""

    operators: Operators = field(default_factory=dict)
    wrapped: frozenset[str] = frozenset()
    """The built-in exporters that the user's own has called."""

    def __or__(self, other: Used) -> Used:
        return Used(merged([self.operators, other.operators]), self.wrapped | other.wrapped)


Progress = Activity | Reproducer | Used | Advance | Checkpoint | Result
"""A `Reproducer` is what is being run, and a `Result` a failure that is about to be diagnosed."""


@dataclass(frozen=True)
class Workspace:
    scratch: Path
    report: Callable[[Progress], None] = lambda _: None
    wants_reproducer: bool = False
    """Whether to report each model and input before it is run, so that a crash leaves a bundle."""
    records_operators: bool = False

    def begin(self, activity: str, suspect: Blame, *, optimizes: bool = False) -> None:
        self.report(Activity(activity, suspect, optimizes))
