"""The result of one case on one target, as it is kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict

Key = tuple[str, Target]
_TEXTS = ("case", "exporter", "initializers", "backend", "provider", "message")


@dataclass(frozen=True)
class Record:
    case: str
    target: Target
    verdict: Verdict
    blame: Blame | None = None
    known: bool = False
    seconds: float = 0.0
    message: str = ""
    repeat: str = ""
    """For a failure, a shell command that runs it again."""
    stale: bool = False
    """Whether it is a pass that failed the run, since a baseline expects a failure."""

    @property
    def key(self) -> Key:
        return self.case, self.target

    @property
    def is_new(self) -> bool:
        """Whether it is a failure that no baseline expects."""
        return self.failed and not self.known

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
            **({"repeat": self.repeat} if self.repeat else {}),
            **({"stale": True} if self.stale else {}),
        }

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Record:
        texts = (*(line[name] for name in _TEXTS), *line["passes"], line.get("repeat", ""))
        if not all(isinstance(text, str) for text in texts) or type(line["opset"]) is not int:
            raise TypeError("a field has the wrong type")
        target = {field.name: line[field.name] for field in dataclasses.fields(Target)}
        target["passes"] = tuple(target["passes"])
        return cls(
            case=line["case"],
            target=Target(**target),
            verdict=Verdict(line["verdict"]),
            blame=Blame(line["blame"]) if line["blame"] else None,
            known=line["known"] is True,
            seconds=line["seconds"],
            message=line["message"],
            repeat=line.get("repeat", ""),
            stale=line.get("stale") is True,
        )
