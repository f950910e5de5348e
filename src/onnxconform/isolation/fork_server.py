"""A process that imports the stack, runs nothing, and forks a child for whoever asks.

A fork takes milliseconds, where an import of torch takes seconds. But the fork of a process that
has used torch's threads can hang, and CUDA does not survive one. So no model and no code of the
user's ever runs here.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import importlib
import io
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

_LONGEST_REQUEST = 1 << 16
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")
address: socket.socket | None = None
"""Where this process sends its requests. A child gets that of whoever asked for it."""


class Descriptors(NamedTuple):
    """Those that come with a request for a child. A request without them only names modules."""

    control: int
    """A `Launch` comes in on it. The child's pid goes out, and later its exit code."""
    stdin: int
    stdout: int
    stderr: int
    server: int


@dataclass(frozen=True)
class Launch:
    """The child behaves like `python -c code *arguments`."""

    code: str
    arguments: Sequence[str]
    environment: dict[str, str]
    directory: str
    is_session_leader: bool

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-c", self.code, *self.arguments]


def import_for_good(modules: Iterable[str]) -> None:
    """What imports create lives on, so the collector need not walk it, now or in a child."""
    known = len(sys.modules)
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        if len(sys.modules) > known:
            gc.freeze()
        gc.enable()


def serve(descriptor: int) -> NoReturn:
    """Until nobody is left who could ask."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Path(os.devnull).open("r+b") as nothing:
        for standard in range(3):
            os.dup2(nothing.fileno(), standard)
    requests, is_sound = socket.socket(fileno=descriptor), True

    def child(descriptors: Descriptors) -> int:
        signal.signal(signal.SIGINT, on_interrupt)
        return _become(descriptors, afresh=not is_sound)

    def parent(descriptors: Descriptors) -> int:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        pid = fork_to(lambda: child(descriptors))
        for other in descriptors[1:]:
            os.close(other)
        Connection(descriptors.control).send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return 0

    while True:
        modules, received, _, _ = socket.recv_fds(
            requests, _LONGEST_REQUEST, len(Descriptors._fields)
        )
        if not modules:
            os._exit(0)
        try:
            import_for_good(modules.decode().split())
        except Exception:  # The child then starts afresh, and tells of the error if it recurs.
            is_sound = False
        is_sound = is_sound and not _has_started_a_gpu()
        if received:
            fork_to(functools.partial(parent, Descriptors(*received)))
        for each in received:
            os.close(each)


def fork_to(main: Callable[[], int]) -> int:
    """Returns the pid. The new process ends with `main`, and runs none of our exit handlers."""
    _flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = main()
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def _become(descriptors: Descriptors, *, afresh: bool) -> int:
    global address
    with Connection(descriptors.control) as control:
        launch: Launch = control.recv()
        if launch.is_session_leader:
            os.setsid()
        control.send(os.getpid())
    for standard, given in enumerate(descriptors[1:4]):
        os.dup2(given, standard)
        os.close(given)
    address = socket.socket(fileno=descriptors.server)
    address.set_inheritable(False)
    os.chdir(launch.directory)
    if afresh:
        os.execve(sys.executable, launch.command, launch.environment)
    os.environ.clear()
    os.environ.update(launch.environment)
    tempfile.tempdir = None
    sys.argv = ["-c", *launch.arguments]
    # The old object may hold what was read ahead from the old file.
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    atexit._clear()  # Those belong to the process that the server was forked from.
    try:
        exec(launch.code, {"__name__": "__main__"})
    finally:
        atexit._run_exitfuncs()
    return 0


def _has_started_a_gpu() -> bool:
    """As an import does that asks whether CUDA is available."""
    files = map(os.path.realpath, Path("/proc/self/fd").glob("*"))
    return any(file.startswith(_GPU_DEVICES) for file in files)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or nobody reads it.
            stream.flush()
