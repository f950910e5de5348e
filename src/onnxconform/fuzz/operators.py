"""Reading the tables of operators and motifs."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

WRITE = "write"
SUBJECTS: dict[str, Callable[[torch.Tensor], bool]] = {
    "x": lambda x: True,
    "floats": lambda x: x.is_floating_point(),
    "bits": lambda x: not x.is_floating_point(),
    "truth": lambda x: x.dtype == torch.bool,
    "axes": lambda x: x.ndim >= 1,
    "matrix": lambda x: x.ndim >= 2,
    "squeezable": lambda x: 1 in x.shape,
    "batch": lambda x: x.ndim >= 2 and x.is_floating_point(),
    "signal": lambda x: x.ndim in (2, 3) and x.is_floating_point(),
    "sequence": lambda x: x.ndim == 3 and x.is_floating_point(),
    "image": lambda x: x.ndim in (3, 4) and x.is_floating_point(),
    "volume": lambda x: x.ndim in (4, 5) and x.is_floating_point(),
}
_HOLE = re.compile(r"(?:(\w+)=)?\{([^}]*)\}")


@dataclass(frozen=True)
class Hole:
    keyword: str
    """That of the argument which it fills, if it is given by one."""
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Form:
    operator: str
    code: str
    """With a numbered field for each hole."""
    holes: tuple[Hole, ...]
    subject: str

    @classmethod
    def parse(cls, operator: str, written: str) -> Form:
        holes: list[Hole] = []

        def field(match: re.Match[str]) -> str:
            holes.append(Hole(match[1] or "", tuple(match[2].split(" | "))))
            return f"{match[0].partition('{')[0]}{{{len(holes) - 1}}}"

        code = _HOLE.sub(field, written)
        subject = next((hole.choices[0] for hole in holes if hole.choices[0] in SUBJECTS), "x")
        return cls(operator, code, tuple(holes), subject)

    @property
    def writes(self) -> bool:
        return FAMILY_OF[self.operator] == WRITE

    def takes(self, subject: torch.Tensor) -> bool:
        return SUBJECTS[self.subject](subject)


Motif = list[list[Form]]
"""For each step, the forms to choose from."""


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text("utf-8"))


def _forms(operator: str, written: str | list[str]) -> list[Form]:
    return [
        Form.parse(operator, one) for one in ([written] if isinstance(written, str) else written)
    ]


_FAMILIES = _read("operators.toml")
FAMILY_OF: dict[str, str] = {name: family for family, rows in _FAMILIES.items() for name in rows}
OPERATORS = {name: _forms(name, _FAMILIES[family][name]) for name, family in FAMILY_OF.items()}
FORMS = [form for forms in OPERATORS.values() for form in forms]


@functools.cache
def motifs() -> dict[str, Motif]:
    def step(written: str) -> list[Form]:
        names, _, own_form = written.partition(": ")
        if own_form:
            return _forms(names, own_form)
        return [form for name in names.split(" | ") for form in OPERATORS[name]]

    return {name: list(map(step, steps)) for name, steps in _read("motifs.toml").items()}
