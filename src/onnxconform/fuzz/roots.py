"""Where a fault lies, as far as a few checks can tell, so that its many signs are one finding."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.exporters.optimizer import function_of
from onnxconform.fuzz.bench import Bench, Observed, digest, is_differential
from onnxconform.fuzz.causes import Cause, with_implied
from onnxconform.fuzz.evaluation import Evaluation
from onnxconform.fuzz.program import LeafKind, Literal, Program
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.source import ExportOutcome, Optimized

_OF_A_DTYPE = re.compile(r"(mixed |to )?(u?int|float|bool)\d*")


@dataclass(frozen=True)
class Root:
    suspects: frozenset[str] = frozenset()
    """A rule of the exporter's optimizer, the operators that were aimed at, or the program's."""
    conditions: frozenset[str] = frozenset()
    """What the failure needs: arguments by their keywords, and oddities of operands."""

    @classmethod
    def in_a_graph(cls, cause: Cause) -> Root:
        return cls(frozenset([" ".join(step.operator for step in cause.pattern)]))

    @classmethod
    def of(cls, program: Program, seen: Observed, bench: Bench, aimed_at: Collection[str]) -> Root:
        """`program` is shrunk. An exporter's error has no root: its words say where it arose."""
        assert seen.failure is not None
        if seen.failure.verdict is Verdict.EXPORT_ERROR or seen.failure.verdict in DEATHS:
            return cls()
        rows = " ".join(statement.operator for statement in program.statements)
        rule = _guilty_rule(program, bench)
        return cls(frozenset([rule] if rule else aimed_at or [rows]), frozenset(_needs(program)))

    def is_shared_with(self, other: Root) -> bool:
        """Two faults in one place are told apart by needing different things."""
        needs_the_same = self.conditions & other.conditions
        is_unconditional = not self.conditions or not other.conditions
        return bool(self.suspects & other.suspects and (needs_the_same or is_unconditional))


def _guilty_rule(program: Program, bench: Bench) -> str | None:
    """The last that the export is right without. An earlier one may only have prepared for it."""
    if is_differential(bench.setup.target):
        return None
    seen = bench.observe(program.but(is_optimized=False))
    if seen.failure or seen.outcome is None:
        return None
    check, model, scratch = seen.outcome.check, seen.outcome.models[0], bench.workspace.scratch

    def is_right(optimized: Optimized | None, key: str) -> bool:
        if optimized is None or not isinstance(optimized.outcome, StoredModel):
            return False
        export = ExportOutcome(optimized.outcome)
        return not bench.verify(check, export, digest(key, model.proto)).failure

    if (whole := check.source.optimized(model, scratch)) is None or is_right(whole, "whole"):
        return None
    rules = filter(function_of, reversed(whole.steps))
    mended = (x for x in rules if is_right(check.source.optimized(model, scratch, without=x), x))
    return next(map(function_of, mended), None)


def _needs(program: Program) -> Iterator[str]:
    for statement, traits in zip(program.statements, Evaluation.of(program).traits, strict=True):
        keywords = dict(re.findall(r"(\w+)=\{(\d+)\}", statement.form))
        for keyword, place in keywords.items():
            argument = statement.arguments[int(place)]
            if isinstance(argument, Literal) and argument.trait:
                yield keyword
        # Whatever an optimizer rewrites has constants.
        for trait in with_implied(traits) - {*LeafKind}:
            yield "dtype" if _OF_A_DTYPE.fullmatch(trait) else trait
