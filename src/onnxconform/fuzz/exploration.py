"""What a worker does with its bench: try a few programs, or polish one for its report."""

from __future__ import annotations

import functools
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from onnxconform.core.failure import Signature
from onnxconform.core.verdicts import Verdict
from onnxconform.fuzz.bench import Bench
from onnxconform.fuzz.causes import Cause, symptom_of
from onnxconform.fuzz.experience import (
    Experience,
    Fate,
    Guide,
    Translation,
    Trap,
    Tried,
    adjacent_pairs,
)
from onnxconform.fuzz.generator import lone_statement, random_program
from onnxconform.fuzz.operators import FORMS, Form
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.shrinker import Shrinker
from onnxconform.fuzz.subgraphs import cause_in_the_graph

_LONE_STATEMENT_EVERY = 2


@dataclass(frozen=True)
class Failing:
    """A shrunk program, and how it fails."""

    program: Program
    output_dtypes: tuple[str, ...]
    trap: Trap
    signature: Signature
    message: str

    @property
    def verdict(self) -> Verdict:
        return self.signature.verdict


@dataclass(frozen=True)
class Attempt:
    """What came of one program."""

    fate: Fate
    is_exported: bool = False
    tried: Tried = field(default_factory=Tried)
    failing: Failing | None = None
    checks: int = 0
    has_cost_a_process: bool = False
    stray_crash: str = ""
    """How a process died that did not when it ran the same again."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Exploration:
    seed: str
    numbers: range
    experience: Path

    def __call__(self, new_bench: Callable[[], Bench]) -> list[Attempt]:
        return [self._attempt(number, new_bench()) for number in self.numbers]

    def _attempt(self, number: int, bench: Bench) -> Attempt:
        guide = _loaded(self.experience)
        rng = random.Random(f"{self.seed} {number}")
        form = self._form_to_survey(number)
        alone = lone_statement(form, rng, guide) if form else None
        program, tried = alone or random_program(rng, guide)
        seen = bench.observe(program)
        failing = None
        if seen.failure:
            failing = shrunk(Shrinker(bench, program, seen), bench, guide.experience)
            tried.failed = [statement.form for statement in failing.program.statements]
        elif seen.outcome:
            tried.passed = [statement.form for statement in program.statements]
            tried.graph_pairs = adjacent_pairs(seen.outcome.models[0].proto)
        exported = seen.outcome.models[0].proto if seen.outcome else None
        if form and alone and exported and (translation := Translation.of(exported)):
            tried.translations[form.code] = translation
        is_exported, has_lost = exported is not None, bool(bench.losses)
        return Attempt(seen.fate, is_exported, tried, failing, bench.checks, has_lost)

    def _form_to_survey(self, number: int) -> Form | None:
        """Some of the first programs are each form by itself, in an order of the seed's."""
        turn, is_between = divmod(number, _LONE_STATEMENT_EVERY)
        if is_between or turn >= len(FORMS):
            return None
        return random.Random(self.seed).sample(FORMS, len(FORMS))[turn]


def polished(program: Program, new_bench: Callable[[], Bench]) -> Program:
    bench = new_bench()
    shrinker = Shrinker(bench, program, bench.observe(program))
    shrinker.polish()
    return shrinker.program


def shrunk(shrinker: Shrinker, bench: Bench, experience: Experience) -> Failing:
    """It stops as soon as the program is one of a kind that has failed before."""
    shrinker.cut_statements()
    if (trap := _recognised(shrinker, experience)) is None:
        shrinker.remove_traits()
        trap = _recognised(shrinker, experience) or _new_trap(shrinker, bench)
    failure = shrinker.failure
    dtypes = shrinker.output_dtypes
    return Failing(shrinker.program, dtypes, trap, failure.signature, failure.message)


def _recognised(shrinker: Shrinker, experience: Experience) -> Trap | None:
    return experience.recognise(shrinker.pattern, shrinker.observed.fate, shrinker.failure)


def _new_trap(shrinker: Shrinker, bench: Bench) -> Trap:
    failure = shrinker.failure
    fate, outcome, cause = shrinker.observed.fate, shrinker.observed.outcome, None
    if fate is Fate.FAILED and outcome and not shrinker.fails_with_any_operator():
        cause = cause_in_the_graph(bench, outcome)
    trigger = shrinker.pattern if cause else shrinker.generalized()
    return Trap(trigger, fate, symptom_of(failure), cause or Cause.of(failure, trigger))


@functools.lru_cache(maxsize=2)
def _loaded(file: Path) -> Guide:
    return Guide(pickle.loads(file.read_bytes()))
