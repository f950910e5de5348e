"""Which operators each form of the table reaches, so that a run can be aimed without exporting.

`python -m onnxconform.fuzz` writes the index anew, with both built-in exporters.
"""

from __future__ import annotations

import csv
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from onnxconform.core.failure import Failure
from onnxconform.core.operators import is_torch_operator
from onnxconform.core.target import USUAL_OPSET, Target
from onnxconform.exporters.interface import BUILT_IN
from onnxconform.fuzz.bench import Bench, Setup, Workers, digest
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.operators import LONE_FORMS, Motif
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.variations import variations
from onnxconform.graph.inventory import operators_in

_FILE = Path(__file__).with_name("reach.tsv")
_MOST_MAIN_OPERATORS = 2
_VARIATIONS, _SECONDS_FOR_A_STEP = 20, 60
_SETUPS = [Setup(Target(name, USUAL_OPSET), {"exporter": name}) for name in sorted(BUILT_IN)]
_PLUMBING = {"Constant", "Identity", "CastLike", "aten.clone", "aten.contiguous", "aten.complex"}


class Reach(NamedTuple):
    main: frozenset[str]
    """Operators that the form is, in eager or in an export, with at most a few others."""
    others: frozenset[str]

    @property
    def all(self) -> frozenset[str]:
        return self.main | self.others


def reach_of(form: Motif) -> Reach:
    return _index()[form.name]


@functools.cache
def _index() -> dict[str, Reach]:
    with _FILE.open(newline="", encoding="utf-8") as table:
        return {
            name: Reach(frozenset(main.split()), frozenset(others.split()))
            for name, main, others in csv.reader(table, delimiter="\t")
        }


def _measured(form: Motif, new_bench: Callable[[], Bench]) -> Reach:
    main: set[str] = set()
    reached: set[str] = set()
    exported: set[object] = set()
    bench, programs = new_bench(), list(itertools.islice(variations(form, "0"), _VARIATIONS))
    for program in programs:
        # Any form is a cast if its operands differ in dtype, and a constant if they are empty.
        is_plain = _dtypes(program) == _dtypes(programs[0])
        is_plain &= all(leaf.value.size for leaf in program.leaves.values())
        if is_plain and len(program.statements) == len(programs[0].statements):
            for level in _levels(program, bench, exported):
                reached |= level
                core = level - _PLUMBING or level
                main |= core if len(core) <= _MOST_MAIN_OPERATORS else set()
    return Reach(frozenset(main), frozenset(reached - main))


def _levels(program: Program, bench: Bench, exported: set[object]) -> Iterator[set[str]]:
    """What eager calls, what that turns into, and what each exporter translates and gives.

    Of the programs for which eager calls the same, only one is exported.
    """
    listing = Listing(program.but(is_optimized=False))
    checks = (setup.task(listing).build(bench.workspace) for setup in _SETUPS)
    first = next(checks)
    called = first.reference.operators(first.example.inputs, [])
    yield {name for name, dtypes in called.items() if dtypes}
    yield {name for name, dtypes in called.items() if not dtypes}
    if (kind := tuple(called)) not in exported:
        exported.add(kind)
        for number, check in enumerate((first, *checks)):
            if not isinstance(export := bench.export(check, digest(kind, number)), Failure):
                names = set(operators_in(export.model.proto))
                yield (of_torch := set(filter(is_torch_operator, names)))
                yield names - of_torch


def _dtypes(program: Program) -> set[object]:
    return {leaf.value.dtype for leaf in program.leaves.values()}


def write_index() -> None:
    with Workers(1, _SECONDS_FOR_A_STEP) as workers:
        rows = []
        for form in LONE_FORMS:
            reach = workers.finish(_SETUPS[0], functools.partial(_measured, form))
            rows.append([form.name, *(" ".join(sorted(names)) for names in reach)])
    _FILE.write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
