"""Keeping exporters and runtimes from talking over the caller."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop warnings, log records and all that is printed, also by C++."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        _flush()
        sink = stack.enter_context(Path(os.devnull).open("wb"))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        # The process's own streams, since a library imported meanwhile may keep hold of them.
        stack.enter_context(contextlib.redirect_stdout(sys.__stdout__))
        stack.enter_context(contextlib.redirect_stderr(sys.__stderr__))
        stack.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()
