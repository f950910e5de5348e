"""The results file: JSON Lines, a header and then one record per case and target."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import portalocker

from onnxconform.core.errors import UsageError
from onnxconform.core.files import (
    FORMAT,
    TOO_DEEP,
    lock_beside,
    open_stream,
    require_readable_format,
)
from onnxconform.core.limits import LARGEST_TEXT, MIB
from onnxconform.core.packages import environment, installed
from onnxconform.core.target import FLOAT32
from onnxconform.results.records import Record

_START = b'{"format":'


@dataclass(frozen=True)
class Plan:
    """What a run set out to do, by which a report can tell what is missing."""

    selection: str
    """A digest of the cases and targets, which is the same in all shards of a run."""
    shard: int
    shards: int
    results: int
    """How many this shard is to have."""


@dataclass(frozen=True)
class ResultsFile:
    path: Path
    header: Mapping[str, Any]
    plan: Plan | None
    records: list[Record]
    cut_off: int
    """The length of an unfinished last line."""

    @classmethod
    def read_all(cls, path: Path) -> list[ResultsFile]:
        """One for each run in it: files that were joined with `cat` have a header each."""
        try:
            with path.open("rb") as file:
                return list(cls._runs_in(file, path))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error

    @classmethod
    def _runs_in(cls, file: BinaryIO, path: Path) -> Iterator[ResultsFile]:
        lines = _lines(file, path)
        header = _header(next(lines, (1, b""))[1], path)
        records: list[Record] = []
        cut_off = 0
        for number, line in lines:
            try:
                written = json.loads(line) if line.strip() else None
                if isinstance(written, dict) and "format" in written and "case" not in written:
                    yield cls(path, header, _plan(header, path), records, cut_off)
                    header, records, cut_off = _header(line, path), [], 0
                elif line.strip():
                    records.append(Record.from_json(written))  # type: ignore[arg-type]
            except UsageError:
                raise
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                if line.endswith(b"\n"):
                    cause = TOO_DEEP if isinstance(error, RecursionError) else repr(error)
                    raise UsageError(f"{path}, line {number}: not a result ({cause})") from error
                cut_off = len(line)
        yield cls(path, header, _plan(header, path), records, cut_off)

    @property
    def precision(self) -> str:
        return str(self.header.get("precision", FLOAT32))

    @property
    def translatable(self) -> dict[str, list[str]]:
        try:
            written = self.header.get("translates", {})
            return {exporter: list(map(str, names)) for exporter, names in written.items()}
        except (AttributeError, TypeError) as error:
            raise UsageError(f"{self.path}, line 1: translates is damaged ({error!r})") from error


def is_results_file(path: Path) -> bool:
    """In a format that this release writes."""
    try:
        with path.open("rb") as file:
            _header(file.readline(LARGEST_TEXT), path)
    except UsageError:
        return False
    return True


def _lines(file: BinaryIO, path: Path) -> Iterator[tuple[int, bytes]]:
    """A header starts a line of its own, even after a file that ended in mid-line."""
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_TEXT + 1), b""), 1):
        if len(line) > LARGEST_TEXT:
            limit = f"{LARGEST_TEXT // MIB} MiB"
            raise UsageError(f"{path}, line {number}: it is over the limit of {limit}")
        before, start, rest = line.partition(_START)
        pieces = (before.removesuffix(codecs.BOM_UTF8), start + rest)
        yield from ((number, piece) for piece in pieces if piece)


def _header(line: bytes, path: Path) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or "format" not in header:
        cause = "it is empty" if not line else "its first line is not a header"
        raise UsageError(f"{path} is not a results file: {cause}")
    require_readable_format(header["format"], path)
    if not isinstance(header.get("versions"), dict):
        raise UsageError(f"{path} is not a results file: its header names no versions")
    return header


def _plan(header: Mapping[str, Any], path: Path) -> Plan | None:
    if (written := header.get("plan")) is None:
        return None
    try:
        counts = (int(written[name]) for name in ("shard", "shards", "results"))
        return Plan(str(written["selection"]), *counts)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{path}, line 1: the plan is damaged ({error!r})") from error


class ResultsWriter:
    """Each line is flushed as it is written, so a run that is killed loses nothing finished."""

    def __init__(
        self,
        path: Path,
        command: str,
        versions: Mapping[str, str] | None = None,
        *,
        resume: bool = False,
        precision: str = FLOAT32,
    ) -> None:
        """`versions` are those of what is under test."""
        found = environment()
        found["versions"] |= versions or {}
        self._header: dict[str, Any] = {"format": FORMAT, **found, "command": command}
        if precision != FLOAT32:
            self._header["precision"] = precision
        self._path = path
        self._plan: Plan | None = None
        self._is_begun = False
        self.finished: list[Record] = []
        """Those of the run that this one resumes."""
        with contextlib.ExitStack() as stack, self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open_stream(path)
            if self._file is None:
                stack.enter_context(self._alone())
                self._take_over(resume)
            self._lock = stack.pop_all()

    def follow(self, plan: Plan, collected: Mapping[str, Any] | None = None) -> None:
        """To be called before the first record is added.

        `collected` has further `versions`, the `sources`, and what each exporter `translates`.
        """
        about = dict(collected or {})
        if self._plan is None:
            about["versions"] = self._header["versions"] | about.get("versions", {})
            self._header |= about | {"plan": dataclasses.asdict(plan)}
        elif self._plan != plan:
            raise UsageError(
                f"{self._path} is from a run of other cases, targets or shards; "
                "resume it with the options that it was started with"
            )
        elif self.finished and "sources" in about:
            then, now = self._header.get("sources") or {}, about["sources"]
            if changed := [name for name in now if then.get(name) != now[name]]:
                raise UsageError(
                    f"{self._path} cannot be resumed: {', '.join(changed)} changed since it was "
                    "written; run without resuming"
                )
        self._plan = plan

    def add(self, record: Record) -> None:
        """An earlier run's file is replaced only now, when there is a result to put in it."""
        lines = [record.to_json()] if self._is_begun else [self._header, record.to_json()]
        with self._writing():
            self._file = self._file or self._path.open("wb")
            self._file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            self._file.flush()
        self._is_begun = True

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # It tries again a write that has failed.
            if self._file:
                self._file.close()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Not a lock on the file itself, which on Windows would keep out its readers too."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_beside(self._path, wait=False))
            except portalocker.AlreadyLocked as error:
                raise UsageError(
                    f"another run is writing its results to {self._path}; "
                    "give each run its own file"
                ) from error
            except portalocker.LockException as error:
                raise UsageError(f"cannot lock {self._path}: {error}") from error
            yield

    def _take_over(self, resume: bool) -> None:
        path = self._path
        if not path.exists() or not path.stat().st_size:
            return
        # A slip such as `--results baseline.toml` must not cost the user that file.
        if not is_results_file(path):
            raise UsageError(f"{path} exists and is not a results file; it was left as it is")
        if earlier := resume and self._to_resume():
            self._header, self._plan = dict(earlier.header), earlier.plan
            self.finished, self._is_begun, self._file = earlier.records, True, path.open("a+b")
            self._file.seek(self._file.truncate(path.stat().st_size - earlier.cut_off) - 1)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")

    def _to_resume(self) -> ResultsFile | None:
        """None if there is nothing to go on from, so that one command serves the first run too."""
        path = self._path
        earlier, *joined = ResultsFile.read_all(path)
        if joined:
            raise UsageError(f"{path} holds several runs, so it cannot be resumed")
        if not earlier.records:
            return None
        if earlier.plan is None:
            problem = "does not say which cases it was to hold, so it cannot be resumed"
            raise UsageError(f"{path} {problem}")
        if earlier.precision != self._header.get("precision", FLOAT32):
            problem = f"was judged at precision {earlier.precision}"
            raise UsageError(f"{path} {problem}; resume it with that, or run without resuming")
        then = earlier.header["versions"]
        now = installed(*then) | self._header["versions"]
        if changed := [f"{name} {then[name]}" for name in then if then[name] != now.get(name)]:
            versions = ", ".join(changed)
            raise UsageError(f"{path} was made with {versions}, and cannot be resumed here")
        return earlier

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write results to {self._path}: {error.strerror}") from error
