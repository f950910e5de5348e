"""What a campaign has learnt so far, which guides the programs that follow."""

from __future__ import annotations

import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import onnx
import torch

from onnxconform.core.failure import Failure
from onnxconform.fuzz.causes import Cause, Pattern, PatternStep, accounts_for, occurs_in, symptom_of
from onnxconform.fuzz.operators import FORMS, Form
from onnxconform.graph.reading import fed_inputs

Pair = tuple[str, str]
# What counts towards a pair of ONNX operators. One that merely turns up in a graph may compute a
# size, or have a dtype that hides faults. A miss or a misfit may succeed with other shapes.
_HIT, _BY_THE_WAY, _MISS, _MISFIT = 1.0, 0.1, 0.1, 0.01
_CANDIDATES = 16
_LOOKAHEAD = 0.1
_PASSES_PER_FAILURE = 10
"""A form that passes this often for each failure stays in normal use."""


class Fate(StrEnum):
    PASSED = "passed"
    REFUSED = "refused"
    """The exporter has no translation, or the backend no kernel."""
    INHERITED = "inherited"
    """It fails on onnxruntime's CPU provider without the passes too."""
    FAILED = "failed"
    DROPPED = "dropped"
    """It has no verdict, as when the process died while eager ran it."""


@dataclass(frozen=True)
class Trap:
    """Statements that have made a program fail."""

    trigger: Pattern
    fate: Fate
    symptom: str
    cause: Cause


class Translation(NamedTuple):
    """The ONNX operators with which the export of a statement begins and ends."""

    first: str
    last: str

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Translation | None:
        """`model` is the export of one statement, whose subject is its first input."""
        subject = {value.name for value in fed_inputs(model)[:1]}
        nodes = [
            node
            for node in model.graph.node
            if node.op_type not in ("Shape", "Identity", "Constant")
        ]
        readers = [node for node in nodes if not subject.isdisjoint(node.input)]
        first = readers[0].op_type if readers else "Shape"
        return cls(first, nodes[-1].op_type) if nodes else None


@dataclass
class Tried:
    """What one program covered. A form is known by its code."""

    pairs: list[Pair] = field(default_factory=list)
    """Forms, of which the second has the first's result as its subject."""
    aims: list[tuple[Pair, bool]] = field(default_factory=list)
    """Those of a plain program, each with whether an error would show: in floats that are not 0."""
    misfits: list[Pair] = field(default_factory=list)
    """Pairs that were drawn, but could not be used."""
    dtypes: list[Pair] = field(default_factory=list)
    """Forms, each with the dtype of its subject."""
    graph_pairs: set[Pair] = field(default_factory=set)
    """ONNX operators that are adjacent in its graph, if it passed."""
    translations: dict[str, Translation] = field(default_factory=dict)
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    """Its forms if it passed, or those that are left once it is shrunk."""


@dataclass
class Experience:
    passes: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    pairs: Counter[Pair] = field(default_factory=Counter)
    dtypes: Counter[Pair] = field(default_factory=Counter)
    graph_pairs: set[Pair] = field(default_factory=set)
    effort: defaultdict[Pair, float] = field(default_factory=lambda: defaultdict(float))
    """For a pair of ONNX operators, how much has been spent on it."""
    as_producer: Counter[tuple[str, bool]] = field(default_factory=Counter)
    as_reader: Counter[tuple[str, bool]] = field(default_factory=Counter)
    """For a form in each role, how many aims hit and how many missed."""
    telling: set[tuple[int, str]] = field(default_factory=set)
    """The ONNX operators that have been in a telling pair, each with its place in the pair."""
    translations: dict[str, Translation] = field(default_factory=dict)
    traps: defaultdict[str, list[Trap]] = field(default_factory=lambda: defaultdict(list))
    """By the operator of their last step."""

    def learn(self, tried: Tried) -> None:
        self.passes.update(tried.passed)
        self.failures.update(tried.failed)
        self.pairs.update(tried.pairs)
        self.dtypes.update(tried.dtypes)
        self.graph_pairs |= tried.graph_pairs
        for pair in tried.graph_pairs:
            self.effort[pair] += _BY_THE_WAY
        for pair in filter(None, map(self._in_a_graph, tried.misfits)):
            self.effort[pair] += _MISFIT
        for forms, is_telling in tried.aims:
            if aim := self._in_a_graph(forms):
                is_hit = aim in tried.graph_pairs
                if is_hit and is_telling:
                    self.telling.update(enumerate(aim))
                could_tell_more = not is_telling and self.telling.issuperset(enumerate(aim))
                self.effort[aim] += _HIT if is_hit and not could_tell_more else _MISS
                self.as_producer[forms[0], is_hit] += bool(tried.passed)
                self.as_reader[forms[1], is_hit and is_telling] += bool(tried.passed)
        self.translations |= tried.translations

    def avoid(self, trap: Trap) -> None:
        if trap not in (traps := self.traps[trap.trigger[-1].operator]):
            traps.append(trap)

    def seldom_fails(self, form: str) -> bool:
        return self.passes[form] >= _PASSES_PER_FAILURE * self.failures[form]

    def traps_ending_in(self, step: PatternStep, earlier: Sequence[PatternStep]) -> Iterable[Trap]:
        return (
            trap
            for name in step.names
            for trap in self.traps.get(name, ())
            if trap.trigger[-1].covers(step) and occurs_in(trap.trigger[:-1], earlier)
        )

    def recognise(self, shrunk: Sequence[PatternStep], fate: Fate, failure: Failure) -> Trap | None:
        for trap in self.traps_ending_in(shrunk[-1], shrunk[:-1]):
            is_alike = (trap.fate, trap.symptom) == (fate, symptom_of(failure))
            is_other_error = not trap.cause.pattern and trap.cause != Cause.of(failure, ())
            if is_alike and not is_other_error and accounts_for(trap.trigger, shrunk):
                return trap
        return None

    def _in_a_graph(self, pair: Pair) -> Pair | None:
        before, after = map(self.translations.get, pair)
        return (before.last, after.first) if before and after else None


class Guide:
    """Says which forms would add the most to an experience."""

    def __init__(self, experience: Experience) -> None:
        self.experience = experience
        self._by_first: defaultdict[str, list[Form]] = defaultdict(list)
        for form in FORMS:
            if translation := experience.translations.get(form.code):
                self._by_first[translation.first].append(form)
        self._need = {
            last: statistics.fmean(self._lack(last, first) for first in self._by_first)
            for last in {translation.last for translation in experience.translations.values()}
        }
        self._worth = {
            code: (0.05 + self.need(code)) * _hit_rate(experience.as_reader, code) ** 2
            for code in experience.translations
        }
        self._onward = {
            first: max(self.need(form.code) for form in forms)
            for first, forms in self._by_first.items()
        }

    def need(self, producer: str | None) -> float:
        """From 0 to 1, how much is left to try after this form."""
        translation = self.experience.translations.get(producer or "")
        if translation is None or producer is None:
            return 0.0
        return self._need[translation.last] * _hit_rate(self.experience.as_producer, producer)

    def for_new_dtypes(self, producer: str | None, dtype: str, rng: random.Random) -> list[Form]:
        """Some forms, of which those come first that have seldom had this dtype or producer."""
        dtypes, pairs = self.experience.dtypes, self.experience.pairs

        def novelty(form: Form) -> float:
            return 2 / (1 + dtypes[form.code, dtype]) + 1 / (1 + pairs[producer or "", form.code])

        return sorted(rng.sample(FORMS, _CANDIDATES), key=novelty, reverse=True)

    def for_new_pairs(
        self, producer: str | None, subject: torch.Tensor, rng: random.Random
    ) -> Iterator[Form]:
        """Forms whose graph begins with an operator that has not yet followed the producer's."""
        if (translation := self.experience.translations.get(producer or "")) is None:
            sample = rng.sample(FORMS, 3 * _CANDIDATES)
            yield from sorted(sample, key=lambda form: self.need(form.code), reverse=True)
            return
        # An operator is also worth adding for what is yet to follow it.
        lacks = {
            first: self._lack(translation.last, first) + _LOOKAHEAD * onward
            for first, onward in self._onward.items()
        }
        for first in sorted(lacks, key=lambda first: -lacks[first] * rng.random()):
            if forms := [form for form in self._by_first[first] if form.takes(subject)]:
                yield rng.choices(forms, [self._worth[form.code] for form in forms])[0]

    def _lack(self, last: str, first: str) -> float:
        return 1 / (1 + self.experience.effort.get((last, first), 0)) ** 4


def _hit_rate(aims: Counter[tuple[str, bool]], form: str) -> float:
    hits, misses = aims[form, True], aims[form, False]
    return (hits + 2) / (hits + misses + 2)


def adjacent_pairs(model: onnx.ModelProto) -> set[Pair]:
    computing = [node for node in model.graph.node if node.op_type != "Constant"]
    producers = {name: node.op_type for node in computing for name in node.output if name}
    return {(producers[x], n.op_type) for n in computing for x in n.input if x in producers}
