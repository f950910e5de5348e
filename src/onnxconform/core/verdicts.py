"""How a check can end, who can be at fault, and the endings that a baseline expects."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Protocol

from onnxconform.core.errors import printable
from onnxconform.core.fingerprint import Fingerprint

# How a message starts where a pass or a backend was held to a wrong graph's own values.
AGAINST_THE_EXPORT = "against the model before the passes"
AGAINST_THE_HOME_BACKEND = "against the model on onnxruntime"
WINDOWS_STATUS = "on Windows, that is exit status "


class Verdict(StrEnum):
    PASS = "pass"
    UNSUPPORTED = "unsupported"
    EXPORT_ERROR = "export_error"
    IGNORED_REQUEST = "ignored_request"
    INVALID_MODEL = "invalid_model"
    NO_KERNEL = "no_kernel"
    RUNTIME_ERROR = "runtime_error"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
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


RUNTIME_BLAMES = (Blame.RUNTIME, Blame.RUNTIME_OPTIMIZER)
FOUND_BY_RUNNING = (Verdict.MISMATCH, Verdict.RUNTIME_ERROR, Verdict.NO_KERNEL)
DEATHS = (Verdict.CRASH, Verdict.TIMEOUT)


class Scope(Enum):
    """What has to show a known failure for it to count."""

    TARGET = auto()
    """The check as it is run."""
    EXPORT = auto()
    """The check without its passes."""
    GRAPH = auto()
    """The check without its passes, on onnxruntime's CPU provider, where the fault was recorded."""


class Ending(Protocol):
    """A failure, a result or a record."""

    @property
    def verdict(self) -> Verdict: ...

    @property
    def messages(self) -> Sequence[str]:
        """The whole and the excerpt: an entry may have been written from either."""

    @property
    def fingerprint(self) -> Fingerprint | None: ...


@dataclass(frozen=True)
class KnownFailure:
    verdict: Verdict
    pattern: str = ""
    blame: Blame = Blame.UNKNOWN
    scope: Scope = Scope.TARGET
    place: str = ""
    """The file and line of its entry, which tell apart two that expect the same."""
    fingerprint: Fingerprint | None = field(default=None, compare=False)
    """Of a mismatch, if one was recorded for the case and the target."""
    through: str = ""
    """A built-in exporter that must have been called, if the fault is only inherited from it."""

    def matches(self, verdict: Verdict, message: str) -> bool:
        """`message` is the failure's own, without evidence, location or notes."""
        forms = [message, printable(message)]  # Results files have the second.
        words, _, status = message.rpartition(f"\n{WINDOWS_STATUS}")
        if words:  # As the baselines of 0.1 and 0.2 have it.
            forms.append(re.sub(r"was killed by \w+", f"exited with status {status}", words))
        return verdict == self.verdict and any(re.search(self.pattern, text) for text in forms)

    def reads_like(self, ending: Ending) -> bool:
        return any(self.matches(ending.verdict, message) for message in ending.messages)

    def departure_of(self, ending: Ending) -> str:
        """How a mismatch is not the one that was recorded. Empty if it is."""
        seen, recorded = ending.fingerprint, self.fingerprint
        return seen.departure_from(recorded) if seen and recorded else ""

    def is_shown_by(self, ending: Ending) -> bool:
        return self.reads_like(ending) and not self.departure_of(ending)


def reachable(known: Iterable[KnownFailure], wrapped: Collection[str]) -> list[KnownFailure]:
    """Without those of the built-in exporters that the exporter has not called."""
    return [each for each in known if not each.through or each.through in wrapped]


def first_match(
    known: Iterable[KnownFailure], ending: Ending, *scopes: Scope
) -> KnownFailure | None:
    return next((each for each in known if each.scope in scopes and each.is_shown_by(ending)), None)
