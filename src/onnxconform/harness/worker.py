"""The process in which isolated checks run. It takes jobs on stdin and answers on stdout."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import logging
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnxconform.core.errors import UsageError, describe
from onnxconform.core.loading import import_as

# The parent enforces the time limit. This much later, a worker that has lost it ends itself.
_GRACE_SECONDS = 10
# The dynamo exporter takes seconds to start, which a limit below this cannot spare.
_TIGHT_SECONDS = 60


@dataclass(frozen=True)
class Assignment:
    """A pickled job, and as much of the parent's state as it takes to make sense of it."""

    job: bytes
    module_files: dict[str, str]
    scratch: Path
    timeout: float | None
    sys_path: list[str]
    directory: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Finished:
    """The last message about a job: its result, or the exception that it raised."""

    outcome: Any


def main(home: Path) -> None:
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    logging.disable()  # What is printed last is shown after a crash, and should be about it.
    assignments: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(jobs, assignments, home), daemon=True).start()

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    while True:
        try:
            outcome = _carry_out(assignments.get(), send)
        except UsageError as error:
            outcome = UsageError(str(error))
        except Exception:
            outcome = RuntimeError(f"the isolated check failed:\n{traceback.format_exc()}")
        faulthandler.cancel_dump_traceback_later()
        send(Finished(outcome))


def _listen(jobs: IO[bytes], assignments: queue.SimpleQueue[Assignment], home: Path) -> None:
    """The pipe closes when the parent ends, however it ends; nothing may outlive it."""
    with contextlib.suppress(Exception):
        while True:
            assignments.put(pickle.load(jobs))
    shutil.rmtree(home, ignore_errors=True)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _carry_out(assignment: Assignment, send: Any) -> Any:
    _adopt(assignment)
    from onnxconform.exporters.interface import resolve_exporter
    from onnxconform.exporters.torchscript import TorchScriptExporter
    from onnxconform.exporters.warm import start_up
    from onnxconform.harness.pipeline import conduct

    try:
        job = pickle.loads(assignment.job)
    except Exception as error:
        raise UsageError(
            f"cannot rebuild the model in another process: {describe(error)}"
        ) from None
    timeout = assignment.timeout
    exporter = resolve_exporter(job.options.exporter)
    if timeout and timeout < _TIGHT_SECONDS and not isinstance(exporter, TorchScriptExporter):
        start_up()
    _freeze_imports()

    def report(progress: object) -> None:
        if timeout:
            faulthandler.dump_traceback_later(timeout + _GRACE_SECONDS, exit=True)
        send(progress)

    return conduct(job, assignment.scratch, report)


def _adopt(assignment: Assignment) -> None:
    sys.path[:] = assignment.sys_path
    os.chdir(assignment.directory)
    if dict(os.environ) != assignment.environment:
        os.environ.clear()
        os.environ.update(assignment.environment)
    # Importing is what registers operators, symbolic functions and pytrees.
    for name, file in assignment.module_files.items():
        if name not in sys.modules:
            with contextlib.suppress(Exception):
                try:
                    importlib.import_module(name)
                except ImportError:
                    import_as(name, Path(file))


_frozen_modules = 0


def _freeze_imports() -> None:
    """What imports create lives for good; the collector need not walk it again and again."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        _frozen_modules = len(sys.modules)
        gc.freeze()
