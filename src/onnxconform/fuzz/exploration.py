"""What a worker does with its bench: try a few programs, or polish one for its report."""

from __future__ import annotations

import functools
import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onnxconform.core.failure import Signature
from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.fuzz.aim import Aim
from onnxconform.fuzz.bench import Bench
from onnxconform.fuzz.causes import Cause, occurs_in, symptom_of
from onnxconform.fuzz.evaluation import Evaluation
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
from onnxconform.fuzz.roots import Root
from onnxconform.fuzz.shrinker import Shrinker, pattern_of
from onnxconform.fuzz.subgraphs import Subgraph, smallest_subgraph

_LONE_STATEMENT_EVERY = 2
_OPTIMIZED_EVERY = 3
"""Under passes. The others are exported without the optimizer, which would do the passes' work."""
_SKIPPED = "a program was left out, since it has what has crashed or hung before"


@dataclass(frozen=True)
class Failing:
    """A shrunk program, and how it fails."""

    program: Program
    output_dtypes: tuple[str, ...]
    trap: Trap
    signature: Signature
    message: str
    root: Root = field(default_factory=Root)
    """Empty if the program is of a kind that has failed before."""
    subgraph: Subgraph | None = None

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
    aim: Aim | None = None
    planned: Mapping[int, Program] = field(default_factory=dict)
    """An aimed run's programs, by their numbers."""

    def __call__(self, new_bench: Callable[[], Bench]) -> list[Attempt]:
        return [self._attempt(number, new_bench()) for number in self.numbers]

    def _attempt(self, number: int, bench: Bench) -> Attempt:
        guide = _loaded(self.experience)
        rng = random.Random(f"{self.seed} {number}")
        form = None if self.aim else self._form_to_survey(number)
        alone = lone_statement(form, rng, guide) if form else None
        if self.aim is None:
            program, tried = alone or random_program(rng, guide)
        else:
            program, tried = self.planned.get(number) or self.aim.another(rng), Tried()
            if _is_fatal(program, guide.experience):
                return Attempt(Fate.DROPPED, notes=(_SKIPPED,))
        if bench.setup.target.passes and number % _OPTIMIZED_EVERY:
            program = program.but(is_optimized=False)
        seen = bench.observe(program)
        failing = None
        # A plan is not steered, so it has nothing to learn from a failure that is not reported.
        if seen.failure and (self.aim is None or seen.fate is Fate.FAILED):
            failing = shrunk(Shrinker(bench, program, seen), bench, guide.experience, self.aim)
            tried.failed = [statement.form for statement in failing.program.statements]
        elif seen.outcome and not seen.failure:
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


def _is_fatal(program: Program, experience: Experience) -> bool:
    steps = pattern_of(Evaluation.of(program))
    traps = (trap for traps in experience.traps.values() for trap in traps)
    return any(trap.symptom in DEATHS and occurs_in(trap.trigger, steps) for trap in traps)


def polished(program: Program, new_bench: Callable[[], Bench]) -> tuple[Program, Subgraph | None]:
    """With the least of its graph that a pass, or a runtime, gets wrong."""
    bench = new_bench()
    shrinker = Shrinker(bench, program, bench.observe(program))
    shrinker.polish()
    outcome = shrinker.observed.outcome if shrinker.observed.failure else None
    return shrinker.program, smallest_subgraph(bench, outcome) if outcome else None


def shrunk(
    shrinker: Shrinker, bench: Bench, experience: Experience, aim: Aim | None = None
) -> Failing:
    """It stops as soon as the program is one of a kind that has failed before."""
    shrinker.cut_statements()
    root, part = Root(), None
    if (trap := _recognised(shrinker, experience)) is None:
        shrinker.remove_traits()
        if (trap := _recognised(shrinker, experience)) is None:
            trap, root, part = _new_trap(shrinker, bench, aim)
    failure = shrinker.failure
    dtypes = shrinker.output_dtypes
    return Failing(shrinker.program, dtypes, trap, failure.signature, failure.message, root, part)


def _recognised(shrinker: Shrinker, experience: Experience) -> Trap | None:
    return experience.recognise(shrinker.pattern, shrinker.observed.fate, shrinker.failure)


def _new_trap(
    shrinker: Shrinker, bench: Bench, aim: Aim | None
) -> tuple[Trap, Root, Subgraph | None]:
    program, seen, symptom = shrinker.program, shrinker.observed, symptom_of(shrinker.failure)
    is_reported = seen.fate is Fate.FAILED
    is_of_nodes = is_reported and seen.outcome and not shrinker.fails_with_any_operator()
    if is_of_nodes and seen.outcome and (part := smallest_subgraph(bench, seen.outcome)):
        trap = Trap(shrinker.pattern, seen.fate, symptom, part.cause)
        return trap, Root.in_a_graph(part.cause), part
    trigger = shrinker.generalized()
    aimed_at = aim.reached_by(program) if aim else ()
    root = Root.of(program, seen, bench, aimed_at) if is_reported else Root()
    return Trap(trigger, seen.fate, symptom, Cause.of(shrinker.failure, trigger)), root, None


@functools.lru_cache(maxsize=2)
def _loaded(file: Path) -> Guide:
    return Guide(pickle.loads(file.read_bytes()))
