"""Keeping exporters and runtimes from talking over the caller, whose other threads are heard."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from onnxconform.core.machine import is_alone


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop this thread's warnings, log records and prints; and C++'s, if there is no other."""
    muted, handle = _Muted(), logging.Logger.handle

    def unless_muted(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not muted.match():
            handle(logger, record)

    with contextlib.ExitStack() as stack:
        stack.callback(muted.end)
        stack.enter_context(warnings.catch_warnings())
        warnings.filters.insert(0, ("ignore", muted, Warning, None, 0))  # type: ignore[attr-defined]
        stack.enter_context(mock.patch.object(logging.Logger, "handle", unless_muted))
        if is_alone():
            stack.enter_context(_descriptors_at_nothing())
        stack.enter_context(contextlib.redirect_stdout(_ThreadAwareStream("stdout", muted)))
        stack.enter_context(contextlib.redirect_stderr(_ThreadAwareStream("stderr", muted)))
        yield


class _Muted:
    """The present thread. It can stand in a warning filter, in place of a pattern."""

    def __init__(self) -> None:
        self._thread, self.has_ended = threading.get_ident(), False

    def match(self, _: str = "") -> bool:
        return not self.has_ended and threading.get_ident() == self._thread

    def end(self) -> None:
        self.has_ended = True


class _ThreadAwareStream:
    """A library that is imported meanwhile may keep it, and then has the process's own stream."""

    def __init__(self, name: str, muted: _Muted) -> None:
        self._name, self._muted, self._replaced = name, muted, getattr(sys, name)

    @property
    def _stream(self) -> Any:
        return getattr(sys, f"__{self._name}__") if self._muted.has_ended else self._replaced

    def write(self, text: str) -> int:
        if self._stream is not None and not self._muted.match():
            self._stream.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _descriptors_at_nothing() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _flush()
        sink = stack.enter_context(Path(os.devnull).open("wb"))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        stack.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()
