"""A failure as data: what went wrong, at which stage, and on which input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from onnxconform.core.compare import Miss
from onnxconform.core.errors import NO_SPACE, causes, kind_of
from onnxconform.core.excerpts import excerpt
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import Blame, Verdict


class Stage(StrEnum):
    EXPORT = "export"
    PASS = "pass"
    CONTRACT = "contract"
    CHECKER = "checker"
    DECLARATION = "declaration"
    LOAD = "load"
    RUN = "run"
    COMPARE = "compare"


class Signature(NamedTuple):
    """Equal for two failures that are the same, whatever their wording and their numbers."""

    verdict: Verdict
    stage: Stage
    kind: str
    output: str


@dataclass(eq=False)
class Failure(Exception):
    """Ends a check early."""

    verdict: Verdict
    stage: Stage
    message: str
    kind: str = ""
    """The type of the error, the clause of the contract, or what differs in an output."""
    output: str = ""
    """The path of the first output that differs."""
    sample: Sample | None = None
    actual: Sequence[Array] | None = None
    """What the backend gave for the sample, if it got that far."""
    misses: Sequence[Miss] = ()
    blame: Blame | None = None
    """Set where the failure itself settles the blame, so that no experiment is needed."""
    fed: NamedValues | None = None
    """The sample's inputs as the model got them: in a later step, with its own state."""
    error: str = ""
    """The part of `message` that is someone else's words, of which a report shows an excerpt."""
    advice: str = ""
    """What to do if the model is not meant for the sample."""
    of_the_results: Failure | None = None
    """With `postprocess`, itself as the comparator has seen it."""
    fingerprint: Fingerprint | None = None

    @classmethod
    def of_error(
        cls, verdict: Verdict, stage: Stage, message: str, error: BaseException
    ) -> Failure:
        """For what an exporter, a pass or a backend has raised. A full disk is not their fault."""
        for cause in causes(error):
            if isinstance(cause, OSError) and cause.errno in NO_SPACE:
                raise cause
        return cls(verdict, stage, message, kind_of(error), error=message)

    def on(self, sample: Sample, fed: NamedValues, actual: Sequence[Array] | None) -> Failure:
        self.sample, self.fed, self.actual = sample, fed, actual
        return self

    @property
    def brief(self) -> str:
        """The message as a report shows it."""
        cause = excerpt(self.error, of_an_exporter=self.stage is Stage.EXPORT)
        return self.message.replace(self.error, cause, 1)

    @property
    def messages(self) -> list[str]:
        return [self.message, self.brief]

    @property
    def signature(self) -> Signature:
        return Signature(self.verdict, self.stage, self.kind, self.output)

    @property
    def position(self) -> int:
        """Of `output`, among the sample's."""
        assert self.sample is not None
        return [output.path for output in self.sample.expected].index(self.output)

    def __str__(self) -> str:
        return self.message
