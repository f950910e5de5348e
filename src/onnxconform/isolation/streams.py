"""The caller's data set. It stays in the caller's process, and a worker asks for each batch."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import cloudpickle

from onnxconform.core.errors import UsageError, describe


class Stream:
    """An iterable that is read one item at a time, with its errors put as the caller's."""

    def __init__(
        self,
        option: str,
        source: Iterable[Any],
        read: Callable[[Iterable[Any]], Iterator[Any]] = iter,
    ) -> None:
        self.option = option
        self.count = _length(source)
        self._source = source
        self._read = read
        self._is_spent = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_spent:
            raise UsageError(
                f"{self.option} is an iterator, and this check has to read it a second time; "
                "pass a list, a DataLoader or another iterable that can start again"
            )
        self._is_spent = isinstance(self._source, Iterator)
        number = 0
        try:
            for item in self._read(self._source):
                yield item
                number += 1
        except Exception as error:
            problem = f"reading {self.option}[{number}] raises {describe(error)}"
            raise UsageError(problem) from error
        if not number:
            raise UsageError(f"{self.option} is empty; if it is an iterator, it may be used up")


@dataclass(frozen=True)
class Wanted:
    """From the worker: an item of a stream. The first starts the stream anew."""

    stream: int
    item: int


@dataclass(frozen=True)
class Supplied:
    """To the worker. With neither an item nor an error, the stream has ended."""

    pickled: bytes | None = None
    error: str = ""


Ask = Callable[[Wanted], Supplied]


class Supplier:
    """The caller's end."""

    def __init__(self, streams: list[Stream]) -> None:
        self._streams = streams
        self._readers: dict[int, Iterator[Any]] = {}

    def answer(self, wanted: Wanted) -> Supplied:
        stream = self._streams[wanted.stream]
        if wanted.item == 0:
            self._readers[wanted.stream] = iter(stream)
        try:
            return Supplied(cloudpickle.dumps(next(self._readers[wanted.stream])))
        except StopIteration:
            return Supplied()
        except UsageError as error:
            return Supplied(error=str(error))
        except Exception as error:
            item = f"{stream.option}[{wanted.item}]"
            return Supplied(error=f"cannot send {item} to another process ({describe(error)})")


class RemoteStream(Stream):
    """The worker's end."""

    def __init__(self, ask: Ask, number: int, option: str, count: int | None) -> None:
        self.option, self.count = option, count
        self._ask, self._number = ask, number

    def __iter__(self) -> Iterator[Any]:
        for item in itertools.count():
            supplied = self._ask(Wanted(self._number, item))
            if supplied.error:
                raise UsageError(supplied.error)
            if supplied.pickled is None:
                return
            yield pickle.loads(supplied.pickled)


def _length(source: object) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # As a DataLoader's `len` raises, if its data set has none.
        return None
