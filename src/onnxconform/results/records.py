"""The result of one case on one target, as it is kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxconform.core.errors import shortened
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.limits import LONGEST_MESSAGE
from onnxconform.core.operators import Operators
from onnxconform.core.result import message_in
from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.results.measurements import Measurement

Key = tuple[str, Target]
NOT_TESTED = "not tested: "
"""How the message starts of a case that was skipped since its provider ran no node of it."""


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
    whole_message: str = ""
    """Where `message` has only an excerpt of an error."""
    reason: str = ""
    """For a known failure, that of its entry."""
    checks: tuple[Measurement, ...] = field(default=(), compare=False)
    """One for each that the test has made."""
    fingerprint: Fingerprint | None = None
    changed: tuple[bool, ...] = ()
    """For each graph that the passes were given, whether they changed it."""
    located: tuple[str, ...] = ()
    """Those of its operators at which the diagnosis found the failure."""

    @property
    def messages(self) -> list[str]:
        """What a baseline's pattern is held against, the whole first."""
        return [*filter(None, [self.whole_message]), message_in(self.message)]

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

    @property
    def is_untested(self) -> bool:
        return self.verdict is Verdict.SKIPPED and self.message.startswith(NOT_TESTED)

    def to_json(self) -> dict[str, Any]:
        return {
            "case": self.case,
            **target_to_json(self.target),
            "verdict": self.verdict.value,
            "blame": self.blame and self.blame.value,
            "known": self.known,
            "seconds": round(self.seconds, 4),
            "message": shortened(self.message, LONGEST_MESSAGE),
            **({"whole_message": self.whole_message} if self.whole_message else {}),
            **({"reason": self.reason} if self.reason else {}),
            **({"repeat": self.repeat} if self.repeat else {}),
            **({"stale": True} if self.stale else {}),
            **({"operators": self.operators} if self.operators else {}),
            **({"located": list(self.located)} if self.located else {}),
            **({"checks": [each.to_json() for each in self.checks]} if self.checks else {}),
            **({"fingerprint": self.fingerprint.to_json()} if self.fingerprint else {}),
            **({"changed": list(self.changed)} if self.changed else {}),
        }

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Record:
        optional = {key: line[key] for key in ("repeat", "whole_message", "reason") if key in line}
        located = tuple(line.get("located", ()))
        _require_texts(line["case"], line["message"], *optional.values(), *located)
        return cls(
            case=line["case"],
            target=target_from(line),
            verdict=Verdict(line["verdict"]),
            blame=Blame(line["blame"]) if line["blame"] else None,
            known=line["known"] is True,
            seconds=line["seconds"],
            message=line["message"],
            stale=line.get("stale") is True,
            operators=operators_from(line.get("operators", {})),
            checks=tuple(map(Measurement.from_json, line.get("checks", ()))),
            fingerprint=Fingerprint.from_json(pin) if (pin := line.get("fingerprint")) else None,
            changed=tuple(each is True for each in line.get("changed", ())),
            located=located,
            **optional,
        )


def target_to_json(target: Target) -> dict[str, Any]:
    return vars(target) | {"passes": list(target.passes)}


def target_from(line: Mapping[str, Any]) -> Target:
    fields = {each.name: line[each.name] for each in dataclasses.fields(Target)}
    opset, passes = fields.pop("opset"), tuple(fields.pop("passes"))
    _require_texts(*fields.values(), *passes)
    if type(opset) is not int:
        raise TypeError("a field has the wrong type")
    return Target(opset=opset, passes=passes, **fields)


def _require_texts(*values: object) -> None:
    if not all(isinstance(value, str) for value in values):
        raise TypeError("a field has the wrong type")


def operators_from(written: Any) -> Operators:
    is_sound = isinstance(written, dict) and all(
        isinstance(dtypes, list) and all(isinstance(dtype, str) for dtype in dtypes)
        for dtypes in written.values()
    )
    if not is_sound:
        raise TypeError("operators must have a list of dtypes for each name")
    return dict(written)
