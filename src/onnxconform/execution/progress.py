"""A progress bar for long work, if there is a terminal to show it on."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import IO, TYPE_CHECKING

from onnxconform.verifier.workspace import Advance

if TYPE_CHECKING:
    from rich.progress import Progress

_FEWEST_WORTH_A_BAR = 10


class ProgressBar(contextlib.ExitStack):
    """It appears with the first advance, and leaves nothing behind."""

    def __init__(self) -> None:
        super().__init__()
        self._terminal: IO[str] | None = sys.stderr if sys.stderr and sys.stderr.isatty() else None
        if self._terminal is not None and self._terminal is sys.__stderr__:
            # A check points the process's own descriptor at nothing while it runs.
            duplicate = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding)
            self._terminal = self.enter_context(duplicate)
        self._bar: Progress | None = None

    def show(self, advance: Advance) -> None:
        if self._terminal is None or (advance.total or _FEWEST_WORTH_A_BAR) < _FEWEST_WORTH_A_BAR:
            return
        self._bar = self._bar or self.enter_context(_bar_on(self._terminal))
        failed = f"{advance.failed} failed" if advance.failed else ""
        [task] = self._bar.task_ids
        self._bar.tasks[0].total = advance.total  # To `update`, None means that it stays.
        self._bar.update(task, completed=advance.done, description=advance.what, failed=failed)


def _bar_on(terminal: IO[str]) -> Progress:
    from rich import console, progress  # It is slow to import, and seldom needed.

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "{task.fields[failed]}",
        console=console.Console(file=terminal),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=None, failed="")
    return bar
