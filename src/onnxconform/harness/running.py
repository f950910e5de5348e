"""Carrying out a job, here or in isolation, and leaving a bundle if it fails."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from onnxconform.backends.interface import Backend
from onnxconform.core.loading import name_of
from onnxconform.core.quiet import quiet
from onnxconform.core.result import Blame, Result, Verdict, recognised
from onnxconform.harness.isolation import WorkerLost, isolated_run
from onnxconform.harness.job import Job, Progress, Stage
from onnxconform.harness.pipeline import conduct
from onnxconform.results.bundle import Exhibit, write_bundle

# A check redirects the process's output and sets its random state.
_one_at_a_time = threading.RLock()


@dataclass
class _Latest:
    """The last report of each kind."""

    stage: Stage = Stage("starting up", Blame.UNKNOWN)  # noqa: RUF009
    exhibit: Exhibit | None = None
    result: Result | None = None

    def __call__(self, progress: Progress) -> None:
        match progress:
            case Stage():
                self.stage = progress
            case Exhibit():
                self.exhibit = progress
            case Result():
                self.result = progress


def run_job(job: Job) -> Result:
    latest = _Latest()
    with _one_at_a_time:
        if (job.options.isolate or job.options.timeout) and not job.debugging:
            return _run_isolated(job, latest)
        with tempfile.TemporaryDirectory(prefix="onnxconform-", ignore_cleanup_errors=True) as home:
            with contextlib.nullcontext() if job.debugging else quiet():
                result = conduct(job, Path(home), latest)
            return _with_bundle(job, result, latest.exhibit)


def _run_isolated(job: Job, latest: _Latest) -> Result:
    with isolated_run(job, latest) as outcome:
        if isinstance(outcome, Result):
            return _with_bundle(job, outcome, latest.exhibit)
        result = _with_bundle(job, _after_loss(job, outcome, latest), latest.exhibit)
    if result.verdict is Verdict.CRASH and not result.known and job.diagnose:
        return _with_crash_blame(job, result)
    return result


def _after_loss(job: Job, lost: WorkerLost, latest: _Latest) -> Result:
    stage = latest.stage
    if latest.result is not None:
        note = f"the diagnosis was cut short: {lost.how} during {stage.name}"
        return dataclasses.replace(latest.result, notes=(*latest.result.notes, note))
    message = f"{lost.how} during {stage.name}\n{lost.last_words}".strip()
    # A backend that never returns may be faithfully running an endless loop.
    endless = lost.verdict is Verdict.TIMEOUT and stage.suspect is Blame.RUNTIME
    result = Result(lost.verdict, Blame.UNKNOWN if endless else stage.suspect, message)
    inherited = () if stage.suspect is Blame.OPTIMIZER else job.known_before_passes
    return recognised(result, (*job.known, *inherited)) or result


def _with_crash_blame(job: Job, result: Result) -> Result:
    """Try once more without the optimizer of whichever side crashed."""
    options = dataclasses.replace(job.options, artifacts=None)
    if result.blame is Blame.RUNTIME and Backend.resolve(options.backend).obeys_optimize:
        label, optimizer = "without the runtime's optimizations", Blame.RUNTIME_OPTIMIZER
        retry = dataclasses.replace(job, options=options, optimize=False)
    elif result.blame is Blame.EXPORTER and options.do_constant_folding:
        label, optimizer = "without the exporter's optimizer", Blame.OPTIMIZER
        retry = dataclasses.replace(
            job, options=dataclasses.replace(options, do_constant_folding=False)
        )
    else:
        return result
    again = run_job(
        dataclasses.replace(retry, diagnose=False, warm=False, export_key=None, deliver_to=None)
    )
    evidence = (f"{label}: {'right' if again.ok else again.verdict}",)
    return dataclasses.replace(
        result, evidence=evidence, blame=optimizer if again.ok else result.blame
    )


def _with_bundle(job: Job, result: Result, exhibit: Exhibit | None) -> Result:
    if result.ok or result.known or job.options.artifacts is None:
        return result
    title = job.title or name_of(job.model).rpartition(":")[2]
    try:
        folder = write_bundle(
            Path(job.options.artifacts),
            title,
            result,
            exhibit,
            command=job.command,
            replace=bool(job.title),
        )
    except OSError as error:
        return dataclasses.replace(result, notes=(*result.notes, f"no bundle was written: {error}"))
    return dataclasses.replace(result, bundle=folder)
