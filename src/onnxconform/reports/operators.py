"""Results by operator: which operator a failure is charged to, and what no case has reached."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import NamedTuple

import onnx

from onnxconform.baselines.patterns import error_in
from onnxconform.core.operators import is_torch_operator, torch_operators_in
from onnxconform.core.target import Target
from onnxconform.core.verdicts import RUNTIME_BLAMES, Blame, Verdict
from onnxconform.results.records import Record

OPERATOR_COLUMNS = ("operator", "target", "charged to it", "passed", "in other failures")
_CONSTANT = "Constant"
_LOCATION = re.compile(r"\nlocation:((?:\n  .*)*)")
_NODES, _CALLED = (
    re.compile(r"\n  nodes: (.*)"),
    re.compile(r"\n  (\w+\.\w+)(?:[,;]|$)", re.MULTILINE),
)
_NODES_OPERATOR = re.compile(r"\(([\w.:]+)\)(?:, |$)")
_WORD = re.compile(r"(?:[\w.]+::)?\w+")


class Charge(NamedTuple):
    """The failures of one kind that are charged to an operator."""

    known: bool
    verdict: Verdict
    failures: int
    dtypes: Sequence[str]

    def __str__(self) -> str:
        dtypes = f" ({', '.join(self.dtypes)})" if self.dtypes else ""
        return f"{self.failures} {'known ' if self.known else ''}{self.verdict}{dtypes}"


@dataclass
class OperatorCounts:
    """Of the results on one target that use one operator."""

    passed: int = 0
    dtypes: set[str] = field(default_factory=set)
    """Those with which it has passed."""
    charged: list[Record] = field(default_factory=list)
    elsewhere: int = 0
    """How many failed without being charged to it."""

    @property
    def passes(self) -> str:
        return f"{self.passed} ({', '.join(sorted(self.dtypes))})" if self.passed else ""

    def charges(self, operator: str) -> list[Charge]:
        """The new ones come first."""
        groups: defaultdict[tuple[bool, Verdict], list[Record]] = defaultdict(list)
        for record in self.charged:
            groups[record.known, record.verdict].append(record)
        return [
            Charge(
                *kind, len(own), sorted({d for record in own for d in record.operators[operator]})
            )
            for kind, own in sorted(groups.items())
        ]


def charged_operators(record: Record) -> list[str]:
    """Those that the diagnosis found, or else that its error names; or else its only one."""
    if not record.failed:
        return []
    of_onnx = [name for name in _in_its_graph(record) if name != _CONSTANT]
    located = frozenset(record.located or _in_the_location(record.message))
    if record.blame in RUNTIME_BLAMES or record.target.passes:
        located = frozenset(filterfalse(is_torch_operator, located))
    in_the_error = operators_named(error_in(record.message), record)
    # Beside another operator, a constant is only the operand that this one has failed on.
    named = located - {_CONSTANT} or in_the_error - {_CONSTANT} or located | in_the_error
    charged = [name for name in record.operators if name in named]
    # An export may be wrong through a node that it lacks.
    is_of_the_export = record.blame is Blame.EXPORTER or (
        record.blame is Blame.OPTIMIZER and not record.target.passes
    )
    if not charged and len(of_onnx) == 1 and not is_of_the_export:
        charged = of_onnx
    called = [n for n, dtypes in record.operators.items() if is_torch_operator(n) and dtypes]
    by_the_exporter = record.blame is Blame.EXPORTER and not any(map(is_torch_operator, charged))
    return charged + called if by_the_exporter and len(called) == 1 else charged


def _in_its_graph(record: Record) -> list[str]:
    return [n for n, dtypes in record.operators.items() if dtypes and not is_torch_operator(n)]


def _in_the_location(message: str) -> list[str]:
    """For a record without `located`."""
    location = "".join(_LOCATION.findall(message))
    return _NODES_OPERATOR.findall("".join(_NODES.findall(location))) + _CALLED.findall(location)


def operators_named(error: str, record: Record) -> frozenset[str]:
    return frozenset([*torch_operators_in(error), *record.operators.keys() & _WORD.findall(error)])


def by_operator(records: Iterable[Record]) -> dict[str, dict[Target, OperatorCounts]]:
    """First come those that are newly charged with wrong results, then with any new failure."""
    table: defaultdict[str, defaultdict[Target, OperatorCounts]] = defaultdict(
        lambda: defaultdict(OperatorCounts)
    )
    for record in sorted(records, key=lambda record: record.target):
        charged = charged_operators(record)
        for name, dtypes in record.operators.items():
            if name in charged:
                table[name][record.target].charged.append(record)
            elif dtypes and record.failed:
                table[name][record.target].elsewhere += 1
            elif dtypes and record.verdict is Verdict.PASS:
                table[name][record.target].passed += 1
                table[name][record.target].dtypes.update(dtypes)

    def rank(name: str) -> tuple[object, ...]:
        kinds = Counter(
            (record.known, record.verdict is not Verdict.MISMATCH)
            for tally in table[name].values()
            for record in tally.charged
        )
        return not kinds, min(kinds, default=()), is_torch_operator(name), name

    return {name: dict(table[name]) for name in sorted(table, key=rank)}


def operator_rows(records: Iterable[Record]) -> Iterator[tuple[str, ...]]:
    """For `OPERATOR_COLUMNS`."""
    for name, tallies in by_operator(records).items():
        for target, tally in tallies.items():
            charges = "; ".join(map(str, tally.charges(name)))
            yield name, str(target), charges, tally.passes, str(tally.elsewhere or "")


class Gap(NamedTuple):
    """Operators that the results say nothing good about."""

    subject: str
    finding: str
    operators: Sequence[str]


def gaps(records: Sequence[Record], translatable: Mapping[str, Sequence[str]]) -> Iterator[Gap]:
    """ONNX's, and then by exporter what it can translate and none of its results uses."""
    reached: defaultdict[str, set[str]] = defaultdict(set)
    for record in records:
        reached[record.target.exporter].update(record.operators)
    passed = {name for r in records if r.verdict is Verdict.PASS for name in _in_its_graph(r)}
    schemas = onnx.defs.get_all_schemas()
    standard = {schema.name for schema in schemas if not schema.domain and not schema.deprecated}
    missed = standard.difference(*map(_in_its_graph, records))
    finding = f"has {len(standard)} standard operators, and no case reached {len(missed)}"
    yield Gap("ONNX", finding, sorted(missed))
    if failed := standard - missed - passed:
        yield Gap("ONNX", f"has {len(failed)} more that only failing cases reached", sorted(failed))
    for exporter, own in translatable.items():
        names = sorted(set(own) - reached[exporter])
        finding = f"can translate {len(names):,} operators that no case reached"
        silence = "does not say which operators it can translate"
        yield Gap(exporter, finding if own else silence, names)
