"""What a check found."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from onnxconform.core.errors import printable

if TYPE_CHECKING:
    import onnx

    from onnxconform.core.tolerance import Array

EXAMPLE_PASSED = "the example itself passed"
"""In the message of each failure on another input."""


class Verdict(StrEnum):
    PASS = "pass"
    UNSUPPORTED = "unsupported"
    EXPORT_ERROR = "export_error"
    IGNORED_REQUEST = "ignored_request"
    INVALID_MODEL = "invalid_model"
    NO_KERNEL = "no_kernel"
    RUNTIME_ERROR = "runtime_error"
    MISMATCH = "mismatch"
    CRASH = "crash"
    TIMEOUT = "timeout"
    # These two are verdicts on a test: no single check ends in them.
    WRONG_STRUCTURE = "wrong_structure"
    SKIPPED = "skipped"


class Blame(StrEnum):
    EXPORTER = "exporter"
    OPTIMIZER = "optimizer"
    RUNTIME = "runtime"
    RUNTIME_OPTIMIZER = "runtime_optimizer"
    MODEL = "model"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Result:
    """The outcome of one check. `str()` of it is the report to read."""

    verdict: Verdict
    blame: Blame | None = None
    message: str = ""
    evidence: tuple[str, ...] = ()
    location: str = ""
    notes: tuple[str, ...] = ()
    bundle: Path | None = None
    known: bool = False
    """Whether a baseline expects this failure, and so supplied the blame."""
    model: onnx.ModelProto | None = field(default=None, repr=False, compare=False)
    outputs: tuple[Array, ...] = field(default=(), repr=False, compare=False)
    """On a pass, what the backend gave for the example."""

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def details(self) -> str:
        """Everything but the verdict and the blame."""
        sections = [
            self.message,
            _section("evidence", "\n".join(self.evidence)),
            _section("location", self.location),
            *(f"note: {note}" for note in self.notes),
            f"bundle: {self.bundle}" if self.bundle else "",
        ]
        return printable("\n".join(filter(None, sections)))

    def __str__(self) -> str:
        if self.ok:
            return f"{self.verdict}\n{self.details}".strip()
        return f"{self.verdict} (blame: {self.blame}): {self.details}"


def _section(title: str, body: str) -> str:
    return f"{title}:\n{textwrap.indent(body, '  ')}" if body else ""


class Failure(Exception):
    """Ends a check early. It has a blame already if the stage that failed settles that."""

    def __init__(self, verdict: Verdict, message: str, blame: Blame | None = None) -> None:
        super().__init__(verdict, message, blame)
        self.verdict = verdict
        self.message = message
        self.blame = blame


@dataclass(frozen=True)
class Symptom:
    """How a known failure is recognised."""

    verdict: Verdict
    pattern: str = ""
    blame: Blame = Blame.UNKNOWN

    def matches(self, verdict: Verdict, message: str) -> bool:
        return verdict == self.verdict and re.search(self.pattern, message) is not None


def recognised(result: Result, symptoms: Iterable[Symptom]) -> Result | None:
    """The result as a known failure, if it has one of the symptoms."""
    for symptom in symptoms:
        if symptom.matches(result.verdict, result.message):
            return dataclasses.replace(result, known=True, blame=symptom.blame)
    return None
