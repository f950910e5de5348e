"""What is left of a failure once it is shrunk, as a pattern that recognises its like."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxconform.baselines.entries import FUZZ_CASES
from onnxconform.baselines.patterns import gist_of
from onnxconform.core.failure import Failure
from onnxconform.core.verdicts import Verdict
from onnxconform.fuzz.operators import FAMILY_OF
from onnxconform.fuzz.values import SCALAR

ANY = "<any>"
_THEN = " > "
_CASE = re.compile(rf"{FUZZ_CASES}(\w+)\[([^*]+)\]")
_STEP = re.compile(r"([^(]*)\(?([^)]*)\)?")
# Shrinking turns each of these into the other, so a cause that has the other covers both.
_SHRINKS_TO = {
    **dict.fromkeys(("to float16", "to float64"), "to float32"),
    **dict.fromkeys(("scalar near 0", "scalar near 1"), "float scalar"),
    "parameter": "constant",
}
_INTEGER_DTYPE = re.compile(r"u?int\d+$")


class PatternStep(NamedTuple):
    """A statement or a node, by what its failure depends on: `any(uint8)`, `<view>`, `Div`."""

    operator: str
    """A name from the table or from ONNX, a family in angle brackets, or `ANY`."""
    traits: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, written: str) -> PatternStep:
        parts = _STEP.match(written)
        assert parts is not None
        return cls(parts[1], frozenset(filter(None, parts[2].split(", "))))

    @property
    def names(self) -> tuple[str, ...]:
        """The operators of the steps that can cover it."""
        family = FAMILY_OF.get(self.operator)
        if family is None and not self.operator.startswith("<"):
            return (self.operator,)
        return tuple(dict.fromkeys((self.operator, f"<{family}>" if family else ANY, ANY)))

    def covers(self, other: PatternStep) -> bool:
        return self.operator in other.names and self.traits <= with_implied(other.traits)

    def with_any_integer(self) -> PatternStep:
        return self._replace(traits=frozenset(map(_for_any_integer, self.traits)))

    def __str__(self) -> str:
        return self.operator + (f"({', '.join(sorted(self.traits))})" if self.traits else "")


Pattern = tuple[PatternStep, ...]


def occurs_in(pattern: Pattern, steps: Iterable[PatternStep]) -> bool:
    """In its order, though other steps may come between."""
    rest = iter(steps)
    return all(any(map(step.covers, rest)) for step in pattern)


def accounts_for(pattern: Pattern, shrunk: Sequence[PatternStep]) -> bool:
    """A fault of one step does not account for a failure that needs several."""
    return (len(pattern) > 1 or len(shrunk) == 1) and occurs_in(pattern, shrunk)


def symptom_of(failure: Failure) -> str:
    """What differs, for a wrong result; otherwise the verdict."""
    return failure.kind if failure.verdict is Verdict.MISMATCH else str(failure.verdict)


@dataclass(frozen=True)
class Cause:
    symptom: str
    subject: str
    """A pattern; or the gist of the error that an exporter or a pass raised."""

    @classmethod
    def of(cls, failure: Failure, pattern: Pattern) -> Cause:
        if failure.verdict is Verdict.EXPORT_ERROR:
            return cls(symptom_of(failure), gist_of(failure.message))
        return cls(symptom_of(failure), _THEN.join(map(str, pattern)))

    @classmethod
    def from_case(cls, case: str) -> Cause | None:
        parts = _CASE.fullmatch(case)
        return cls(parts[1], parts[2]) if parts else None

    @property
    def case(self) -> str:
        """Its id in results and baselines."""
        return f"{FUZZ_CASES}{self.symptom}[{self.subject}]"

    @functools.cached_property
    def pattern(self) -> Pattern:
        if self.symptom == Verdict.EXPORT_ERROR:
            return ()
        return tuple(map(PatternStep.parse, self.subject.split(_THEN)))

    def explains(self, other: Cause) -> bool:
        if self.symptom != other.symptom:
            return False
        return accounts_for(self.pattern, other.pattern) if self.pattern else self == other


def _for_any_integer(trait: str) -> str:
    return trait if trait.startswith("to ") else _INTEGER_DTYPE.sub("int", trait)


@functools.lru_cache(maxsize=1 << 12)
def with_implied(traits: frozenset[str]) -> frozenset[str]:
    scalar = [SCALAR] if any(SCALAR in trait for trait in traits) else []
    shrunk = (_SHRINKS_TO.get(trait, trait) for trait in traits)
    return traits.union(map(_for_any_integer, traits), scalar, shrunk)
