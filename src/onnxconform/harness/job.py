"""One check as it is asked for, and the reports that it gives on the way."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from onnxconform.core.result import Blame, Result, Symptom
from onnxconform.harness.options import Options
from onnxconform.results.bundle import Exhibit


class Aim(Enum):
    """How far a check goes."""

    VALUES = auto()
    SHAPES = auto()
    """Run the model, but compare only the count, dtypes and shapes: its values are random."""
    STRUCTURE = auto()
    """Export the model and check it, but do not run it."""
    CONDUCT = auto()
    """The job's model is a test that calls the exporter itself."""


@dataclass(frozen=True)
class Job:
    model: Any
    args: Any
    kwargs: Any
    options: Options
    title: str = ""
    """Names the bundle."""
    command: str = ""
    """A shell command that repeats the check."""
    known: tuple[Symptom, ...] = ()
    """Failures that are expected, and so are neither confirmed nor diagnosed."""
    known_before_passes: tuple[Symptom, ...] = ()
    """Failures of the export itself, which the passes are not to be charged with."""
    export_key: str | None = None
    """Successive jobs with one key differ only in their backend, and share one export."""
    aim: Aim = Aim.VALUES
    warm: bool = True
    optimize: bool = True
    """Whether the backend may rewrite the graph."""
    diagnose: bool = True
    debugging: bool = False
    """Run in this process and let it print, whatever the options say."""
    deliver_to: Path | None = None
    """An empty folder for the model and its test data, if it passes."""


@dataclass(frozen=True)
class Stage:
    """A step of a check, and who is suspected if the process dies in it."""

    name: str
    suspect: Blame


Progress = Stage | Exhibit | Result
"""The stage being entered, what is being run, or a failure that is about to be diagnosed."""
