"""A program as Python source. The module that is checked is built from this very text."""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.program import LeafKind, Program

# A program's globals. Dynamo's strict capture looks them up in the module that they name.
GLOBALS = {"__name__": __name__, "torch": torch, "F": F}
_INDENT = " " * 4


@dataclass(frozen=True)
class Listing:
    program: Program

    @functools.cached_property
    def body(self) -> list[str]:
        """The lines of `forward`."""
        spell = self._names.__getitem__
        lines = [
            (f"{spell(each.result)} = " if each.result else "") + each.code(spell)
            for each in self.program.statements
        ]
        return [*lines, f"return {', '.join(map(spell, self.program.outputs))}"]

    @functools.cached_property
    def module(self) -> str:
        """The definition of a class `Model`."""
        state = []
        for name, leaf in self.program.leaves.items():
            if leaf.kind is not LeafKind.INPUT:
                value = tensor_code(leaf.value)
                if leaf.kind is LeafKind.PARAMETER:
                    value = f"torch.nn.Parameter({value}, requires_grad=False)"
                state.append(f"{self._names[name]} = {value}")
        methods = [_block(f"def forward({', '.join(['self', *self.input_names])}):", self.body)]
        if state:
            methods.insert(0, [*_block("def __init__(self):", ["super().__init__()", *state]), ""])
        return "\n".join(_block("class Model(torch.nn.Module):", [*itertools.chain(*methods)]))

    @property
    def input_names(self) -> list[str]:
        return [self._names[name] for name in self.program.inputs]

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        axes = {name: self.program.dynamic_axes(name) for name in self.program.inputs}
        return {self._names[name]: dict.fromkeys(own, "n") for name, own in axes.items() if own}

    @property
    def calls(self) -> list[list[Array]]:
        """The example's inputs and, if it has dynamic axes, those of another size."""
        other = [self.program.at_the_other_size()] if self.program.dynamic_size else []
        return [list(program.inputs.values()) for program in (self.program, *other)]

    def build(self) -> torch.nn.Module:
        namespace: dict[str, Any] = dict(GLOBALS)
        exec(self.module, namespace)
        model: torch.nn.Module = namespace["Model"]()
        return model

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        supply = {
            LeafKind.INPUT: _spellings("xyz"),
            LeafKind.CONSTANT: (f"self.{name}" for name in _spellings("k")),
            LeafKind.PARAMETER: (f"self.{name}" for name in _spellings("p")),
        }
        names = {name: next(supply[leaf.kind]) for name, leaf in self.program.leaves.items()}
        results = filter(None, (statement.result for statement in self.program.statements))
        return names | dict(zip(results, _spellings(string.ascii_lowercase[:8]), strict=False))


def tensor_code(value: Array) -> str:
    is_implied = value.size and value.dtype.name in ("float32", "int64", "bool")
    dtype = "" if is_implied or value.dtype.name == "float32" else f", dtype=torch.{value.dtype}"
    if not value.size:
        return f"torch.zeros({value.shape}{dtype})"
    # By way of text, for the fewest digits that give the same value in its own dtype.
    numbers = value.astype(str).astype(float) if value.dtype.kind == "f" else value
    return f"torch.tensor({numbers.tolist()}{dtype})"


def _spellings(letters: str) -> Iterator[str]:
    yield from letters
    yield from (f"{letter}{number}" for number in itertools.count(2) for letter in letters)


def _block(header: str, lines: list[str]) -> list[str]:
    return [header, *(line and _INDENT + line for line in lines)]
