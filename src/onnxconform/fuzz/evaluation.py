"""Running a program in eager, a statement at a time, and refusing what would be no fair test."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.program import Kind, Leaf, Literal, Program, Statement
from onnxconform.fuzz.style import PLAIN_DTYPE
from onnxconform.pytorch.unspecified import Irregularities

NAMESPACE = {"torch": torch, "F": torch.nn.functional}
_MOST_ELEMENTS, _HIGHEST_RANK = 600, 5
_LARGEST, _LARGEST_HALF, _LARGE = 1e6, 16, 20
_NARROW = (torch.uint8, torch.int8)


class Unfair(Exception):
    """Eager refuses a statement, or gives a result that is an accident of its implementation."""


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

    @classmethod
    def of(cls, program: Program) -> Evaluation:
        evaluation = cls(program.dynamic_size)
        for statement in program.statements:
            evaluation.run(statement, program.leaves)
        if program.dynamic_size:
            cls.of(program.at_the_other_size())
        return evaluation

    def add_leaf(self, name: str, leaf: Leaf) -> None:
        self.leaves[name], self.values[name] = leaf, torch.from_numpy(leaf.value)
        self.kinds[name], self.bases[name] = leaf.kind, name

    def run(self, statement: Statement, leaves: Mapping[str, Leaf]) -> None:
        """`leaves` has those of its operands that no statement has read yet."""
        traits = self.traits_of(statement, leaves)
        new = {name: leaves[name] for name in statement.operands if name not in self.values}
        operands = self._operands(statement, leaves)
        if statement.result is None:
            self._require_writable(statement)
        result = _fair_result(statement, operands)
        for name, leaf in new.items():
            self.add_leaf(name, leaf)
        self._dynamic |= {statement.target} if "dynamic" in traits else set()
        self.statements.append(statement)
        self.traits.append(traits)
        if (name := statement.result) is None:
            operands[statement.target].copy_(result)
            return
        shared = (self.bases[n] for n, x in operands.items() if _share_memory(x, result))
        self.bases[name] = next(shared, name)
        kinds = {self.kinds[operand] for operand in operands}
        self.kinds[name] = next(kind for kind in Kind if kind in kinds)
        self.values[name], self.first_values[name] = result, result.numpy().copy()

    def traits_of(self, statement: Statement, leaves: Mapping[str, Leaf]) -> frozenset[str]:
        operands = self._operands(statement, leaves)
        data = [operands[variable.name] for variable in statement.variables if not variable.selects]
        traits = {a.trait for a in statement.arguments if isinstance(a, Literal) and a.trait}
        traits.update(_traits_of_data(data))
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

    def _require_writable(self, statement: Statement) -> None:
        target, *others = statement.operands
        if target not in self.values or not self.can_write_to(target):
            raise Unfair("it writes to a leaf, or twice to one place")
        if any(self.bases.get(other) == self.bases[target] for other in others):
            raise Unfair("it reads the memory that it writes")


def _fair_result(statement: Statement, operands: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if statement.operator.startswith("conv") and not operands[statement.operands[1]].numel():
        raise Unfair("without channels, the shape of a convolution's result is arbitrary")
    with Irregularities() as watcher:
        result = _result(statement, operands)
    if watcher.seen:
        raise Unfair(min(watcher.seen))
    if result.numel() > _MOST_ELEMENTS or result.ndim > _HIGHEST_RANK:
        raise Unfair("its result is too large to read")
    # Runtimes and decompositions may do their intermediate steps in float16 too.
    if not _magnitude(result) <= (_LARGEST_HALF if result.dtype == torch.float16 else _LARGEST):
        raise Unfair("its values are too large")
    if any(x.dtype in _NARROW for x in operands.values()):
        wide = {name: x.long() if x.dtype in _NARROW else x for name, x in operands.items()}
        if not torch.equal(_result(statement, wide).double(), result.double()):
            raise Unfair("a value or a scalar wraps around")
    return result


def _result(statement: Statement, operands: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """A write is made to a copy."""
    scope: ChainMap[str, torch.Tensor] = ChainMap({}, dict(operands))
    if statement.result is None:
        scope[statement.target] = operands[statement.target].clone()
    assignment = f"{statement.result} = " if statement.result else ""
    try:
        exec(assignment + statement.code(), NAMESPACE, scope)
    except Exception as error:
        raise Unfair("eager refuses it") from error
    return scope[statement.target]


def _traits_of_data(data: list[torch.Tensor]) -> Iterator[str]:
    dtypes = set(map(dtype_name, data))
    yield from (("mixed " if len(dtypes) > 1 else "") + name for name in dtypes - {PLAIN_DTYPE})
    if any(_magnitude(x) > _LARGE for x in data):
        yield "large"


def _magnitude(x: torch.Tensor) -> float:
    return float(np.abs(x.numpy().astype(float)).max(initial=0))


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _overlaps_itself(x: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False
