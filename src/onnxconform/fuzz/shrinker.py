"""Shrinking a program that fails, and finding which of its details the failure depends on."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from onnxconform.core.failure import Failure
from onnxconform.core.verdicts import DEATHS
from onnxconform.fuzz import edits
from onnxconform.fuzz.bench import Bench, Observed
from onnxconform.fuzz.causes import ANY, Pattern, PatternStep, occurs_in
from onnxconform.fuzz.evaluation import Evaluation, Unfair, dtype_name
from onnxconform.fuzz.experience import Fate
from onnxconform.fuzz.operators import FAMILY_OF
from onnxconform.fuzz.program import Program, Statement
from onnxconform.fuzz.values import SCALAR

_MOST_ROUNDS_OF_AN_EDIT = 24
_OF_TRAITS = (
    edits.static,
    edits.plain_dtypes,
    edits.as_inputs,
    edits.ordinary_shapes,
    edits.batched,
    edits.ordinary_values,
    edits.ordinary_literals,
    edits.scalars_as_tensors,
)
_OF_LOOKS = (edits.plain_literals, edits.smaller_shapes, edits.plain_literals, edits.plain_values)
# A failure that stays when two of these take a statement's place is about their whole family.
_STAND_INS = {
    ANY: ("{0} * 3", "{0}.flip(-1)"),
    "<elementwise>": ("{0}.abs()", "{0}.square()"),
    "<math>": ("{0}.sin()", "{0}.sigmoid()"),
    "<activation>": ("F.selu({0})", "F.hardswish({0})"),
    "<arithmetic>": ("{0} + {1}", "{0} * {1}"),
    "<comparison>": ("{0} < {1}", "{0} == {1}"),
    "<reduction>": ("{0}.sum(0)", "{0}.amax(0)"),
    "<view>": ("{0}.unsqueeze(0)", "{0}.transpose(0, -1)"),
    "<write>": ("{0}.add_(1)", "{0}.fill_(9)"),
    "<creation>": ("torch.zeros_like({0})", "{0}.new_full({0}.shape, 3)"),
}
_READERS = ("{0}.transpose(0, -1)", "{0}.reshape({0}.size(0), -1)", "torch.cat([{0}, {0}], -1)")
T = TypeVar("T")


class Shrinker:
    """Holds the smallest program so far that fails as the first one did."""

    def __init__(self, bench: Bench, program: Program, observed: Observed) -> None:
        self._bench = bench
        self.program, self.observed = program, observed
        self._run = Evaluation.of(program)

    @property
    def failure(self) -> Failure:
        assert self.observed.failure is not None
        return self.observed.failure

    @property
    def pattern(self) -> Pattern:
        return pattern_of(self._run)

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return tuple(dtype_name(self._run.values[name]) for name in self.program.outputs)

    def cut_statements(self) -> None:
        whole, run = self.program, self._run

        def still_fails(kept: list[int]) -> bool:
            return self._adopts(edits.only(whole, run, kept), or_its_root=True)

        fewest(range(len(whole.statements)), still_fails)
        if len(self.program.statements) > 1:
            self._apply([edits.bypassed, edits.fewer_outputs])

    def remove_traits(self) -> None:
        """Make ordinary whatever the failure does not depend on."""
        before = self.program
        self._apply(_OF_TRAITS)
        if self.program is not before and (count := len(before.statements)) > 1:
            self.cut_statements()
            if len(self.program.statements) < count:
                self.remove_traits()

    def polish(self) -> None:
        """Shrink its shapes and values, for people to read. It must stay the same fault."""
        self._apply(_OF_LOOKS, within=self.pattern)

    def fails_with_any_operator(self) -> bool:
        """As when a pass breaks every graph, or a backend every tensor of one dtype."""
        return len(self.program.statements) == 1 and self._failing_stand_in(0, ANY) is not None

    def generalized(self) -> Pattern:
        """Its pattern, with `int` for a dtype and a family for an operator where any will do."""
        steps = list(self.pattern)
        if any(map(self._fails_alike, edits.other_integers(self.program))):
            steps = [step.with_any_integer() for step in steps]
        positions = [n for n, x in enumerate(self.program.statements) if _counts(x, self._run)]
        general: list[PatternStep] = []
        for step, position in zip(steps, positions, strict=True):
            # Two wildcards would cover nearly every program.
            may_be_any = all(earlier.operator != ANY for earlier in general)
            general.append(self._generalized_step(step, position, may_be_any=may_be_any))
        return tuple(general)

    def _generalized_step(
        self, step: PatternStep, position: int, *, may_be_any: bool
    ) -> PatternStep:
        families = [ANY] if may_be_any and self.program.statements[position].result else []
        for family in [*families, f"<{FAMILY_OF[step.operator]}>"]:
            if stand_in := self._failing_stand_in(position, family):
                left = PatternStep(family, Evaluation.of(stand_in).traits[position])
                return PatternStep(
                    family, step.traits & (left.traits | left.with_any_integer().traits)
                )
        return step

    def _failing_stand_in(self, position: int, family: str) -> Program | None:
        """The program with another operator of the family at this position, if two of them fail."""
        statements = self.program.statements
        # A value that trips any reader does so in several ways, and not every reader notices.
        is_reader = family == ANY and 0 < position == len(statements) - 1
        if (
            is_reader
            and self._observe(edits.only(self.program, self._run, range(position))).failure
        ):
            return None
        forms = _STAND_INS.get(family, ()) + _READERS * is_reader
        candidates = (
            self.program.with_statement(position, stand_in).pruned()
            for stand_in in _stand_ins(statements[position], forms)
        )
        failing = (
            filter(self._fails_somehow, candidates)
            if is_reader
            else itertools.takewhile(self._fails_alike, candidates)
        )
        return next(itertools.islice(failing, 1, None), None)

    def _apply(self, all_edits: Iterable[edits.Edit], within: Pattern | None = None) -> None:
        for edit in all_edits:
            for _ in range(_MOST_ROUNDS_OF_AN_EDIT):
                if not any(self._adopts(each, within=within) for each in edit(self.program)):
                    break

    def _adopts(
        self, candidate: Program, *, or_its_root: bool = False, within: Pattern | None = None
    ) -> bool:
        candidate = candidate.pruned()
        try:
            run = Evaluation.of(candidate)
        except Unfair:
            return False
        if within is not None and not occurs_in(pattern_of(run), within):
            return False
        seen = self._bench.observe(candidate)
        if not (seen.is_like(self.observed) or (or_its_root and _is_root_of(seen, self.observed))):
            return False
        self.program, self.observed, self._run = candidate, seen, run
        return True

    def _fails_alike(self, candidate: Program) -> bool:
        return self._observe(candidate).is_like(self.observed)

    def _fails_somehow(self, candidate: Program) -> bool:
        return self._observe(candidate).fate is self.observed.fate

    def _observe(self, candidate: Program) -> Observed:
        try:
            Evaluation.of(candidate)
        except Unfair:
            return Observed(Fate.DROPPED)
        return self._bench.observe(candidate)


def _is_root_of(part: Observed, whole: Observed) -> bool:
    """Whether the earlier statement is the one to report.

    A wrong dtype or shape makes what reads it fail in any way. Wrong values can set a shape.
    """
    if part.failure is None or whole.failure is None or part.fate is not whole.fate:
        return False
    is_fatal = whole.failure.verdict in DEATHS
    roots = ("dtype", "shape", "values") if whole.failure.kind == "shape" else ("dtype", "shape")
    return part.failure.kind in roots and not is_fatal


def pattern_of(run: Evaluation) -> Pattern:
    pairs = zip(run.statements, run.traits, strict=True)
    return tuple(PatternStep(each.operator, traits) for each, traits in pairs if _counts(each, run))


def _counts(statement: Statement, run: Evaluation) -> bool:
    """All but the copy of a leaf that is there to be written to."""
    if statement.operator != "clone" or statement.operands[0] not in run.leaves:
        return True
    writes = [each for each in run.statements if each.result is None]
    return all(run.bases[write.target] != statement.result for write in writes)


def _stand_ins(statement: Statement, forms: Iterable[str]) -> Iterator[Statement]:
    """They take its first tensor, or its first two tensors and scalars."""
    tensors = [x for x in statement.variables if not x.selects]
    data = [x for x in statement.arguments if x in tensors or SCALAR in getattr(x, "trait", "")]
    for form in forms if tensors else ():
        if "{1}" not in form:
            yield statement.but(form=form, arguments=(tensors[0],))
        elif len(data) > 1:
            yield statement.but(form=form, arguments=tuple(data[:2]))


def fewest(items: Sequence[T], still_fails: Callable[[list[T]], bool]) -> list[T]:
    """Halve while a half fails, since most faults need one item. Then bisect for each needed one.

    The last list for which `still_fails` is true is the one that is returned.
    """
    open_items = list(items)
    while len(open_items) > 1:
        halves = open_items[: len(open_items) // 2], open_items[len(open_items) // 2 :]
        if (half := next(filter(still_fails, halves), None)) is None:
            break
        open_items = half
    needed: list[T] = []

    def suffices(count: int) -> bool:
        return still_fails(open_items[:count] + needed)

    while open_items and not (needed and suffices(0)):
        # The shortest prefix that will do ends with an item that is needed.
        count = bisect.bisect_left(range(len(open_items)), True, lo=1, key=suffices)
        *open_items, last = open_items[:count]
        needed.insert(0, last)
    return needed
