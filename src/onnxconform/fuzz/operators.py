"""Reading the tables of operators and motifs."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Callable, Sequence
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
    "images": lambda x: x.ndim == 4 and x.is_floating_point(),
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
    is_of_a_motif: bool = False

    @classmethod
    def parse(cls, operator: str, written: str, *, is_of_a_motif: bool = False) -> Form:
        holes: list[Hole] = []

        def field(match: re.Match[str]) -> str:
            holes.append(Hole(match[1] or "", tuple(match[2].split(" | "))))
            return f"{match[0].partition('{')[0]}{{{len(holes) - 1}}}"

        code = _HOLE.sub(field, written)
        subject = next((hole.choices[0] for hole in holes if hole.choices[0] in SUBJECTS), "x")
        return cls(operator, code, tuple(holes), subject, is_of_a_motif)

    @property
    def writes(self) -> bool:
        return FAMILY_OF[self.operator] == WRITE

    def takes(self, subject: torch.Tensor) -> bool:
        return SUBJECTS[self.subject](subject)


@dataclass(frozen=True)
class Motif:
    """A run of statements, or a form by itself."""

    name: str
    steps: Sequence[Sequence[Form]]
    """For each, the forms to choose from."""
    operators: Sequence[str] = ()
    """The ONNX operators that it is about."""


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
LONE_FORMS = [
    Motif(f"{name} {number}", [[form]])
    for name, forms in OPERATORS.items()
    for number, form in enumerate(forms, 1)
]
# What an aimed run puts around an operator: those that optimizers merge with whatever is next.
NEIGHBOURS = [
    Form.parse(*written.split(": "))
    for written in (
        *("add: {x} + {weight(last)}", "mul: {floats} * 1.5", "neg: -{x}", "relu: {floats}.relu()"),
        *("transpose: {matrix}.transpose(-1, -2)", "reshape: {axes}.reshape({axes}.size(0), -1)"),
        *("unsqueeze: {x}.unsqueeze({0 | -1})", "getitem: {axes}[..., 1:]", "sum: {axes}.sum(-1)"),
        *("cat: torch.cat([{axes}, {axes}], -1)", "full_like: torch.full_like({x}, 2) * {x}"),
    )
]


@functools.cache
def motifs() -> dict[str, Motif]:
    def step(written: str) -> list[Form]:
        names, _, own_form = written.partition(": ")
        if own_form:
            return [Form.parse(names, own_form, is_of_a_motif=True)]
        return [form for name in names.split(" | ") for form in OPERATORS[name]]

    return {
        name: Motif(name, list(map(step, steps)), heading.split())
        for heading, rows in _read("motifs.toml").items()
        for name, steps in rows.items()
    }
