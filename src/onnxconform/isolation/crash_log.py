"""How a process died, and what it printed that explains its death."""

from __future__ import annotations

import os
import re
import signal
from pathlib import Path

from onnxconform.core.errors import printable
from onnxconform.core.limits import MIB
from onnxconform.core.verdicts import WINDOWS_STATUS

_LINES_SHOWN, _FRAMES_SHOWN, _LINES_OF_A_PANIC = 6, 3, 3
_LONGEST_LINE = 500
_FAULT_HANDLER = re.compile("Fatal Python error|Windows fatal exception")
# Rust, Go, C++, assert(), glog and LLVM. A backtrace of any length may follow.
_PANIC = re.compile(
    r"panicked at|^panic: |terminate called|terminating (due to|with)|Assertion .*failed"
    r"|Check failed|LLVM ERROR|ERROR: \w+Sanitizer"
)
# From ntstatus.h, with the signal that the same fault gives elsewhere.
_SIGNALS_BY_STATUS = {
    **dict.fromkeys((0xC0000005, 0xC00000FD), "SIGSEGV"),
    **dict.fromkeys((0xC0000006, 0x80000002), "SIGBUS"),
    **dict.fromkeys((0xC000001D, 0xC0000096), "SIGILL"),
    **dict.fromkeys(range(0xC000008D, 0xC0000096), "SIGFPE"),
    **dict.fromkeys((0xC0000374, 0xC0000409, 0x40000015), "SIGABRT"),
    0x80000003: "SIGTRAP",
}
_SIGNALS_BY_WORDS = {
    "Aborted": "SIGABRT",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
    "Segmentation fault": "SIGSEGV",
}


def how_it_died(code: int, log: Path) -> tuple[str, str]:
    """In the same words on every platform, and the lines that go with them."""
    printed = crash_log(log)
    if -code in list(signal.Signals):
        return f"the process was killed by {signal.Signals(-code).name}", printed
    # A signal that is raised on Windows, as by `abort`, gives status 3. So may any program.
    end = _end_of(log) if code == 3 else ""
    raised = (n for words, n in _SIGNALS_BY_WORDS.items() if f"Fatal Python error: {words}" in end)
    if name := next(raised, _SIGNALS_BY_STATUS.get(code)):
        return f"the process was killed by {name}", f"{printed}\n{WINDOWS_STATUS}{code}".strip()
    return f"the process exited with status {code}", printed


def crash_log(log: Path) -> str:
    """A panic's message, the last lines before Python's fault handler, and its innermost frames."""
    printed, *fault = _FAULT_HANDLER.split(_end_of(log), maxsplit=1)
    frames = "".join(fault).partition("Current thread")[2].splitlines()[1 : 1 + _FRAMES_SHOWN]
    lines = [_shortened(line) for line in printed.strip().splitlines()]
    earlier, last = lines[:-_LINES_SHOWN], lines[-_LINES_SHOWN:]
    # The first, since a panic that may not unwind is followed by a second one about that.
    start = next((n for n, line in enumerate(earlier) if _PANIC.search(line)), len(earlier))
    panic = earlier[start : start + _LINES_OF_A_PANIC]
    gap = ["..."] if start + _LINES_OF_A_PANIC < len(earlier) else []
    return "\n".join([*panic, *gap, *last, *frames])


def _end_of(log: Path) -> str:
    """Only the end is searched, since a process may have printed without limit."""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - MIB))
        return printable(file.read(MIB).decode(errors="replace").replace("\r\n", "\n"))


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} ... {line[-half:]}"
