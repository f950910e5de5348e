"""Running checks in a process of their own, which is replaced when it dies or hangs.

The process is spawned, not forked: a fork of a process that has used torch's threads can hang,
and there is none with CUDA or on Windows. It is kept between checks, as it takes seconds to start.
"""

from __future__ import annotations

import atexit
import contextlib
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from onnxconform.core.errors import UsageError, describe, printable
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.streams import Supplier, Wanted
from onnxconform.execution.task import Task
from onnxconform.execution.worker import Assignment, Finished
from onnxconform.verifier.workspace import Progress

_STARTUP_SECONDS = 600
_LOG_LINES_SHOWN = 6
_LAUNCH = (
    "import sys, pathlib; home, *sys.path = sys.argv[1:]; "
    "from onnxconform.execution.worker import main; main(pathlib.Path(home))"
)


class WorkerLost(Exception):
    """The process died, or was killed for taking too long."""

    def __init__(self, verdict: Verdict, how: str, last_words: str = "") -> None:
        super().__init__(how)
        self.verdict = verdict
        self.how = how
        self.last_words = last_words


class _Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.home = Path(tempfile.mkdtemp(prefix="onnxconform-"))
        self._log = self.home / "log"
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-W", "ignore", "-c", _LAUNCH, str(self.home), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment(),
                start_new_session=True,  # So that whatever it starts can be killed with it.
            )
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[self.process.stdout], daemon=True)
        self._reader.start()

    def run(
        self, task: Task, policy: RunPolicy, scratch: Path, report: Callable[[Progress], None]
    ) -> Any:
        supplier = self._assign(task, policy, scratch)
        # The clock starts with the first activity, and again with a batch and with a diagnosis.
        limit: float | None = _STARTUP_SECONDS
        since, started = time.monotonic(), False
        while True:
            message = self._receive(limit, since)
            if isinstance(message, Finished):
                return message.outcome
            if isinstance(message, Wanted):
                self._send(supplier.answer(message))
                since = time.monotonic()
                continue
            if not started or isinstance(message, Result):
                limit, since, started = policy.timeout, time.monotonic(), True
            report(message)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.kill()
        self._reader.join(timeout=5)
        for pipe in (self.process.stdin, self.process.stdout):
            with contextlib.suppress(OSError):
                assert pipe is not None
                pipe.close()
        shutil.rmtree(self.home, ignore_errors=True)

    def _environment(self) -> dict[str, str]:
        """With a temporary folder of its own, so that a crash leaves no file behind."""
        return os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.home))

    def _assign(self, task: Task, policy: RunPolicy, scratch: Path) -> Supplier:
        pickler = task.pickler()
        try:
            payload = pickler.dumps(task)
        except Exception as error:
            raise UsageError(
                f"cannot send the check to another process ({describe(error)}); "
                "pass isolate=False and no timeout"
            ) from error
        assignment = Assignment(
            payload,
            _conftest_files() | pickler.module_files,
            policy,
            scratch,
            sys.path,
            str(Path.cwd()),
            self._environment(),
        )
        self._log.write_bytes(b"")
        self._send(assignment)
        return Supplier(pickler.streams)

    def _send(self, message: object) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # If it has died, `_receive` says how.
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()

    def _read(self, answers: IO[bytes]) -> None:
        with contextlib.suppress(Exception):
            while True:
                self._answers.put(pickle.load(answers))
        self._answers.put(None)

    def _receive(self, limit: float | None, since: float) -> Any:
        left = None if limit is None else max(0, since + limit - time.monotonic())
        try:
            message = self._answers.get(timeout=left)
        except queue.Empty:
            self.kill()
            raise WorkerLost(Verdict.TIMEOUT, f"no answer after {limit:g} s") from None
        if message is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=5)
            self.kill()
            raise WorkerLost(Verdict.CRASH, _cause_of_death(self.process), self._last_words())
        return message

    def _last_words(self) -> str:
        """What was printed just before the fault handler's report, and its innermost frames."""
        log = printable(self._log.read_text(errors="replace"))
        printed, _, fault = log.partition("Fatal Python error")
        frames = fault.partition("Current thread")[2].splitlines()[1:4]
        return "\n".join([*printed.strip().splitlines()[-_LOG_LINES_SHOWN:], *frames])


_worker: _Worker | None = None


@contextlib.contextmanager
def isolated_run(
    task: Task, policy: RunPolicy, report: Callable[[Progress], None]
) -> Iterator[Result | WorkerLost]:
    """The task's outcome. Files that it reported stay until the block ends."""
    global _worker
    if _worker is None or _worker.owner != os.getpid() or _worker.process.poll() is not None:
        stop_worker()
        _worker = _Worker()
    scratch = Path(tempfile.mkdtemp(dir=_worker.home))
    reusable = False
    try:
        try:
            outcome = _worker.run(task, policy, scratch, report)
            reusable = True
        except WorkerLost as lost:
            outcome = lost
        except UsageError:
            reusable = True
            raise
        if not isinstance(outcome, Result | WorkerLost):
            raise outcome
        yield outcome
    finally:
        if not reusable:
            stop_worker()
        shutil.rmtree(scratch, ignore_errors=True)


@atexit.register
def stop_worker() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker is not None and worker.owner == os.getpid():
        worker.close()


def _cause_of_death(process: subprocess.Popen[bytes]) -> str:
    if -process.returncode in list(signal.Signals):
        return f"the process was killed by {signal.Signals(-process.returncode).name}"
    return f"the process exited with status {process.returncode}"


def _conftest_files() -> dict[str, str]:
    """No model refers to these, but they are where pytest's users register things."""
    modules = ((name, m) for name, m in list(sys.modules.items()) if name.endswith("conftest"))
    return {name: file for name, module in modules if (file := getattr(module, "__file__", None))}
