"""The checks of one test on one target. This much of the fixture needs no torch."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from onnxconform.core.errors import UsageError
from onnxconform.core.operators import Operators, merged
from onnxconform.core.result import Result
from onnxconform.core.target import Target
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.options.keywords import CheckOptions
from onnxconform.options.matrix import Cell
from onnxconform.options.parsed import Options
from onnxconform.plugin.file_tests import MARK
from onnxconform.results.records import Record


class CheckRunner:
    def __init__(self, target: Target, defaults: Mapping[str, Any], policy: RunPolicy) -> None:
        self._target, self._knows_its_target = target, False
        self.results: list[Result] = []
        self.was_called = False
        self._defaults = dict(defaults)
        self._policy = policy
        self._last: tuple[Task, Options] | None = None

    @property
    def target(self) -> Target:
        self._knows_its_target = True
        return self._target

    @property
    def notes(self) -> list[str]:
        """The notes of the checks that have passed so far."""
        return [note for result in self.results if result.ok for note in result.notes]

    @property
    def operators(self) -> Operators:
        return merged(result.operators for result in self.results)

    def run(
        self,
        task_for: Callable[[Options], Task],
        given: Mapping[str, Any],
        allowed: Any = CheckOptions,
    ) -> Result:
        """`given` are the options of the call, which come before the target's. It is not public.

        Of the target's, the check gets those that are `allowed`.
        """
        __tracebackhide__ = True
        self.was_called = True
        in_process = {"timeout": None} if given.get("isolate") is False else {}
        defaults = {n: x for n, x in self._defaults.items() if n in allowed.__optional_keys__}
        try:
            self._require_its_kind_of_target(exports="exporter" in allowed.__optional_keys__)
            options = Options.parse({**defaults, **in_process, **given}, allowed)
            task = task_for(options)
            policy = self._policy_for(options)
            if self._target.passes and "passes" not in given and task.can_be_repeated:
                policy = dataclasses.replace(policy, tests_the_passes=True)
            result = run_task(task, policy)
        except UsageError as error:
            raise error.with_traceback(None) from error.__cause__  # Our frames would bury it.
        self._last = task, options
        self.results.append(result)
        result.raise_for_failure()
        return result

    def conclude(self, result: Result) -> Result:
        """Leave bundles by the way the test has ended, which its checks alone do not decide."""
        if result.ok or result.known:  # A test may well expect a check to fail.
            for bundle in filter(None, (each.bundle for each in self.results)):
                shutil.rmtree(bundle, ignore_errors=True)
        elif self._last and not any(result is each for each in self.results):
            task, options = self._last
            policy = self._policy_for(options)
            if policy.artifacts:
                policy = dataclasses.replace(policy, diagnose=False, failed_assertion=result)
                try:
                    return run_task(task, policy)
                except UsageError as error:  # As when its data can be read only once.
                    return result.noting(f"no bundle was written: {error}")
        return result

    def store(self, record: Record, cell: Cell) -> dict[str, str]:
        """While a corpus is written, add the case to it. Returns what `HarvestLog.add` takes."""
        return {}

    def _require_its_kind_of_target(self, *, exports: bool) -> None:
        """Or the result would be filed under an exporter that has had no part in it."""
        if exports and self._target.is_for_files:
            raise UsageError(f"a test marked {MARK} has no exporter; export in a test of its own")
        if not (exports or self._target.is_for_files or self.results):
            raise UsageError(
                "this test runs for each exporter, but checks a file before it has exported; "
                f"if it checks only files, mark it with @pytest.mark.{MARK}"
            )

    def _policy_for(self, options: Options) -> RunPolicy:
        policy = self._policy
        # Subtests go on after a failure, and each needs a bundle of its own.
        if earlier := sum(result.bundle is not None for result in self.results):
            policy = dataclasses.replace(policy, title=f"{policy.title}-{earlier + 1}")
        return options.applied_to(policy)
