"""Running a program in eager, a statement at a time, with what is known of each value."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import torch

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.fairness import Unfair, fair_result, magnitude, passes_on_errors
from onnxconform.fuzz.literals import SCALAR
from onnxconform.fuzz.operators import FAMILY_OF
from onnxconform.fuzz.program import Kind, Leaf, Literal, Program, Statement
from onnxconform.fuzz.style import PLAIN_DTYPE

_LARGE = 20
_SPATIAL = re.compile(r"F\.\w+(\d)d\(")
# The operators of these families move or choose values, and add no rounding of their own.
_EXACT = ("elementwise", "logic", "view", "rearranging", "indexing")


def dtype_name(x: torch.Tensor) -> str:
    return str(x.dtype)[len("torch.") :]


class Evaluation:
    """A program as far as it has been run. A statement that is `Unfair` leaves it as it was."""

    def __init__(self, dynamic_size: int | None) -> None:
        self.dynamic_size = dynamic_size
        self.leaves: dict[str, Leaf] = {}
        self.statements: list[Statement] = []
        self.values: dict[str, torch.Tensor] = {}
        self.first_values: dict[str, Array] = {}
        """Each result as it was before any write."""
        self.kinds: dict[str, Kind] = {}
        """For a result, the kind of leaf that could take its place."""
        self.bases: dict[str, str] = {}
        """For each variable, the first that had its memory."""
        self.traits: list[frozenset[str]] = []
        """For each statement, what is unusual about its arguments."""
        self._dynamic: set[str] = set()
        self._rounded: set[str] = set()

    @classmethod
    def of(cls, program: Program) -> Evaluation:
        evaluation = cls(program.dynamic_size)
        for statement in program.statements:
            traits = evaluation.traits_of(statement, program.leaves)
            evaluation.run(statement, program.leaves, traits)
        if program.dynamic_size:
            cls.of(program.at_the_other_size())
        return evaluation

    def add_leaf(self, name: str, leaf: Leaf) -> None:
        self.leaves[name], self.values[name] = leaf, torch.from_numpy(leaf.value)
        self.kinds[name], self.bases[name] = leaf.kind, name

    def run(self, statement: Statement, leaves: Mapping[str, Leaf], traits: frozenset[str]) -> None:
        """`leaves` has those of its operands that no statement has read yet."""
        new = {name: leaves[name] for name in statement.operands if name not in self.values}
        operands = self._operands(statement, leaves)
        if statement.result is None:
            self._require_writable(statement)
        rounded = [name for name in operands if self.bases.get(name) in self._rounded]
        result = fair_result(statement, operands, rounded)
        for unseen, leaf in new.items():
            self.add_leaf(unseen, leaf)
        self._dynamic |= {statement.target} if "dynamic" in traits else set()
        self.statements.append(statement)
        self.traits.append(traits)
        if statement.result:
            self._define(statement.result, result, operands)
        else:
            operands[statement.target].copy_(result)
        if result.is_floating_point() and (rounded or FAMILY_OF[statement.operator] not in _EXACT):
            self._rounded.add(self.bases[statement.target])

    def traits_of(self, statement: Statement, leaves: Mapping[str, Leaf]) -> frozenset[str]:
        operands = self._operands(statement, leaves)
        data = [operands[variable.name] for variable in statement.variables if not variable.selects]
        traits = {a.trait for a in statement.arguments if isinstance(a, Literal) and a.trait}
        if sum(SCALAR in trait for trait in traits) > 1:  # The others imply it.
            traits.discard(SCALAR)
        traits.update(_traits_of_data(data))
        indices = (operands[variable.name] for variable in statement.variables if variable.selects)
        traits.update("negative index" for x in indices if x.numpy().min(initial=0) < 0)
        if _lacks_a_batch_axis(statement, data):
            traits.add("unbatched")
        for name, x in operands.items():
            kind = self.kinds.get(name) or leaves[name].kind
            is_dynamic_input = name not in self.first_values and self.dynamic_size in x.shape
            holding = {
                "rank 0": x.ndim == 0,
                "empty": x.numel() == 0,
                "dynamic": name in self._dynamic or (kind is Kind.INPUT and is_dynamic_input),
                str(kind): kind is not Kind.INPUT,
            }
            traits.update(trait for trait, holds in holding.items() if holds)
        return frozenset(traits)

    def shows_errors_in(self, operand: str) -> bool:
        """Whether the result of the last statement would."""
        statement = self.statements[-1]
        if statement.result is None or not self.values[operand].is_floating_point():
            return True
        operands = self._operands(statement, self.leaves)
        return passes_on_errors(statement, operands, operand, self.first_values[statement.result])

    def aliases(self, name: str) -> list[str]:
        return [other for other, base in self.bases.items() if base == self.bases[name]]

    def can_write_to(self, name: str) -> bool:
        """A leaf belongs to the caller or the module, and the next call would see the change."""
        return self.bases[name] not in self.leaves and not _overlaps_itself(self.values[name])

    def _operands(
        self, statement: Statement, leaves: Mapping[str, Leaf]
    ) -> dict[str, torch.Tensor]:
        return {
            name: self.values[name] if name in self.values else torch.from_numpy(leaves[name].value)
            for name in statement.operands
        }

    def _define(self, name: str, value: torch.Tensor, operands: Mapping[str, torch.Tensor]) -> None:
        shared = (self.bases[n] for n, x in operands.items() if _share_memory(x, value))
        self.bases[name] = next(shared, name)
        kinds = {self.kinds[operand] for operand in operands}
        self.kinds[name] = next(kind for kind in Kind if kind in kinds)
        self.values[name], self.first_values[name] = value, value.numpy().copy()

    def _require_writable(self, statement: Statement) -> None:
        target, *others = statement.operands
        if target not in self.values or not self.can_write_to(target):
            raise Unfair("it writes to a leaf, or twice to one place")
        if any(self.bases.get(other) == self.bases[target] for other in others):
            raise Unfair("it reads the memory that it writes")


def _traits_of_data(data: list[torch.Tensor]) -> Iterator[str]:
    dtypes = set(map(dtype_name, data))
    yield from (("mixed " if len(dtypes) > 1 else "") + name for name in dtypes - {PLAIN_DTYPE})
    if any(magnitude(x) > _LARGE for x in data):
        yield "large"


def _lacks_a_batch_axis(statement: Statement, data: list[torch.Tensor]) -> bool:
    spatial = _SPATIAL.match(statement.form)
    return spatial is not None and data[0].ndim == int(spatial[1]) + 1


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _overlaps_itself(x: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False
