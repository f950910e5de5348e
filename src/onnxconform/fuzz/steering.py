"""What a campaign has learnt so far, which guides the programs that follow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import onnx

from onnxconform.fuzz.causes import Cause, Pattern, Step, accounts_for, occurs_in
from onnxconform.fuzz.operators import Form
from onnxconform.graph.reading import fed_inputs

Pair = tuple[str, str]
# A pair that was aimed at may have been folded away, or lost with a program that failed.
_AIMED_AT = 0.25


class Fate(StrEnum):
    PASSED = "passed"
    REFUSED = "refused"
    """The exporter has no translation, or the backend no kernel."""
    INHERITED = "inherited"
    """It fails on onnxruntime's CPU provider without the passes too."""
    FAILED = "failed"
    DROPPED = "dropped"
    """The process died while eager ran it."""


@dataclass(frozen=True)
class Trap:
    """Statements that have made a program fail."""

    trigger: Pattern
    fate: Fate
    cause: Cause


class Translation(NamedTuple):
    """The ONNX operators with which the export of a statement begins and ends."""

    first: str
    last: str

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Translation | None:
        """`model` is the export of one statement, whose subject is its first input."""
        subject = {value.name for value in fed_inputs(model)[:1]}
        nodes = [node for node in model.graph.node if node.op_type not in ("Shape", "Identity")]
        readers = [node for node in nodes if not subject.isdisjoint(node.input)]
        return cls(readers[0].op_type, nodes[-1].op_type) if readers else None


@dataclass
class Tried:
    """What one program covered."""

    pairs: list[Pair] = field(default_factory=list)
    """Operators of the table, of which the second reads the first's result."""
    dtypes: list[Pair] = field(default_factory=list)
    """The code of forms, each with the dtype of its subject."""
    graph_pairs: set[Pair] = field(default_factory=set)
    """ONNX operators that are adjacent in its graph, if it passed."""
    translations: dict[str, Translation] = field(default_factory=dict)


@dataclass
class Experience:
    pairs: Counter[Pair] = field(default_factory=Counter)
    dtypes: Counter[Pair] = field(default_factory=Counter)
    graph_pairs: Counter[Pair] = field(default_factory=Counter)
    aimed_at: Counter[Pair] = field(default_factory=Counter)
    translations: dict[str, Translation] = field(default_factory=dict)
    traps: defaultdict[str, list[Trap]] = field(default_factory=lambda: defaultdict(list))
    """By the operator of their last step."""

    def learn(self, tried: Tried) -> None:
        self.pairs.update(tried.pairs)
        self.dtypes.update(tried.dtypes)
        self.graph_pairs.update(tried.graph_pairs)
        self.aimed_at.update(filter(None, map(self._in_a_graph, tried.pairs)))
        self.translations |= tried.translations

    def avoid(self, trap: Trap) -> None:
        if trap not in (traps := self.traps[trap.trigger[-1].operator]):
            traps.append(trap)

    def novelty(self, producer: str | None, form: Form, dtype: str) -> float:
        """How much it would add to apply `form` to what `producer` gave, or to a leaf."""
        operator, score = form.operator, 1 / (1 + self.dtypes[form.code, dtype])
        if producer is None:
            return score
        score += 0.5 / (1 + self.pairs[producer, operator])
        if pair := self._in_a_graph((producer, operator)):
            return score + 2 / (1 + self.graph_pairs[pair] + _AIMED_AT * self.aimed_at[pair])
        return score + 1  # Nothing is known of its graph, and it must not starve for that.

    def traps_ending_in(self, step: Step, earlier: Sequence[Step]) -> Iterable[Trap]:
        return (
            trap
            for name in step.names
            for trap in self.traps.get(name, ())
            if trap.trigger[-1].covers(step) and occurs_in(trap.trigger[:-1], earlier)
        )

    def recognise(self, shrunk: Sequence[Step], fate: Fate, symptom: str) -> Trap | None:
        alike = (
            trap
            for trap in self.traps_ending_in(shrunk[-1], shrunk[:-1])
            if (trap.fate, trap.cause.symptom) == (fate, symptom)
        )
        return next((trap for trap in alike if accounts_for(trap.trigger, shrunk)), None)

    def _in_a_graph(self, pair: Pair) -> Pair | None:
        before, after = map(self.translations.get, pair)
        return (before.last, after.first) if before and after else None


def adjacent_pairs(model: onnx.ModelProto) -> set[Pair]:
    computing = [node for node in model.graph.node if node.op_type != "Constant"]
    producers = {name: node.op_type for node in computing for name in node.output if name}
    return {(producers[x], n.op_type) for n in computing for x in n.input if x in producers}
