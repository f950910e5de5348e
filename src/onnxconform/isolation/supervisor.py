"""Running checks in a process of their own, which is replaced when it dies or hangs.

It is kept between checks, since the first export in a process is slow.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from onnxconform.core.errors import NotTransferable, describe
from onnxconform.core.machine import OWN_THREAD
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.isolation.crash_log import how_it_died
from onnxconform.isolation.pickling import Pickler
from onnxconform.isolation.processes import STARTUP_SECONDS, start_python
from onnxconform.isolation.streams import Supplier, Wanted
from onnxconform.isolation.transfer import Differing, Ledger
from onnxconform.isolation.variables import digests_from, patched_variables
from onnxconform.isolation.worker import (
    ACTIVITY_FILE,
    Assignment,
    Finished,
    last_activity,
    refuse_while_loading,
)
from onnxconform.verifier.workspace import Checkpoint, Progress, Workspace

T = TypeVar("T")
_POLL_SECONDS, _DYING_SECONDS = 0.5, 5
_LAUNCH = (
    "import sys, pathlib; home, *sys.path = sys.argv[1:]; "
    f"from {Assignment.__module__} import main; main(pathlib.Path(home))"
)


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What it takes to do some work in another process, besides its pickle."""

    modules: Sequence[str] = ()
    """Those of ours and of the stack that it is going to import."""
    tools: Sequence[object] = ()
    """The exporter, passes and backend that it names, and so does not hold."""
    pickler: Callable[[], Pickler] = Pickler
    settings: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Those of this process that bear on it, as a context for the other."""
    warm_up: Callable[[], None] | None = None
    """Does what is slow only the first time, before a short time limit starts."""
    is_settled: bool = False
    """Whether nobody has been able to change a variable since this process's first job."""


@dataclass(frozen=True)
class Job(Generic[T]):
    work: Callable[[Workspace], T]
    timeout: float | None
    requirements: Requirements = field(default_factory=Requirements)


class WorkerLost(Exception):
    """The process died, or was killed for taking too long."""

    def __init__(self, verdict: Verdict, how: str, log: str = "") -> None:
        super().__init__(how)
        self.verdict = verdict
        self.how = how
        self.log = log

    def during(self, activity: str) -> str:
        """The message of the failure."""
        return f"{self.how} during {activity}\n{self.log}".strip()


class _Parcel:
    """A job as it is sent, with the state of the code that it refers to."""

    def __init__(self, job: Job[Any]) -> None:
        needs = job.requirements
        self.pickler, self.timeout = needs.pickler(), job.timeout
        try:
            self.pickled = self.pickler.dumps((job.work, needs.settings, needs.warm_up))
        except Exception as error:
            raise NotTransferable(
                f"cannot send the check to another process ({describe(error)}); "
                "pass isolate=False and no timeout"
            ) from error
        self.code = list({id(each): each for each in (*self.pickler.code, *needs.tools)}.values())
        self.conftest_files = {} if needs.is_settled else _conftest_files()
        if needs.is_settled:  # The search takes longer than a small check.
            self.digests = digests_from(needs.tools, patched_variables.once())
        else:
            self.digests = digests_from(self.code, patched_variables())


class _Worker:
    def __init__(self, modules: Iterable[str]) -> None:
        self.owner = os.getpid()
        self.ledger, self.is_used = Ledger(), False
        self.home = Path(tempfile.mkdtemp(prefix="onnxconform-"))
        self._log = self.home / "log"
        with self._log.open("ab") as log:
            self.process = start_python(
                _LAUNCH,
                [str(self.home), *map(str, sys.path)],
                modules=[Assignment.__module__, *modules],
                environment=self._environment(),
                stderr=log.fileno(),
                new_session=True,  # So that whatever it starts can be killed with it.
            )
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(
            target=self._read, name=OWN_THREAD, args=[self.process.stdout], daemon=True
        )
        self._reader.start()

    def run(self, parcel: _Parcel, scratch: Path, report: Callable[[Progress], None]) -> Finished:
        self._assign(parcel, scratch)
        try:
            return self._outcome(parcel, report)
        except WorkerLost:
            if activity := last_activity(self.home):
                report(activity)
            raise

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError):
            assert self.process.stdin is not None
            self.process.stdin.close()
        shutil.rmtree(self.home, ignore_errors=True)

    def _outcome(self, parcel: _Parcel, report: Callable[[Progress], None]) -> Finished:
        # The clock starts with the first activity; and again with a batch, diagnosis or checkpoint.
        limit: float | None = STARTUP_SECONDS
        since, started = time.monotonic(), False
        supplier = Supplier(parcel.pickler.streams)
        while True:
            message = self._receive(limit, since)
            if isinstance(message, Finished):
                return message
            if isinstance(message, Differing):
                self._send(self.ledger.values_of(message.variables, parcel.pickler.for_variables))
                continue
            if isinstance(message, Wanted):
                self._send(supplier.answer(message))
                since = time.monotonic()
                continue
            if not started or isinstance(message, Result | Checkpoint):
                limit, since, started = parcel.timeout, time.monotonic(), True
            report(message)

    def _environment(self) -> dict[str, str]:
        """With a temporary folder of its own, so that a crash leaves no file behind."""
        return os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.home))

    def _assign(self, parcel: _Parcel, scratch: Path) -> None:
        news = self.ledger.news(parcel.digests, parcel.code)
        for variable in news:
            parcel.pickler.note_module(variable.module)
        assignment = Assignment(
            parcel.pickled,
            parcel.conftest_files | parcel.pickler.module_files,
            news,
            parcel.timeout,
            scratch,
            sys.path,
            str(Path.cwd()),
            self._environment(),
        )
        self._log.write_bytes(b"")
        (self.home / ACTIVITY_FILE).write_bytes(b"")
        self._send(assignment)

    def _send(self, message: object) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # If it has died, `_receive` says how.
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()

    def _read(self, answers: IO[bytes]) -> None:
        with answers, contextlib.suppress(Exception):
            while True:
                self._answers.put(pickle.load(answers))
        self._answers.put(None)

    def _receive(self, limit: float | None, since: float) -> Any:
        deadline = since + (limit or math.inf)
        while self.process.poll() is None:  # A child of its own may hold the pipe open after it.
            left = max(0, deadline - time.monotonic())
            try:
                return self._answer(min(left, _POLL_SECONDS))
            except queue.Empty:
                if not left:
                    self.kill()
                    raise WorkerLost(Verdict.TIMEOUT, f"no answer after {limit:g} s") from None
        self.kill()
        try:
            return self._answer(_DYING_SECONDS)
        except queue.Empty:
            raise self._crashed() from None

    def _answer(self, seconds: float) -> Any:
        if (message := self._answers.get(timeout=seconds)) is None:
            raise self._crashed()
        return message

    def _crashed(self) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=_DYING_SECONDS)
        self.kill()
        return WorkerLost(Verdict.CRASH, *how_it_died(self.process.wait(), self._log))


class Isolation:
    """Runs one job at a time, in a process that it starts when it has none."""

    def __init__(self) -> None:
        self._modules: dict[str, None] = {}
        """Those of all its jobs so far, so that a later process need not import them."""
        self._worker: _Worker | None = None
        self.had_other_jobs = False
        """Whether the process of the latest job had run others before."""

    @property
    def home(self) -> Path:
        """The folder with all that the present job writes."""
        assert self._worker is not None
        return self._worker.home

    @contextlib.contextmanager
    def run(
        self, job: Job[T], report: Callable[[Progress], None] = lambda _: None
    ) -> Iterator[T | WorkerLost]:
        """The job's outcome. Files that it reported stay until the block ends."""
        refuse_while_loading()
        worker, parcel = self._worker, _Parcel(job)
        self._modules |= dict.fromkeys(job.requirements.modules)
        if (
            worker is None
            or worker.owner != os.getpid()
            or worker.process.poll() is not None
            or worker.ledger.is_outdated(parcel.digests, parcel.code)
        ):
            self.stop()
            worker = self._worker = _Worker(self._modules)
        self.had_other_jobs, worker.is_used = worker.is_used, True
        scratch = Path(tempfile.mkdtemp(dir=worker.home))
        reusable = False
        try:
            try:
                finished = worker.run(parcel, scratch, report)
                outcome, reusable = finished.outcome, finished.is_sound
            except WorkerLost as lost:
                outcome = lost
            if isinstance(outcome, Exception) and not isinstance(outcome, WorkerLost):
                raise outcome
            yield outcome
        finally:
            if not reusable:
                self.stop()
            shutil.rmtree(scratch, ignore_errors=True)

    def retry(self, job: Job[T]) -> T | WorkerLost | None:
        """After a crash: how the job ends in a fresh process, or None if it crashes there too.

        Memory that one job has corrupted may kill its process only during a later one.
        """
        with self.run(job) as outcome:
            recurs = isinstance(outcome, WorkerLost) and outcome.verdict is Verdict.CRASH
            return None if recurs else outcome

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None and worker.owner == os.getpid():
            worker.close()


SHARED = Isolation()
"""The one in which this process's checks run."""
stop_worker = atexit.register(SHARED.stop)


def _conftest_files() -> dict[str, str]:
    """No model refers to these, but they are where pytest's users register things."""
    modules = [(name, sys.modules[name]) for name in list(sys.modules) if name.endswith("conftest")]
    return {name: file for name, module in modules if (file := getattr(module, "__file__", None))}
