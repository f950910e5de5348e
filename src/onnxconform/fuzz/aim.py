"""Aiming at the operators that someone has changed: which motifs to vary, and how far."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxconform.core.errors import UsageError
from onnxconform.core.operators import is_torch_operator
from onnxconform.fuzz.bench import Bench, Setup, Workers, last_line
from onnxconform.fuzz.operators import LONE_FORMS, Motif, motifs
from onnxconform.fuzz.program import Program
from onnxconform.fuzz.reach import reach_of
from onnxconform.fuzz.variations import among_neighbours, variations
from onnxconform.isolation.supervisor import Isolation, WorkerLost

_PATTERN, _FORM = 3.0, 1.0
"""The weight of a motif that is about an ONNX operator, and of a form that is little else."""
_SHARE_OF_THE_REST, _MOST_OF_THE_REST = 0.15, 8
"""For those that reach it by the way, unless they are all that there is."""
_SLACK = 2
"""Some motifs have fewer variations than their share, and leave room for the others."""


class _Share(NamedTuple):
    motif: Motif
    weight: float
    most: int | None = None


@dataclass(frozen=True)
class Aim:
    operators: tuple[str, ...]
    seed: str

    @classmethod
    def at(cls, operators: Sequence[str], seed: str) -> Aim:
        for operator in operators:
            if not _shares(operator):
                raise UsageError(
                    f"fuzz cannot aim at {operator}, since none of its programs uses that "
                    f"operator; `onnxconform run --uses {operator}` runs the cases that do"
                )
        return cls(tuple(sorted(set(operators))), seed)

    def plan(self, count: int, setup: Setup, workers: Workers, notes: list[str]) -> list[Program]:
        """Up to so many programs, in which the motifs take turns by their weights."""

        def vary(share: _Share, isolation: Isolation) -> list[Program]:
            most = min(share.most or count, 1 + int(_SLACK * count * share.weight))
            work = functools.partial(_variations, share.motif, self.seed, most)
            try:  # In a worker, since eager may crash too.
                return workers.carry_out(setup, work, isolation, notes, resume=False)
            except (WorkerLost, RuntimeError) as error:
                notes.append(f"{share.motif.name} was not varied: {last_line(error)}")
                return []

        jobs = [(share, workers.submit(functools.partial(vary, share))) for share in self._shares]
        turns = []
        for share, job in jobs:
            start = random.Random(f"{self.seed} {share.motif.name}").random()
            turns += [((start + n) / share.weight, each) for n, each in enumerate(job.result())]
        return [program for _, program in sorted(turns, key=lambda turn: turn[0])[:count]]

    def another(self, rng: random.Random) -> Program:
        """For a run that is longer than its plan."""
        while True:
            [share] = rng.choices(self._shares, [share.weight for share in self._shares])
            if program := among_neighbours(share.motif, rng):
                return program

    def reached_by(self, program: Program) -> set[str]:
        rows = {statement.operator for statement in program.statements}
        reaches = (reach_of(form) for form in LONE_FORMS if form.steps[0][0].operator in rows)
        return {name for reach in reaches for name in self.operators if name in reach.all}

    @property
    def _shares(self) -> list[_Share]:
        return _merged_shares(self.operators)


def _variations(motif: Motif, seed: str, most: int, _: Callable[[], Bench]) -> list[Program]:
    return list(itertools.islice(variations(motif, seed), most))


@functools.cache
def _merged_shares(operators: tuple[str, ...]) -> list[_Share]:
    """Each operator has the same weight in all, and the weights add up to 1."""
    merged: dict[str, _Share] = {}
    for shares in map(_shares, operators):
        total = sum(share.weight for share in shares) * len(operators)
        for motif, weight, most in shares:
            earlier = merged.get(motif.name, _Share(motif, 0, most))
            merged[motif.name] = _Share(
                motif, earlier.weight + weight / total, most and earlier.most
            )
    return list(merged.values())


@functools.cache
def _shares(operator: str) -> list[_Share]:
    forms = [each for each in LONE_FORMS if operator in reach_of(each).main]
    rest = [each for each in LONE_FORMS if operator in reach_of(each).others]
    patterns = [motif for motif in motifs().values() if operator in motif.operators]
    if not forms and not patterns:
        return [_Share(each, _FORM) for each in rest]
    if is_torch_operator(operator):
        rows = {each.steps[0][0].operator for each in forms}
        rest += [x for x in motifs().values() if any(step[0].operator in rows for step in x.steps)]
    # Dozens of forms are a Reshape or a Cast, and must not crowd out the patterns.
    of_a_form = (
        min(_FORM, _PATTERN * len(patterns) / 2 / len(forms)) if patterns and forms else _FORM
    )
    shares = [_Share(x, _PATTERN) for x in patterns] + [_Share(x, of_a_form) for x in forms]
    left = _SHARE_OF_THE_REST * sum(share.weight for share in shares)
    return shares + [_Share(each, left / len(rest), _MOST_OF_THE_REST) for each in rest]
