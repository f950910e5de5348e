"""The results file: JSON Lines, a header and then one record per case and target."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError
from onnxconform.core.versions import environment, installed
from onnxconform.results.formats import FORMAT, require_readable_format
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
    def read(cls, path: Path) -> ResultsFile:
        try:
            with path.open("rb") as file:
                header = _header(file.readline(1 << 20), path)
                lines = file.readlines()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        records, cut_off = [], 0
        for number, line in enumerate(lines, 2):
            try:
                if line.strip():
                    records.append(Record.from_json(json.loads(line)))
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise UsageError(f"{path}, line {number}: not a result ({error!r})") from error
                cut_off = len(line)
        return cls(path, header, _plan(header, path), records, cut_off)

    @property
    def translatable(self) -> dict[str, list[str]]:
        try:
            written = self.header.get("translates", {})
            return {exporter: list(map(str, names)) for exporter, names in written.items()}
        except (AttributeError, TypeError) as error:
            raise UsageError(f"{self.path}, line 1: translates is damaged ({error!r})") from error


class ResultsWriter:
    """Each line is flushed as it is written, so a run that is killed loses nothing finished."""

    def __init__(
        self,
        path: Path,
        command: str,
        earlier: ResultsFile | None = None,
        versions: Mapping[str, str] | None = None,
    ) -> None:
        """Starts the file afresh, or goes on from `earlier`, which was read from it.

        `versions` are those of what is under test.
        """
        self._plan = earlier.plan if earlier else None
        self._header: dict[str, Any] = {
            "format": FORMAT,
            **_environment(versions),
            "command": command,
        }
        self._path = path
        try:
            _require_replaceable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            if earlier:
                _end_with_a_whole_line(earlier)
            self._file = path.open("ab" if earlier else "wb")
        except OSError as error:
            raise UsageError(f"cannot write results to {path}: {error.strerror}") from error
        # A pipe cannot be rewound, so there the header waits for its plan.
        if not earlier and self._file.seekable():
            self._write(self._header)

    def follow(self, plan: Plan, collected: Mapping[str, Any] | None = None) -> None:
        """To be called before the first record is added.

        `collected` has further `versions`, and what each exporter `translates`.
        """
        if self._plan is None:
            about = dict(collected or {})
            about["versions"] = self._header["versions"] | about.get("versions", {})
            if self._file.seekable():
                self._file.seek(0)
            self._write(self._header | about | {"plan": dataclasses.asdict(plan)})
        elif self._plan != plan:
            raise UsageError(
                f"{self._path} is from a run of other cases, targets or shards; "
                "resume it with the options that it was started with"
            )
        self._plan = plan

    def add(self, record: Record) -> None:
        self._write(record.to_json())

    def close(self) -> None:
        self._file.close()

    def _write(self, line: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()


def read_to_resume(path: Path, versions: Mapping[str, str]) -> ResultsFile | None:
    """None if there is nothing to go on from, so that one command serves the first run too."""
    if not path.is_file() or not path.stat().st_size:
        return None
    earlier = ResultsFile.read(path)
    if not earlier.records:
        return None
    if earlier.plan is None:
        raise UsageError(f"{path} does not say which cases it was to hold, so it cannot be resumed")
    then = earlier.header["versions"]
    now = installed(*then) | _environment(versions)["versions"]
    if changed := [f"{name} {then[name]}" for name in then if then[name] != now.get(name)]:
        raise UsageError(f"{path} was made with {', '.join(changed)}, and cannot be resumed here")
    return earlier


def _environment(versions: Mapping[str, str] | None) -> dict[str, Any]:
    found = environment()
    return found | {"versions": found["versions"] | dict(versions or {})}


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


def _end_with_a_whole_line(earlier: ResultsFile) -> None:
    with earlier.path.open("r+b") as file:
        file.seek(file.truncate(earlier.path.stat().st_size - earlier.cut_off) - 1)
        if file.read(1) != b"\n":
            file.write(b"\n")


def _require_replaceable(path: Path) -> None:
    """A slip such as `--results baseline.toml` must not cost the user that file."""
    if path.is_file() and path.stat().st_size and not is_results_file(path):
        raise UsageError(f"{path} exists and is not a results file; it was left as it is")


def is_results_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START
