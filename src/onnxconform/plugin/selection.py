"""Choosing cases: by a list of their ids, by the operators that they use, and by shard."""

from __future__ import annotations

import hashlib
import importlib.util
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.files import read_text
from onnxconform.core.operators import is_torch_operator, operator_named
from onnxconform.graph.reading import operators
from onnxconform.nodes.matrix import NodeCell
from onnxconform.options.matrix import Cell
from onnxconform.results.journal import Plan
from onnxconform.results.operator_index import all_indexed_operators, indexed_operators
from onnxconform.results.records import Key


@dataclass(frozen=True)
class Selection:
    pinned: Mapping[str, str] | None = None
    """The only cases to run, each with the file and line that name it."""
    uses: tuple[str, ...] = ()

    @classmethod
    def read(cls, files: Sequence[Path], uses: Iterable[str]) -> Selection:
        pinned = {case: place for file in files for case, place in _ids_in(file)}
        return cls(pinned if files else None, tuple(map(_known_operator, uses)))

    def takes(self, case: str, cell: Cell) -> bool | None:
        """None if only running the case can tell."""
        if self.pinned is not None and case not in self.pinned:
            return False
        if not self.uses:
            return True
        used: Collection[str] | None
        if cell.stored:
            used = cell.stored.operators
        elif isinstance(cell, NodeCell):
            used = operators(cell.case.model)
        else:
            used = indexed_operators(case, cell.family, cell.target.opset)
        return None if used is None else self.is_met_by(used)

    def is_met_by(self, operators: Collection[str]) -> bool:
        return any(name in operators for name in self.uses)

    def unmatched(self, cases: Collection[str]) -> list[str]:
        """A line for each pinned id that is not among these."""
        pinned = self.pinned or {}
        return [
            f"{place}: {case!r} matches no case that was collected"
            for case, place in pinned.items()
            if case not in cases
        ]


def _ids_in(file: Path) -> Iterator[tuple[str, str]]:
    lines = enumerate(map(str.strip, read_text(file, "the list of cases").split("\n")), 1)
    ids = [(line, f"{file}, line {n}") for n, line in lines if line and not line.startswith("#")]
    if not ids:
        raise UsageError(f"{file} names no case; `onnxconform list` prints their ids")
    return iter(ids)


def _known_operator(written: str) -> str:
    """A misspelt one would select nothing, and beside a right one nobody would notice."""
    name, indexed = operator_named(written), all_indexed_operators()
    standard = {schema.name for schema in onnx.defs.get_all_schemas()}
    if name in indexed or name in standard or "::" in name:
        return name
    if is_torch_operator(name) and (not name.startswith("aten.") or _may_be_in_aten(name)):
        return name
    raise unknown_name("operator", written, sorted(indexed | standard))


def _may_be_in_aten(name: str) -> bool:
    if importlib.util.find_spec("torch") is None:
        return True
    from onnxconform.pytorch.observer import is_operator

    return is_operator(name)


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, written: str) -> Shard:
        parts = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", written)
        if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
            raise UsageError(f"unknown shard {written!r}; write 2/8 for the second of eight")
        return cls(int(parts[1]), int(parts[2]))

    def take(
        self, items: list[pytest.Item], keys: Mapping[pytest.Item, Key]
    ) -> tuple[list[pytest.Item], Plan]:
        """Cases are dealt out in turn, so slow topics are spread evenly and work can be shared."""
        # A test that does not use `conform` has no key, but still belongs to exactly one shard.
        units = {item: ("", item.nodeid, "") for item in items}
        units |= {item: (t.exporter, case, str(t.at_home)) for item, (case, t) in keys.items()}
        cases = sorted({unit[:2] for unit in units.values()})
        hands = {case: number % self.count for number, case in enumerate(cases)}
        dealt = sorted(set(units.values()), key=lambda unit: (hands[unit[:2]], unit))
        # A case is split where that evens out the shares.
        each, spare = divmod(len(dealt), self.count)
        start, end = (n * each + min(n, spare) for n in (self.number - 1, self.number))
        own = set(dealt[start:end])
        taken = [item for item in items if units[item] in own]
        everything = "\n".join(sorted({f"{case} {target}" for case, target in keys.values()}))
        selection = hashlib.sha256(everything.encode(errors="replace")).hexdigest()[:16]
        results = len({keys[item] for item in taken if item in keys})
        return taken, Plan(selection, self.number, self.count, results)
