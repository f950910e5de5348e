"""The result of one case on one target, as it is kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxconform.core.operators import Operators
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
    operators: Operators = field(default_factory=dict, hash=False)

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
            **({"operators": self.operators} if self.operators else {}),
        }

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Record:
        texts = (*(line[name] for name in _TEXTS), *line["passes"], line.get("repeat", ""))
        if not all(isinstance(text, str) for text in texts) or type(line["opset"]) is not int:
            raise TypeError("a field has the wrong type")
        target = {each.name: line[each.name] for each in dataclasses.fields(Target)}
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
            operators=operators_from(line.get("operators", {})),
        )


def operators_from(written: Any) -> Operators:
    is_sound = isinstance(written, dict) and all(
        isinstance(dtypes, list) and all(isinstance(dtype, str) for dtype in dtypes)
        for dtypes in written.values()
    )
    if not is_sound:
        raise TypeError("operators must have a list of dtypes for each name")
    return dict(written)
