"""What a remedy is, and what it is told about the attempt that failed."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, Protocol, TypeVar

import torch

from onnxconform.core.result import Result
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.verdicts import Blame
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.repair.script import FixScript
from onnxconform.verifier.axes import DynamicAxis
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.workspace import Workspace

T = TypeVar("T")


class Cost(IntEnum):
    """Of a remedy: how much it changes, and how little speaks for it. The search adds these up."""

    TARGETED = 0
    """It changes just the thing that the diagnosis has named."""
    SETTING = 1
    EXAMPLE = 2
    OPSET = 3
    EXPORTER = 4
    LONG_SHOT = 5


@dataclass(frozen=True)
class Remedy(ABC):
    """One change to how a model is exported or run. The model itself stays the reference."""

    kind: ClassVar[str]
    """Its name in `remedies=`."""
    cost: int = field(default=Cost.TARGETED, compare=False, kw_only=True)

    @classmethod
    @abstractmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        """Those of this class that may mend that failure."""

    @property
    @abstractmethod
    def summary(self) -> str: ...

    def added_to(self, plan: Plan) -> Plan:
        """By default, it takes the place of any other of its class."""
        return (*(each for each in plan if type(each) is not type(self)), self)

    def in_options(self, options: Options) -> Options:
        return options

    def example(self, call: Call) -> Call:
        """The arguments to export with."""
        return call

    def around(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
        """A context for the export of this copy of the model."""
        return contextlib.nullcontext()

    def write(self, script: FixScript) -> None:  # noqa: B027
        """Add what the options do not say already."""


Plan = tuple[Remedy, ...]


@dataclass(frozen=True)
class Findings:
    """What only the process of a check knows. One that has died leaves none."""

    example: NamedValues = field(default_factory=dict)
    axes: Sequence[DynamicAxis] = ()
    failing: Sample | None = None
    """Without its outputs, and only if it is another input than the example."""
    kind: str = ""
    """That of the `Failure`."""
    rewritable: Sequence[str] = ()
    """The functions at the location that have a rewrite, the likeliest first."""
    line: str = ""
    """The location's source, where it is in the model's own code."""
    code: str = ""
    """On a pass, the script that makes the same graph."""


class Bench(Protocol):
    @property
    def model(self) -> Any: ...

    def options_for(self, plan: Plan) -> Options: ...

    def investigate(
        self, plan: Plan, what: str, inquiry: Callable[[Outcome, Workspace], T | None]
    ) -> T | None:
        """Fail again in an attempt's process, and call `inquiry` there. None if that dies."""


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    result: Result
    findings: Findings
    bench: Bench

    @property
    def options(self) -> Options:
        return self.bench.options_for(self.plan)

    @property
    def is_too_lossy(self) -> bool:
        """Whether a right export has lost too much in a pass, which no other export cures."""
        is_of_values = self.findings.kind in ("values", "range")
        is_expected = self.options.expects_less_precision or self.findings.kind == "range"
        return is_of_values and is_expected and self.is_by_a_pass

    @property
    def is_by_a_pass(self) -> bool:
        result = self.result
        is_the_exports = result.blame is Blame.EXPORTER or result.is_wrong_before_passes
        return bool(self.options.passes) and not is_the_exports
