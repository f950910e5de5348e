"""Growing a random program. Each statement is run as it is drawn, so no solver is needed."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Sequence

from onnxconform.core.verdicts import DEATHS
from onnxconform.fuzz.causes import ANY, PatternStep
from onnxconform.fuzz.evaluation import Evaluation, Unfair, dtype_name, magnitude
from onnxconform.fuzz.experience import Fate, Guide, Trap, Tried
from onnxconform.fuzz.holes import Holes
from onnxconform.fuzz.operators import FAMILY_OF, OPERATORS, Form, Motif, motifs
from onnxconform.fuzz.program import Leaf, LeafKind, Program, Statement
from onnxconform.fuzz.values import DYNAMIC_SIZE, PLAIN_DTYPE, Style

_MOST_FORMS_TRIED, _MOST_DRAFTS = 12, 8
_TRIES_PER_STATEMENT = 3
_MOTIF_SHARE = 0.05
_RECKLESS_SHARE = 1 / 32
_EXTRA_OUTPUT_SHARE = 0.25
_HIDING = ("creation", "cast")
_FAINT = 0.01
_OWN_AIM_SHARE = 0.9
"""How often an odd program aims at a new dtype, and a plain one at a new pair."""
# For a form by itself. The first that suits it is taken.
_PLAIN_SUBJECTS = (
    *((shape, PLAIN_DTYPE) for shape in ((1, 4, 2, 4), (2, 4, 3), (3, 3), (3,), (1, 2, 2, 2, 2))),
    *(((2, 3), "bool"), ((2, 3), "int64")),
)


def random_program(rng: random.Random, guide: Guide) -> tuple[Program, Tried]:
    # A few programs walk into known faults, to count them and to find those that they resemble.
    is_reckless = rng.random() < _RECKLESS_SHARE
    usual = _is_hopeless if is_reckless else _is_avoidable
    # A target may fail on so much that nothing is left.
    policies = itertools.chain([usual] * _MOST_DRAFTS, itertools.repeat(lambda _: False))
    while True:
        draft = _Draft(Style.draw(rng), guide, next(policies))
        draft.grow()
        if program := draft.finished():
            return program, draft.tried


def lone_statement(form: Form, rng: random.Random, guide: Guide) -> tuple[Program, Tried] | None:
    """A plain program of one statement, whose graph shows how its form is translated."""
    for (shape, dtype), span in itertools.product(_PLAIN_SUBJECTS, ((0.1, 0.9), (1.1, 3))):
        draft = _Draft(Style(rng, span=span), guide, _is_avoidable)
        if draft.apply(form, [draft.start(shape, dtype)]):
            program = draft.finished()
            return (program, draft.tried) if program else None
    return None


def _is_avoidable(trap: Trap) -> bool:
    return trap.trigger != (PatternStep(ANY),)


def _is_hopeless(trap: Trap) -> bool:
    """Whether nothing could be learnt from it again."""
    is_fatal = trap.symptom in DEATHS
    return _is_avoidable(trap) and (is_fatal or trap.fate is Fate.REFUSED)


class _Draft:
    def __init__(self, style: Style, guide: Guide, avoids: Callable[[Trap], bool]) -> None:
        self.tried = Tried()
        self._style, self._rng = style, style.rng
        self._guide, self._avoids = guide, avoids
        self._so_far = Evaluation(DYNAMIC_SIZE if style.is_dynamic else None)
        self._unread: dict[str, None] = {}
        self._history: dict[str, list[int]] = {}
        """For each result, the last statements that led to its value, by position."""
        self._spent: set[str] = set()
        """Results that a plain program does not build on: it has left floats behind."""
        self._newest = ""

    def start(self, shape: Sequence[int], dtype: str) -> str:
        may_fold = self._style.is_odd and not self._style.is_dynamic
        kind = self._rng.choice(self._style.kinds) if may_fold else LeafKind.INPUT
        self._newest = f"start{len(self._so_far.leaves)}"
        self._so_far.add_leaf(self._newest, Leaf(kind, self._style.values(shape, dtype)))
        return self._newest

    def grow(self) -> None:
        style, rng, statements = self._style, self._rng, self._so_far.statements
        self.start(style.shape(), style.dtypes[0])
        for _ in range(_TRIES_PER_STATEMENT * style.length):
            if len(statements) >= style.length:
                break
            subject = self._subject()
            if rng.random() < _MOTIF_SHARE:
                self._follow(rng.choice(list(motifs().values())), subject)
            else:
                self._extend(subject)

    def apply(self, form: Form, chain: Sequence[str]) -> bool:
        """Whether a statement of this form could be added. `chain` ends with its subject."""
        so_far, subject = self._so_far, chain[-1]
        if form.writes and not so_far.can_write_to(subject):
            return False
        holes = Holes(self._style, so_far, chain)
        if (statement := holes.statement(form)) is None:
            return False
        # A write reaches every view of its memory, whichever of them it goes through.
        reached = [*statement.operands, *(so_far.aliases(subject) if form.writes else ())]
        history = sorted({n for name in reached for n in self._history.get(name, ())})
        step = PatternStep(form.operator, so_far.traits_of(statement, holes.new_leaves))
        if "unbatched" in step.traits and not self._style.is_odd:
            return False
        traps = self._guide.experience.traps_ending_in(step, [self._step(n) for n in history])
        if any(self._avoids(trap) and self._bears_on(form, trap) for trap in traps):
            return False
        try:
            so_far.run(statement, holes.new_leaves, step.traits)
        except Unfair:
            return False
        self._note(statement, subject, history)
        return True

    def finished(self) -> Program | None:
        so_far = self._so_far
        if not so_far.statements:
            return None
        outputs = [
            name
            for name in so_far.first_values
            if name in self._unread or self._rng.random() < _EXTRA_OUTPUT_SHARE
        ]
        statements = tuple(so_far.statements)
        program = Program(so_far.leaves, statements, tuple(outputs), so_far.dynamic_size).pruned()
        if program.dynamic_size:
            with contextlib.suppress(Unfair):
                Evaluation.of(program.at_the_other_size())
                return program
        return program.but(dynamic_size=None)

    def _bears_on(self, form: Form, trap: Trap) -> bool:
        """A trap that is just an operator does not say which of its forms fail, or when."""
        experience = self._guide.experience
        if trap.trigger != (PatternStep(form.operator),) or trap.symptom in DEATHS:
            return True
        if trap.fate is not Fate.REFUSED:
            return not experience.seldom_fails(form.code)
        mostly_fails = experience.failures[form.code] > experience.passes[form.code]
        return mostly_fails or len(OPERATORS[form.operator]) == 1

    def _subject(self) -> str:
        """A value with little left of it would hide faults, and fits few operators."""
        values, rng = self._so_far.values, self._rng
        if self._style.is_odd:
            return rng.choice(list(values)) if rng.random() < 0.25 else self._newest
        return rng.choices(list(values), list(map(self._promise, values)))[0]

    def _promise(self, name: str) -> float:
        """What is computed from constants alone is folded, and leaves no pair in the graph."""
        x = self._so_far.values[name]
        if name in self._spent or self._so_far.kinds[name] is not LeafKind.INPUT:
            return 0
        need = 0.02 + self._guide.need(self._producer(name))
        return need**2 * min(x.numel() + 1, 6) * (1 if x.is_floating_point() else 0.3)

    def _extend(self, subject: str) -> None:
        producer, value = self._producer(subject), self._so_far.values[subject]
        forms: Iterable[Form]
        if self._rng.random() < (_OWN_AIM_SHARE if self._style.is_odd else 1 - _OWN_AIM_SHARE):
            forms = self._guide.for_new_dtypes(producer, dtype_name(value), self._rng)
        else:
            forms = self._guide.for_new_pairs(producer, value, self._rng)
        for form in itertools.islice(forms, _MOST_FORMS_TRIED):
            pair = (producer or "", form.code)
            if pair not in self.tried.pairs and self.apply(form, [subject]):
                return
            self.tried.misfits.append(pair)

    def _follow(self, motif: Motif, subject: str) -> None:
        chain = [subject]
        for forms in motif.steps:
            tries = self._rng.choices(forms, k=2 * _TRIES_PER_STATEMENT)
            if not any(self.apply(form, chain) for form in tries):
                return
            chain.append(self._newest)

    def _note(self, statement: Statement, subject: str, history: list[int]) -> None:
        so_far = self._so_far
        result = so_far.values[statement.target]
        takes_floats = so_far.values[subject].is_floating_point()
        gives_floats = result.is_floating_point()
        if producer := self._producer(subject):
            self.tried.pairs.append((producer, statement.form))
            if not self._style.is_odd:
                is_telling = takes_floats and gives_floats and magnitude(result) > _FAINT
                self.tried.aims.append(((producer, statement.form), is_telling))
        if not takes_floats and not gives_floats:
            self._spent.add(statement.target)
        self.tried.dtypes.append((statement.form, dtype_name(so_far.values[subject])))
        # A comparison, a `zeros_like` or a norm would hide an error in what it reads.
        if gives_floats and FAMILY_OF[statement.operator] not in _HIDING:
            for name in statement.operands:
                if name in self._unread and so_far.shows_errors_in(name):
                    del self._unread[name]
        # A write changes every view of its memory, so each of them has to be looked at again.
        changed = [statement.result] if statement.result else so_far.aliases(statement.target)
        for name in changed:
            self._unread[name] = None
            earlier = history if statement.result else self._history[name] + history
            self._history[name] = [*sorted(set(earlier))[-2:], len(so_far.statements) - 1]
        self._newest = statement.target

    def _producer(self, name: str) -> str | None:
        """The form of the last statement that changed it."""
        history = self._history.get(name)
        return self._so_far.statements[history[-1]].form if history else None

    def _step(self, position: int) -> PatternStep:
        return PatternStep(
            self._so_far.statements[position].operator, self._so_far.traits[position]
        )
