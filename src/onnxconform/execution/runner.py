"""Carrying out a task, here or in isolation."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnxconform.bundles.writing import write_bundle
from onnxconform.core.errors import NO_SPACE, DiskFull, UsageError, describe, headline
from onnxconform.core.machine import with_a_deep_stack
from onnxconform.core.operators import Operators, merged
from onnxconform.core.quiet import quiet
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Blame, Scope, Verdict, first_match
from onnxconform.diagnosis.blame import WITHOUT_THE_EXPORTERS_OPTIMIZER
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.progress import ProgressBar
from onnxconform.execution.task import Altered, CaseTask, Task
from onnxconform.isolation.supervisor import SHARED, Isolation, WorkerLost
from onnxconform.verifier.check import Check
from onnxconform.verifier.workspace import Activity, Advance, Progress, Reproducer, Used, Workspace

# A check redirects the process's output and sets its random state.
_one_at_a_time = threading.RLock()
_STARTING = Activity("starting up", Blame.UNKNOWN)
_FEWEST_FREE_BYTES = 1 << 16


@dataclass
class _Latest:
    """The last report of each kind."""

    bar: ProgressBar | None = None
    activity: Activity = _STARTING
    reproducer: Reproducer | None = None
    result: Result | None = None
    operators: Operators = field(default_factory=dict)

    def __call__(self, progress: Progress) -> None:
        match progress:
            case Activity():
                self.activity = progress
            case Reproducer():
                self.reproducer = progress
            case Used():
                self.operators = merged([self.operators, progress.operators])
            case Advance() if self.bar:
                self.bar.show(progress)
            case Result():
                self.result = progress


def run_task(task: Task, policy: RunPolicy) -> Result:
    with _one_at_a_time, ProgressBar() as bar, telling_what_ran_out():
        if policy.is_isolated:
            return run_isolated(task, policy, SHARED, bar)
        latest = _Latest(bar)
        with tempfile.TemporaryDirectory(prefix="onnxconform-", ignore_cleanup_errors=True) as home:
            workspace = Workspace(Path(home), latest, policy.artifacts is not None)
            # The user's code may change directory, even into `home`.
            with contextlib.chdir("."), contextlib.nullcontext() if policy.debugging else quiet():
                result = with_a_deep_stack(lambda: task.run(policy, workspace))
            return _lasting(_concluded(task, policy, result, latest), Path(home))


def run_isolated(
    task: Task, policy: RunPolicy, isolation: Isolation, bar: ProgressBar | None = None
) -> Result:
    latest = _Latest(bar)
    with isolation.run(task, policy, latest) as outcome:
        result = outcome if isinstance(outcome, Result) else _after_loss(outcome, policy, latest)
        result = _lasting(_concluded(task, policy, result, latest), isolation.home)
    is_new_crash = result.verdict is Verdict.CRASH and not result.known
    if is_new_crash and isolation.had_other_jobs and task.can_be_repeated:
        again = run_isolated(task, _bare(policy), isolation)
        if again.verdict is not Verdict.CRASH:
            evidence = (f"again, in a fresh process: {'right' if again.ok else again.verdict}",)
            doubted = dataclasses.replace(result, blame=Blame.UNKNOWN, evidence=evidence)
            return doubted.noting("an earlier check may have corrupted the process's memory")
    if is_new_crash and policy.diagnose and latest.activity.optimizes:
        return _with_crash_blame(task, policy, result, isolation)
    return result


def _after_loss(lost: WorkerLost, policy: RunPolicy, latest: _Latest) -> Result:
    activity = latest.activity
    if activity is _STARTING:
        raise UsageError(f"the check could not start: {lost.during('the imports')}")
    if latest.result is not None and not latest.result.ok:
        return latest.result.noting(
            f"the diagnosis was cut short: {lost.how} during {activity.name}"
        )
    message = lost.during(activity.name)
    # A backend that never returns may be faithfully running an endless loop.
    endless = lost.verdict is Verdict.TIMEOUT and activity.suspect is Blame.RUNTIME
    result = Result(lost.verdict, Blame.UNKNOWN if endless else activity.suspect, message)
    scopes = [Scope.TARGET] if activity.suspect is Blame.OPTIMIZER else [Scope.TARGET, Scope.EXPORT]
    known = first_match(policy.known, result.verdict, message, *scopes)
    return result.recognised_as(known) if known else result


def _with_crash_blame(
    task: Task, policy: RunPolicy, result: Result, isolation: Isolation
) -> Result:
    """Try once more without the optimizer of whichever side crashed."""
    assert isinstance(task, CaseTask)
    if result.blame is Blame.RUNTIME:
        label, optimizer = "without the runtime's optimizations", Blame.RUNTIME_OPTIMIZER
        retry = Altered(task, _without_runtime_optimizer)
    else:
        label, optimizer = WITHOUT_THE_EXPORTERS_OPTIMIZER, Blame.OPTIMIZER
        retry = Altered(task, _without_exporter_optimizer)
    try:
        again = run_isolated(retry, _bare(policy), isolation)
    except UsageError as error:  # As when the caller's data can be read only once.
        return result.noting(f"it could not be tried {label}: {error}")
    evidence = (f"{label}: {'right' if again.ok else again.verdict}",)
    return dataclasses.replace(
        result, evidence=evidence, blame=optimizer if again.ok else result.blame
    )


def _lasting(result: Result, scratch: Path) -> Result:
    if result.tested:
        result.tested.move_out_of(scratch)
    return result


def _bare(policy: RunPolicy) -> RunPolicy:
    return dataclasses.replace(policy, diagnose=False, artifacts=None)


def _without_runtime_optimizer(check: Check) -> Check:
    return check.but(source=check.source.without_shortcuts(), backend=check.backend.unoptimized)


def _without_exporter_optimizer(check: Check) -> Check:
    return check.but(source=check.source.without_shortcuts().without_optimizer())


def _concluded(task: Task, policy: RunPolicy, result: Result, latest: _Latest) -> Result:
    """With its operators; and for a new failure, with its bundle."""
    require_room(result)
    assertion = policy.failed_assertion
    result = dataclasses.replace(
        result if assertion is None else assertion, operators=latest.operators
    )
    has_no_failing_input = result.ok or result.verdict is Verdict.INCONCLUSIVE
    if has_no_failing_input or result.known or policy.artifacts is None:
        return result
    reproducer = latest.reproducer
    if assertion is not None:
        attachments = policy.rerun
        reproducer = reproducer and reproducer.of_an_assertion()
    else:
        try:
            attachments = policy.attachments or task.attachments(result, reproducer, policy)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            attachments, problem = policy.rerun, headline(describe(error))
            result = result.noting(f"the bundle's script cannot hold what failed: {problem}")
    try:
        folder = write_bundle(
            policy.artifacts,
            policy.title or task.name,
            result,
            reproducer,
            command=policy.command,
            replace=bool(policy.title),
            attachments=attachments,
            packages=task.packages,
        )
    except OSError as error:
        return result.noting(f"no bundle was written: {error}")
    return dataclasses.replace(result, bundle=folder)


@contextlib.contextmanager
def telling_what_ran_out() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise UsageError(f"there is not enough memory for this check: {describe(error)}") from None
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        raise _full(os.strerror(error.errno)) from None


def require_room(result: Result) -> None:
    """To be called while the check's files are still there. C++ often loses the error's words."""
    if result.ok:
        return
    if cause := next((x for x in map(os.strerror, NO_SPACE) if x in result.message), None):
        raise _full(cause)
    usage = shutil.disk_usage(tempfile.gettempdir())
    if usage.free < _FEWEST_FREE_BYTES < usage.total:  # Some file systems report only zeros.
        raise _full(os.strerror(NO_SPACE[0]))


def _full(cause: str) -> DiskFull:
    folder = tempfile.gettempdir()
    return DiskFull(f"cannot write to {folder}: {cause}; make room there, or set TMPDIR")
