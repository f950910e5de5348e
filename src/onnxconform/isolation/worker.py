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
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnxconform.core import machine
from onnxconform.core.errors import (
    NO_SPACE,
    DiskFull,
    NotTransferable,
    UsageError,
    describe,
    headline,
)
from onnxconform.core.loading import import_as
from onnxconform.core.machine import OWN_THREAD
from onnxconform.core.result import Result
from onnxconform.isolation.pickling import loads
from onnxconform.isolation.streams import Supplied, Wanted
from onnxconform.isolation.transfer import catch_up, refusals
from onnxconform.isolation.variables import GlobalVariable
from onnxconform.verifier.workspace import Activity, Checkpoint, Workspace

# The parent enforces the time limit. This much later, a worker that has lost it ends itself.
_GRACE_SECONDS = 10
# The dynamo exporter takes seconds to start, which a limit below this cannot spare.
_TIGHT_SECONDS = 60
ACTIVITY_FILE = "activity"
"""In the worker's folder. A check begins dozens of activities, and only its last ever matters."""
_loading = threading.Lock()


@dataclass(frozen=True)
class Assignment:
    """A pickled job, and as much of the parent's state as it takes to make sense of it."""

    job: bytes
    module_files: dict[str, str]
    digests: dict[GlobalVariable, bytes]
    timeout: float | None
    scratch: Path
    sys_path: list[str]
    directory: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Finished:
    """The last message about a job: its result, or the exception that it raised."""

    outcome: Any
    is_sound: bool
    """Whether the process can take another job."""


def main(home: Path) -> None:
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable()  # What is printed last is shown after a crash, and should be about it.

    activity = (home / ACTIVITY_FILE).open("wb", buffering=0)

    def send(message: object) -> None:
        if isinstance(message, Activity):
            activity.seek(0)
            activity.write(pickle.dumps(message))
            return
        answers.write(pickle.dumps(message))
        answers.flush()

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, name=OWN_THREAD, args=(jobs, inbox, home), daemon=True).start()
    while True:
        outcome: object
        try:
            outcome = _carry_out(inbox.get(), send, inbox.get)
        except Exception as error:
            outcome = _sendable(error)
        faulthandler.cancel_dump_traceback_later()
        send(Finished(outcome, is_sound=not (machine.device_has_failed or refusals)))


def _sendable(error: Exception) -> Exception:
    """Of a type that the parent is sure to unpickle, and acts on."""
    if isinstance(error, UsageError):
        kinds = (kind for kind in (DiskFull, NotTransferable) if isinstance(error, kind))
        return next(kinds, UsageError)(str(error))
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return OSError(error.errno, error.strerror)
    if isinstance(error, MemoryError):
        return MemoryError(str(error))
    return RuntimeError(f"the isolated check failed:\n{traceback.format_exc()}")


def refuse_while_loading() -> None:
    """Else a module that starts a worker would be imported by that worker, and so on for ever.

    It is no `UsageError`, which `fix` would catch, and so run the rest of the module here too.
    """
    if _loading.locked():
        raise RuntimeError("its module starts a check on import; move that into a function")


def last_activity(home: Path) -> Activity | None:
    """Of a worker that has died."""
    written = (home / ACTIVITY_FILE).read_bytes()
    return pickle.loads(written) if written else None


def _listen(jobs: IO[bytes], inbox: queue.SimpleQueue[Any], home: Path) -> None:
    """The pipe closes when the parent ends, however it ends; nothing may outlive it."""
    with contextlib.suppress(Exception):
        while True:
            inbox.put(pickle.load(jobs))
    shutil.rmtree(home, ignore_errors=True)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _carry_out(
    assignment: Assignment, send: Callable[[object], None], receive: Callable[[], Any]
) -> object:
    timeout = assignment.timeout

    def start_clock() -> None:
        if timeout:
            faulthandler.dump_traceback_later(timeout + _GRACE_SECONDS, exit=True)

    def exchange(question: object) -> Any:
        send(question)
        return receive()

    def ask(wanted: Wanted) -> Supplied:
        faulthandler.cancel_dump_traceback_later()
        supplied: Supplied = exchange(wanted)
        start_clock()
        return supplied

    _adopt(assignment)
    with _loading:
        notes = list(_import_all(assignment.module_files))
        catch_up(assignment.digests, exchange)
        try:
            work, settings, warm_up = loads(assignment.job, ask)
        except Exception as error:
            why = "; ".join([describe(error), *notes])
            raise NotTransferable(f"cannot rebuild the model in another process: {why}") from None
    if warm_up and timeout and timeout < _TIGHT_SECONDS:
        warm_up()
    _freeze_imports()

    started = False

    def noted(message: object) -> object:
        return message.noting(*notes) if isinstance(message, Result) else message

    def report(progress: object) -> None:
        nonlocal started
        if not started or isinstance(progress, Result | Checkpoint):  # As the parent's clock does.
            start_clock()
        if not started and isinstance(progress, Activity):
            send(Checkpoint())
        started = True
        send(noted(progress))

    try:
        with settings():
            return noted(work(Workspace(assignment.scratch, report)))
    except UsageError as error:
        error.args = ("; ".join([str(error), *notes]),)
        raise
    finally:
        if refusals:
            raise refusals[0]


def _adopt(assignment: Assignment) -> None:
    sys.path[:] = assignment.sys_path
    os.chdir(assignment.directory)
    for name in os.environ.keys() - assignment.environment.keys():
        del os.environ[name]
    os.environ.update(assignment.environment.items() - os.environ.items())


def _import_all(module_files: dict[str, str]) -> Iterator[str]:
    """Importing is what registers operators, symbolic functions and pytrees. Yields notes."""
    for name, file in module_files.items():
        try:
            if name not in sys.modules:
                _import(name, Path(file))
        except (Exception, SystemExit) as error:
            yield f"the isolated process could not import {file}: {headline(describe(error))}"


def _import(name: str, file: Path) -> None:
    try:
        importlib.import_module(name)
    except ImportError:
        import_as(name, file)


_frozen_modules = 0


def _freeze_imports() -> None:
    """What imports create lives for good; the collector need not walk it again and again."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        _frozen_modules = len(sys.modules)
        gc.freeze()
