"""Choosing cases by a list of their ids, and by the operators that they use."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.files import read_text
from onnxconform.core.operators import is_torch_operator, operator_named
from onnxconform.plugin.matrix import Cell
from onnxconform.results.operator_index import all_indexed_operators, indexed_operators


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
    from onnxconform.pytorch.operators import is_operator

    return is_operator(name)
