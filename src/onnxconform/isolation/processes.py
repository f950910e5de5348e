"""Starting a Python process: on Linux by asking the fork server, and elsewhere by spawning one."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from onnxconform.isolation import fork_server
from onnxconform.isolation.fork_server import Launch

CAN_FORK = sys.platform == "linux"
STARTUP_SECONDS = 600
_SERVE = (
    "import os, sys; sys.path[:] = sys.argv[1:]; "
    f"from {fork_server.__name__} import serve; serve(os.dup(0))"
)
# With one of these imported, there is no telling which threads or devices have been started.
_RUNTIMES = ("torch", "onnxruntime", "openvino")
_asking = threading.Lock()


class ForkedProcess:
    """As much of `subprocess.Popen` as is needed of a child of the fork server."""

    def __init__(self, control: Connection, stdin: int, stdout: int) -> None:
        self.pid: int = control.recv()
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.returncode: int | None = None
        self._control = control
        self._waiting = threading.Lock()

    def poll(self, timeout: float | None = 0) -> int | None:
        with self._waiting:
            if self.returncode is None and self._control.poll(timeout):
                with self._control:
                    try:
                        self.returncode = self._control.recv()
                    except EOFError:  # Its parent was killed, most likely together with it.
                        self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if (code := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        return code

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


Process = subprocess.Popen[bytes] | ForkedProcess


def start_python(
    code: str,
    arguments: Sequence[str] = (),
    *,
    modules: Iterable[str] = (),
    environment: Mapping[str, str] = os.environ,
    stderr: int = 2,
    new_session: bool = False,
) -> Process:
    """`python -c code *arguments`, with pipes for its input and output.

    `modules` are some that it will import. They must be ours, or those of the stack.
    """
    launch = Launch(code, arguments, dict(environment), str(Path.cwd()), new_session)
    if CAN_FORK and (process := _forked(launch, modules, stderr)):
        return process
    return subprocess.Popen(
        launch.command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=launch.environment,
        start_new_session=new_session,
    )


def has_run_nothing() -> bool:
    """Whether this process is sure to be safe to fork, and to stay so if it only imports."""
    return CAN_FORK and threading.active_count() == 1 and sys.modules.keys().isdisjoint(_RUNTIMES)


def share_imports(modules: Iterable[str]) -> None:
    """If it is safe, import these and fork the server from here, so that it needs no imports."""
    if not has_run_nothing():
        return
    fork_server.import_for_good(modules)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def serve() -> int:
        ours.close()
        fork_server.serve(theirs.detach())

    with theirs:
        fork_server.fork_to(serve)
    fork_server.address = ours


def preload(modules: Iterable[str]) -> None:
    """Have the server import these meanwhile, for the processes that are still to start."""
    if CAN_FORK:
        _ask(modules)


def _forked(launch: Launch, modules: Iterable[str], stderr: int) -> ForkedProcess | None:
    """None if the server has died or hangs, as it may in an import."""
    control, their_control = multiprocessing.Pipe()
    (their_stdin, stdin), (stdout, their_stdout) = os.pipe(), os.pipe()
    with their_control, os.fdopen(their_stdin), os.fdopen(their_stdout, "w"):
        _ask(modules, [their_control.fileno(), their_stdin, their_stdout, stderr])
    with contextlib.suppress(EOFError, OSError):
        control.send(launch)
        if control.poll(STARTUP_SECONDS):
            return ForkedProcess(control, stdin, stdout)
    control.close()
    os.close(stdin)
    os.close(stdout)
    return None


def _ask(modules: Iterable[str], descriptors: Sequence[int] = ()) -> None:
    request = " ".join([__name__, *modules]).encode()
    with _asking:
        server = fork_server.address = fork_server.address or _spawned_server()
        try:
            socket.send_fds(
                server, [request], [*descriptors, server.fileno()] if descriptors else []
            )
        except OSError:  # It has died. The next request starts another.
            server.close()
            fork_server.address = None


def _spawned_server() -> socket.socket:
    """It ends by itself once this process and its children have."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        as_stdin = (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)
        command = [sys.executable, "-c", _SERVE, *map(str, sys.path)]
        os.posix_spawn(sys.executable, command, os.environ, file_actions=[as_stdin])
    return ours
