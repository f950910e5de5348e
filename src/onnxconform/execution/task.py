"""A check as it was asked for. It becomes a case only in the process that runs it."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from onnxconform.core.result import Result
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.policy import RunPolicy
from onnxconform.isolation.pickling import Pickler
from onnxconform.verifier.check import Check
from onnxconform.verifier.workspace import Reproducer, ReproScript, Workspace

T = TypeVar("T")


class Job(ABC, Generic[T]):
    """Work that can be sent to an isolated process."""

    @abstractmethod
    def run(self, policy: RunPolicy, workspace: Workspace) -> T: ...

    @property
    def modules(self) -> list[str]:
        """Those of ours and of the stack that it is going to import."""
        return [type(self).__module__]

    def pickler(self) -> Pickler:
        return Pickler()

    @property
    def tools(self) -> list[object]:
        """The exporter, passes and backend that it names, and so does not hold."""
        return []

    def settings(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """Those of this process that bear on it, as a context for the process that runs it."""
        return contextlib.nullcontext

    def warm_up(self) -> None:
        """Do what is slow only the first time, before a short time limit starts."""


class Task(Job[Result]):
    @property
    def name(self) -> str:
        """For its bundle, where the policy has no title."""
        return "model"

    @property
    def can_be_repeated(self) -> bool:
        """False if it may have used up the caller's data."""
        return True

    @property
    def packages(self) -> list[str]:
        """Those under test, whose versions its bundle names."""
        return []

    def attachments(
        self, result: Result, reproducer: Reproducer | None, policy: RunPolicy
    ) -> ReproScript | None:
        """The script for the bundle of this failure."""
        return policy.rerun


class CaseTask(Task):
    """Building a case runs the reference, which may crash or hang like all the rest."""

    @abstractmethod
    def check(self, workspace: Workspace) -> Check: ...

    def process_state(self) -> contextlib.AbstractContextManager[object]:
        """The conditions under which the case is built and run."""
        return contextlib.nullcontext()

    def run(self, policy: RunPolicy, workspace: Workspace) -> Result:
        with self.process_state():
            result, _ = run_check(self.check(workspace), policy, workspace)
        return result


@dataclass(frozen=True)
class Ready(CaseTask):
    """A case that was built without running anything, to be run in this process."""

    built: Check

    def check(self, workspace: Workspace) -> Check:
        return self.built


@dataclass(frozen=True)
class Wrapping(CaseTask):
    """It does as another task does, but for what a subclass overrides."""

    task: CaseTask

    def check(self, workspace: Workspace) -> Check:
        return self.task.check(workspace)

    def process_state(self) -> contextlib.AbstractContextManager[object]:
        return self.task.process_state()

    @property
    def modules(self) -> list[str]:
        return [*super().modules, *self.task.modules]

    def pickler(self) -> Pickler:
        return self.task.pickler()

    @property
    def tools(self) -> list[object]:
        return self.task.tools

    def settings(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return self.task.settings()

    @property
    def can_be_repeated(self) -> bool:
        return self.task.can_be_repeated

    def warm_up(self) -> None:
        self.task.warm_up()


@dataclass(frozen=True)
class Altered(Wrapping):
    """Another task, with one thing changed in its case."""

    change: Callable[[Check], Check]

    def check(self, workspace: Workspace) -> Check:
        return self.change(self.task.check(workspace))
