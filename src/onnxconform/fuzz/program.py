"""A tensor program as data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from onnxconform.core.tolerance import Array


class LeafKind(StrEnum):
    """Exporters fold, embed and promote each of these in another way."""

    INPUT = "input"
    CONSTANT = "constant"
    PARAMETER = "parameter"


@dataclass(frozen=True, eq=False)
class Leaf:
    """A tensor that the program does not compute."""

    kind: LeafKind
    value: Array

    def holding(self, value: Array) -> Leaf:
        return Leaf(self.kind, value)


@dataclass(frozen=True)
class Variable:
    """An argument that is a leaf, or an earlier statement's result."""

    name: str
    selects: bool = False
    """Whether it is an index or a mask, whose dtype is not a choice."""


@dataclass(frozen=True)
class Literal:
    """Any other argument, as Python code."""

    text: str
    trait: str = ""
    """What is unusual about it, such as `negative dim`."""
    plainer: tuple[Literal, ...] = ()
    """What shrinking may put in its place, the plainest first."""


@dataclass(frozen=True)
class Statement:
    operator: str
    form: str
    """Python code with a numbered field for each argument: `{0}.sum({1})`."""
    arguments: tuple[Variable | Literal, ...]
    result: str | None
    """None for a write to its first operand."""

    @property
    def variables(self) -> list[Variable]:
        return [argument for argument in self.arguments if isinstance(argument, Variable)]

    @property
    def operands(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def target(self) -> str:
        """The variable that it defines or writes to."""
        return self.result or self.operands[0]

    def code(self, spell: Callable[[str], str] = str) -> str:
        """Without the assignment to its result."""
        arguments = self.arguments
        return self.form.format(
            *(spell(a.name) if isinstance(a, Variable) else a.text for a in arguments)
        )

    def but(self, **changes: Any) -> Statement:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, eq=False)
class Program:
    leaves: Mapping[str, Leaf]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    dynamic_size: int | None = None
    """Each axis of an input that has this size is dynamic, and is tried at another size too."""
    is_optimized: bool = True
    """Whether the exporter's own optimizer runs, which leaves a pass less to do."""

    def but(self, **changes: Any) -> Program:
        return dataclasses.replace(self, **changes)

    @property
    def inputs(self) -> dict[str, Array]:
        return {
            name: leaf.value for name, leaf in self.leaves.items() if leaf.kind is LeafKind.INPUT
        }

    def dynamic_axes(self, name: str) -> list[int]:
        leaf = self.leaves[name]
        sizes = leaf.value.shape if leaf.kind is LeafKind.INPUT else ()
        return [axis for axis, size in enumerate(sizes) if size == self.dynamic_size]

    def at_the_other_size(self) -> Program:
        """With its dynamic axes longer, by values that repeat."""
        leaves = {}
        for name, leaf in self.leaves.items():
            value = leaf.value
            for axis in self.dynamic_axes(name):
                value = value.take(range(1, value.shape[axis] + 3), axis, mode="wrap")
            leaves[name] = leaf.holding(value)
        return self.but(leaves=leaves, dynamic_size=None)

    def with_leaves(self, changed: Mapping[str, Leaf]) -> Program:
        return self.but(leaves={**self.leaves, **changed})

    def with_statement(self, position: int, statement: Statement) -> Program:
        before, after = self.statements[:position], self.statements[position + 1 :]
        return self.but(statements=(*before, statement, *after))

    def literals(self) -> Iterator[tuple[int, int, Literal]]:
        """Each with the position of its statement, and its own among the arguments."""
        for position, statement in enumerate(self.statements):
            for place, argument in enumerate(statement.arguments):
                if isinstance(argument, Literal):
                    yield position, place, argument

    def with_argument(self, position: int, place: int, new: Variable | Literal) -> Program:
        statement = self.statements[position]
        arguments = (*statement.arguments[:place], new, *statement.arguments[place + 1 :])
        return self.with_statement(position, statement.but(arguments=arguments))

    def pruned(self) -> Program:
        """Without the leaves that no statement reads, and static if no dynamic axis is left."""
        read = {name for statement in self.statements for name in statement.operands}
        program = self.but(leaves={n: leaf for n, leaf in self.leaves.items() if n in read})
        is_dynamic = any(map(program.dynamic_axes, program.leaves))
        return program if is_dynamic else program.but(dynamic_size=None)
