"""Growing a random program. Each statement is run as it is drawn, so no solver is needed."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from onnxconform.fuzz.causes import Step
from onnxconform.fuzz.evaluation import Evaluation, Unfair, dtype_name
from onnxconform.fuzz.holes import Holes
from onnxconform.fuzz.operators import OPERATORS, Form, Motif, motifs
from onnxconform.fuzz.program import Kind, Leaf, Program, Statement
from onnxconform.fuzz.steering import Experience, Fate, Tried
from onnxconform.fuzz.style import DYNAMIC_SIZE, PLAIN_DTYPE, Style

_NAMES = list(OPERATORS)
_CANDIDATES = 16
_TRIES_PER_STATEMENT = 3
_MOTIF_SHARE = 0.08
_RECKLESS_SHARE = 1 / 32
_EXTRA_OUTPUT_SHARE = 0.25
# For an operator by itself: between them, these suit the subject of every form.
_PLAIN_SUBJECTS = (
    *(((2, 3), PLAIN_DTYPE), ((2, 4, 2, 4), PLAIN_DTYPE), ((2, 3, 4), PLAIN_DTYPE)),
    *(((3,), PLAIN_DTYPE), ((2, 3), "int64"), ((2, 3), "bool")),
)


def random_program(rng: random.Random, experience: Experience) -> tuple[Program, Tried]:
    # A few programs walk into known faults, to count them and to find those that they resemble.
    is_reckless = rng.random() < _RECKLESS_SHARE
    avoided = {Fate.REFUSED} if is_reckless else set(Fate)
    while True:
        style = Style.draw(rng)
        draft = _Draft(style, experience, avoided)
        draft.grow()
        if program := draft.finished():
            return program, draft.tried
        if rng.random() < 0.05:  # Or a target that fails on everything would leave nothing.
            avoided = set()


def lone_operator(
    operator: str, rng: random.Random, experience: Experience
) -> tuple[Program, Tried] | None:
    """A plain program of one statement, whose graph shows how the operator is translated."""
    for shape, dtype in _PLAIN_SUBJECTS * _TRIES_PER_STATEMENT:
        for span in ((0.1, 0.9), (1.1, 3)):
            draft = _Draft(Style(rng, span=span), experience, set(Fate))
            if draft.apply(OPERATORS[operator][0], [draft.start(shape, dtype)]):
                return (program, draft.tried) if (program := draft.finished()) else None
    return None


class _Draft:
    def __init__(self, style: Style, experience: Experience, avoided: set[Fate]) -> None:
        self.tried = Tried()
        self._style, self._rng = style, style.rng
        self._experience, self._avoided = experience, avoided
        self._so_far = Evaluation(DYNAMIC_SIZE if style.is_dynamic else None)
        self._unread: dict[str, None] = {}
        self._history: dict[str, list[int]] = {}
        """For each result, the last statements that led to its value, by position."""
        self._newest = ""

    def start(self, shape: Sequence[int], dtype: str) -> str:
        kind = Kind.INPUT if self._style.is_dynamic else self._rng.choice(self._style.kinds)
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
                any(self.apply(form, [subject]) for form in self._promising_forms(subject))

    def apply(self, form: Form, chain: Sequence[str]) -> bool:
        """Whether a statement of this form could be added. `chain` ends with its subject."""
        so_far, subject = self._so_far, chain[-1]
        if not form.takes(so_far.values[subject]):
            return False
        if form.writes and not so_far.can_write_to(subject):
            return False
        holes = Holes(self._style, so_far, chain)
        statement = holes.statement(form)
        history = sorted({n for x in statement.operands for n in self._history.get(x, ())})
        step = Step(form.operator, so_far.traits_of(statement, holes.new_leaves))
        traps = self._experience.traps_ending_in(step, [self._step(n) for n in history])
        if any(trap.fate in self._avoided for trap in traps):
            return False
        try:
            so_far.run(statement, holes.new_leaves)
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
        return dataclasses.replace(program, dynamic_size=None)

    def _subject(self) -> str:
        """Mostly the newest value, unless so little is left of it that it would hide faults."""
        values = self._so_far.values
        is_spent = values[self._newest].numel() < 2 and self._style.length > 4
        if self._rng.random() < (0.8 if is_spent else 0.25):
            return self._rng.choice(list(values))
        return self._newest

    def _promising_forms(self, subject: str) -> list[Form]:
        rng, value = self._rng, self._so_far.values[subject]
        producer, dtype = self._producer(subject), dtype_name(value)
        forms = (rng.choice(OPERATORS[name]) for name in rng.sample(_NAMES, _CANDIDATES))
        return sorted(
            (form for form in forms if form.takes(value)),
            key=lambda form: -self._experience.novelty(producer, form, dtype),
        )

    def _follow(self, motif: Motif, subject: str) -> None:
        chain = [subject]
        for forms in motif:
            tries = self._rng.choices(forms, k=2 * _TRIES_PER_STATEMENT)
            if not any(self.apply(form, chain) for form in tries):
                return
            chain.append(self._newest)

    def _note(self, statement: Statement, subject: str, history: list[int]) -> None:
        so_far, operator = self._so_far, statement.operator
        producers = filter(None, map(self._producer, statement.operands))
        self.tried.pairs += [(producer, operator) for producer in producers]
        self.tried.dtypes.append((statement.form, dtype_name(so_far.values[subject])))
        for name in statement.operands:
            self._unread.pop(name, None)
        # A write changes every view of its memory, so each of them has to be looked at again.
        changed = [statement.result] if statement.result else so_far.aliases(statement.target)
        for name in changed:
            self._unread[name] = None
            earlier = history if statement.result else self._history[name] + history
            self._history[name] = [*sorted(set(earlier))[-2:], len(so_far.statements) - 1]
        self._newest = statement.target

    def _producer(self, name: str) -> str | None:
        history = self._history.get(name)
        return self._so_far.statements[history[-1]].operator if history else None

    def _step(self, position: int) -> Step:
        return Step(self._so_far.statements[position].operator, self._so_far.traits[position])
