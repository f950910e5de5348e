"""Carrying out a task, here or in isolation."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from onnxconform.core.errors import NO_SPACE, DiskFull, UsageError, describe
from onnxconform.core.introspection import callers_site
from onnxconform.core.places import Place
from onnxconform.core.quiet import quiet
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Blame, Scope, Verdict, first_match, reachable
from onnxconform.diagnosis.advice import after_a_death, is_mendable
from onnxconform.diagnosis.blame import diagnose_crash, stray_crash, suspect_in
from onnxconform.execution.folder import Folder, run_folder
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.progress import ProgressBar
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.isolation.supervisor import SHARED, Isolation, Job, WorkerLost
from onnxconform.verifier.workspace import Activity, Advance, Progress, Reproducer, Used, Workspace

# A check redirects the process's output and sets its random state.
_one_at_a_time = threading.RLock()
_STARTING = Activity("starting up", Blame.UNKNOWN)
_FEWEST_FREE_BYTES = 1 << 16
LINE_OF_THE_CHECK = "no line of the model leads there, so this is the line of the check"


@dataclass
class _Latest:
    """The last report of each kind."""

    bar: ProgressBar | None = None
    activity: Activity = _STARTING
    reproducer: Reproducer | None = None
    result: Result | None = None
    used: Used = field(default_factory=Used)

    def __call__(self, progress: Progress) -> None:
        match progress:
            case Activity():
                self.activity = progress
            case Reproducer():
                self.reproducer = progress
            case Used():
                self.used |= progress
            case Advance() if self.bar:
                self.bar.show(progress)
            case Result():
                self.result = progress


def run_task(task: Task, policy: RunPolicy, bar: ProgressBar | None = None) -> Result:
    with _one_at_a_time, ProgressBar() as own, _telling_what_ran_out():
        bar = bar or own
        if policy.is_isolated:
            return run_isolated(task, policy, SHARED, bar)
        latest = _Latest(bar)
        with tempfile.TemporaryDirectory(prefix="onnxconform-", ignore_cleanup_errors=True) as home:
            # The user's code may change directory, even into `home`.
            with contextlib.chdir("."), contextlib.nullcontext() if policy.debugging else quiet():
                result = _carry_out(task, policy, Workspace(Path(home), latest))
            return _concluded(task, policy, result, latest, Path(home))


def run_isolated(
    task: Task, policy: RunPolicy, isolation: Isolation, bar: ProgressBar | None = None
) -> Result:
    latest = _Latest(bar)
    with isolation.run(_job(task, policy), latest) as outcome:
        result = outcome if isinstance(outcome, Result) else _after_loss(outcome, policy, latest)
        result = _concluded(task, policy, result, latest, isolation.home)
    if result.verdict is not Verdict.CRASH or result.known:
        return result
    bare = dataclasses.replace(policy, diagnose=False, artifacts=None)
    is_in_doubt = isolation.had_other_jobs and task.can_be_repeated
    if is_in_doubt and (again := isolation.retry(_job(task, bare))) is not None:
        return stray_crash(result, again.verdict)
    if policy.diagnose and latest.activity.optimizes:
        return diagnose_crash(
            result, lambda change: run_isolated(task.altered(change), bare, isolation).verdict
        )
    return result


def _job(task: Task, policy: RunPolicy) -> Job[Result]:
    sent, needs = Task(task.build, task.judge, task.conditions), task.requirements()
    modules = [__name__, *needs.modules]
    needs = dataclasses.replace(needs, modules=modules, is_settled=policy.is_settled)
    return Job(partial(_carry_out, sent, policy), policy.timeout, needs)


def _carry_out(task: Task, policy: RunPolicy, workspace: Workspace) -> Result:
    workspace = dataclasses.replace(
        workspace,
        wants_reproducer=policy.artifacts is not None,
        records_operators=policy.records_operators,
    )
    with task.conditions():
        built = task.build(workspace)
        if task.judge:
            return task.judge(built, policy, workspace)
        if isinstance(built, Folder):
            return run_folder(built, policy, workspace)
        return run_check(built, policy, workspace)[0]


def _after_loss(lost: WorkerLost, policy: RunPolicy, latest: _Latest) -> Result:
    activity = latest.activity
    if activity is _STARTING:
        raise UsageError(f"the check could not start: {lost.during('the imports')}")
    if latest.result is not None and not latest.result.ok:
        return latest.result.noting(
            f"the diagnosis was cut short: {lost.how} during {activity.name}"
        )
    message = lost.during(activity.name)
    result = Result(lost.verdict, suspect_in(activity, lost.verdict), message)
    scopes = [Scope.TARGET] if activity.suspect is Blame.OPTIMIZER else [Scope.TARGET, Scope.EXPORT]
    known = first_match(reachable(policy.known, latest.used.wrapped), result, *scopes)
    if known:
        return result.recognised_as(known)
    return dataclasses.replace(result, advice=after_a_death(lost.verdict))


def _concluded(
    task: Task, policy: RunPolicy, result: Result, latest: _Latest, scratch: Path
) -> Result:
    """With its operators; for a new failure, with its bundle; and with no file left in scratch."""
    if not result.ok:
        _require_room(scratch)
    if policy.failed_assertion is not None:
        result = policy.failed_assertion
    used, places = latest.used, tuple(map(_with_a_line, result.places))
    result = dataclasses.replace(
        result, operators=used.operators, wrapped=used.wrapped, places=places
    )
    if task.hint and result.advice and is_mendable(result):
        first, *others = result.advice
        result = dataclasses.replace(result, advice=(first, task.hint, *others))
    has_a_failing_input = not result.ok and result.verdict is not Verdict.INCONCLUSIVE
    if has_a_failing_input and not result.known and policy.artifacts and task.leave_bundle:
        result = task.leave_bundle(result, latest.reproducer, policy)
    if result.tested:
        result.tested.move_out_of(scratch)
    return result


def _with_a_line(place: Place) -> Place:
    """A model that is all torch's has no line of the caller's but the one that hands it over."""
    if place.site or place.submodule is None or not (site := callers_site()):
        return place
    remark = "; ".join(filter(None, [place.remark, LINE_OF_THE_CHECK]))
    return dataclasses.replace(place, site=site, remark=remark)


def _require_room(scratch: Path) -> None:
    """Raises if the disk is full. C++ often reports that as some other error."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        file.write(bytes(_FEWEST_FREE_BYTES))


@contextlib.contextmanager
def _telling_what_ran_out() -> Iterator[None]:
    """A full disk or a lack of memory is nobody's verdict, though it makes a check fail."""
    try:
        yield
    except MemoryError as error:
        raise UsageError(f"there is not enough memory for this check: {describe(error)}") from None
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        problem = f"cannot write to {tempfile.gettempdir()}: {os.strerror(error.errno)}"
        raise DiskFull(f"{problem}; make room there, or set TMPDIR") from None
