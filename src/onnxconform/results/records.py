"""The results file: JSON Lines, a header and then one record per case and target."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError
from onnxconform.core.result import Blame, Verdict
from onnxconform.core.target import Target
from onnxconform.core.versions import environment
from onnxconform.results.formats import FORMAT


@dataclass(frozen=True)
class Record:
    case: str
    target: Target
    verdict: Verdict
    blame: Blame | None = None
    known: bool = False
    seconds: float = 0.0
    message: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict not in (Verdict.PASS, Verdict.SKIPPED)

    def to_json(self) -> dict[str, Any]:
        target = self.target
        return {
            "case": self.case,
            "exporter": target.exporter,
            "passes": list(target.passes),
            "opset": target.opset,
            "initializers": target.initializers,
            "backend": target.backend,
            "provider": target.provider,
            "verdict": self.verdict.value,
            "blame": self.blame and self.blame.value,
            "known": self.known,
            "seconds": round(self.seconds, 4),
            "message": self.message,
        }

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Record:
        target = {field.name: line[field.name] for field in dataclasses.fields(Target)}
        target["passes"] = tuple(target["passes"])
        return cls(
            case=line["case"],
            target=Target(**target),
            verdict=Verdict(line["verdict"]),
            blame=Blame(line["blame"]) if line["blame"] else None,
            known=line["known"],
            seconds=line["seconds"],
            message=line["message"],
        )


class ResultsWriter:
    """Each line is flushed as it is written, so a run that is killed loses nothing finished."""

    def __init__(self, path: Path, command: str) -> None:
        try:
            _require_replaceable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("w", encoding="utf-8", newline="\n")
        except OSError as error:
            raise UsageError(f"cannot write results to {path}: {error.strerror}") from error
        self._write({"format": FORMAT, **environment(), "command": command})

    def add(self, record: Record) -> None:
        self._write(record.to_json())

    def close(self) -> None:
        self._file.close()

    def _write(self, line: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(line) + "\n")
        self._file.flush()


def _require_replaceable(path: Path) -> None:
    """A slip such as `--results baseline.toml` must not cost the user that file."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
        if start and not start.startswith(b'{"format":'):
            raise UsageError(f"{path} exists and is not a results file; it was left as it is")
