"""Writing a results file, or going on from one."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import portalocker

from onnxconform.core.errors import UsageError
from onnxconform.core.files import lock_beside, open_stream
from onnxconform.core.versions import environment, installed
from onnxconform.results.formats import FORMAT
from onnxconform.results.journal import Plan, ResultsFile, is_results_file
from onnxconform.results.records import Record


class ResultsWriter:
    """Each line is flushed as it is written, so a run that is killed loses nothing finished."""

    def __init__(
        self,
        path: Path,
        command: str,
        versions: Mapping[str, str] | None = None,
        *,
        resume: bool = False,
    ) -> None:
        """`versions` are those of what is under test."""
        found = environment()
        found["versions"] |= versions or {}
        self._header: dict[str, Any] = {"format": FORMAT, **found, "command": command}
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
