"""The programs that vary one motif: each choice alone, then in pairs, then among neighbours.

They depend on the motif and the seed alone. So all aimed runs draw on the same few for each.
"""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxconform.fuzz.evaluation import Evaluation, Refused, Unfair
from onnxconform.fuzz.holes import Holes
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.operators import NEIGHBOURS, OPERATORS, Form, Motif
from onnxconform.fuzz.program import Leaf, LeafKind, Literal, Program, Variable
from onnxconform.fuzz.values import DYNAMIC_SIZE, PLAIN_DTYPE, Style

Shape = tuple[int, ...]
Feature = tuple[object, ...]
_N = DYNAMIC_SIZE
_MOST_BEFORE_NEIGHBOURS, _AMONG_NEIGHBOURS = 72, 4
_CANDIDATES, _TRIES = 200, 6
# What a candidate adds: a value of one argument, a pair of such values, or one with a setting.
_WORTH_OF_A_SINGLE, _WORTH_OF_A_PAIR, _WORTH_WITH_A_SETTING = 9, 3, 1
_INPUTS, _HELD = (LeafKind.INPUT,), (LeafKind.CONSTANT, LeafKind.PARAMETER)
# Unequal sizes show a wrong axis. The later ones are for operators that take none of the first.
_PLAIN_SHAPES = ((2, 4, 5), (3, 4), (2, 4, 3, 5), (5,), (1, 2, 3, 4, 5), (1, 4, 4, 6), (2, 3, 3))


@dataclass(frozen=True)
class _Setting:
    """What surrounds the arguments. The first subject that the motif takes is used."""

    shapes: Sequence[Shape] = (*_PLAIN_SHAPES, (3, 1, 4))
    dtype: str = ""
    style: Mapping[str, Any] = field(default_factory=dict)
    subject: LeafKind = LeafKind.INPUT
    returns_all: bool = False
    """A value that is read elsewhere too must not be fused away."""


_USUAL = _Setting()
_IN_PAIRS = (
    _Setting(shapes=[(3, 3, 3), (4, 4), (2, 2, 2, 2), (2, 2, 2, 2, 2)]),
    _Setting(shapes=[(3, 1, 4), (1, 4), (2, 1, 1, 3), (1,), (1, 1, 1, 3, 4)]),
    _Setting(shapes=[(_N, 4, 3), (_N, 4), (_N, 4, 3, 2), (_N,), (_N, 1, 2, 3, 4)]),
    _Setting(shapes=[(2, 4, _N), (3, _N), (1, 4, 3, _N), (1, 2, 2, 3, _N)]),
    _Setting(dtype="int64"),
    _Setting(style={"is_coarse": True}),
    _Setting(style={"kinds": _HELD, "weights": _HELD}),
)
_ALONE = (
    *(_Setting(shapes=[shape]) for shape in (*_PLAIN_SHAPES[1:5], (), (1,), (3, 1))),
    *_IN_PAIRS,
    _Setting(shapes=[(0, 4, 3), (0, 4), (0, 4, 3, 5), (0,)]),
    _Setting(shapes=[(2, 4, 0), (3, 0)]),
    *(_Setting(dtype=dtype) for dtype in ("bool", "int32", "uint8", "float16", "float64")),
    _Setting(style={"dtypes": (PLAIN_DTYPE, "int64")}),
    _Setting(style={"span": (-30, 30)}),
    _Setting(style={"weights": _INPUTS}),
    _Setting(style={"kinds": _HELD, "weights": _HELD}, subject=LeafKind.CONSTANT),
    _Setting(returns_all=True),
)
_USUAL_DTYPES = {"bits": "int64", "truth": "bool"}
# Many functions have a value only in one of the later ones.
_SPANS = ((-3, 3), (-0.9, 0.9), (0.1, 0.9), (1.1, 3))


@dataclass(frozen=True)
class _Variation:
    program: Program
    arguments: frozenset[Feature]
    setting: frozenset[Feature]

    @property
    def worths(self) -> dict[object, int]:
        """Of each single feature and each pair that it covers."""
        pairs = map(frozenset, itertools.combinations(self.arguments, 2))
        mixed = itertools.product({each[:-1] for each in self.arguments}, self.setting)
        return {
            **dict.fromkeys(self.arguments, _WORTH_OF_A_SINGLE),
            **dict.fromkeys(pairs, _WORTH_OF_A_PAIR),
            **dict.fromkeys(mixed, _WORTH_WITH_A_SETTING),
        }


def variations(motif: Motif, seed: str) -> Iterator[Program]:
    """Lazily, since a run with many motifs takes only the first few of each."""
    rng, seen = random.Random(f"{seed} {motif.name}"), set()
    covered: set[object] = set()
    drawn = itertools.chain(_alone(motif, rng), _in_pairs(motif, rng, covered))
    for each in filter(None, drawn):
        covered.update(each.worths)
        if (identity := _identity(each)) not in seen:
            seen.add(identity)
            yield each.program
        if len(seen) == _MOST_BEFORE_NEIGHBOURS:
            break
    yield from filter(None, (among_neighbours(motif, rng) for _ in range(_AMONG_NEIGHBOURS)))


def among_neighbours(motif: Motif, rng: random.Random) -> Program | None:
    """With any arguments, between two common operators."""
    for _ in range(_TRIES):
        before, after = rng.choices(NEIGHBOURS, k=2)
        if made := _at_random([before, *map(rng.choice, motif.steps), after], rng, lead=1):
            return made.program
    return None


def _alone(motif: Motif, rng: random.Random) -> Iterator[_Variation | None]:
    usual = [forms[0] for forms in motif.steps]
    yield _first_that_runs(usual, _USUAL, {}, rng)
    for step, (first, *others) in enumerate(motif.steps):
        for place, hole in enumerate(first.holes):
            for choice in range(1, len(hole.choices)):
                yield _first_that_runs(usual, _USUAL, {step: {place: choice}}, rng)
        for form in rng.sample(others, min(len(others), _TRIES)):
            yield _first_that_runs([*usual[:step], form, *usual[step + 1 :]], _USUAL, {}, rng)
    for setting in _ALONE:
        yield _first_that_runs(usual, setting, {}, rng)


def _in_pairs(motif: Motif, rng: random.Random, covered: set[object]) -> Iterator[_Variation]:
    """Of many random candidates, always the one that adds the most to what is `covered`."""
    drawn = (_at_random([*map(rng.choice, motif.steps)], rng) for _ in range(_CANDIDATES))
    candidates = [(each, each.worths) for each in drawn if each]

    def gain(worths: Mapping[object, int]) -> int:
        return sum(worth for feature, worth in worths.items() if feature not in covered)

    while candidates:
        best, worths = max(candidates, key=lambda candidate: gain(candidate[1]))
        if not gain(worths):
            return
        yield best


def _at_random(forms: Sequence[Form], rng: random.Random, lead: int = 0) -> _Variation | None:
    picks = {
        step: {place: rng.randrange(len(hole.choices)) for place, hole in enumerate(form.holes)}
        for step, form in enumerate(forms)
    }
    setting = rng.choice(_IN_PAIRS) if rng.random() < 0.5 and not lead else _USUAL
    shapes = rng.sample(setting.shapes, len(setting.shapes))
    label = frozenset([(_IN_PAIRS.index(setting),)] if setting in _IN_PAIRS else [])
    made = _first_that_runs(forms, dataclasses.replace(setting, shapes=shapes), picks, rng, lead)
    return made and dataclasses.replace(made, setting=made.setting | label)


def _first_that_runs(
    forms: Sequence[Form],
    setting: _Setting,
    picks: Mapping[int, Mapping[int, int]],
    rng: random.Random,
    lead: int = 0,
) -> _Variation | None:
    """`picks` has choices by step and by hole. The first `lead` forms come before the motif."""
    dtype = setting.dtype or _USUAL_DTYPES.get(forms[lead].subject, PLAIN_DTYPE)
    weights = _HELD if len(forms) > 1 or forms[0].is_of_a_motif else _INPUTS
    for shape in setting.shapes:
        for span in _SPANS:
            style = Style(rng, dtypes=[dtype], span=span, weights=weights)
            style = dataclasses.replace(style, **setting.style)
            subject = Leaf(setting.subject, style.values(shape, dtype))
            try:
                return _built(forms, style, subject, picks, lead, setting.returns_all)
            except Unfair as error:
                if isinstance(error, Refused) and dtype == PLAIN_DTYPE:
                    break  # Other values would not help.
    return None


def _built(
    forms: Sequence[Form],
    style: Style,
    subject: Leaf,
    picks: Mapping[int, Mapping[int, int]],
    lead: int,
    returns_all: bool,
) -> _Variation:
    run = Evaluation(_N if _N in subject.value.shape else None)
    run.add_leaf("start", subject)
    chain, features = ["start"], set()
    for step, form in enumerate(forms):
        if form.writes and not run.can_write_to(chain[-1]):
            chain[-1] = _apply(OPERATORS["clone"][0], Holes(style, run, chain, {}), run)
        chosen = picks.get(step, {})
        own_chain = chain[lead:] or chain
        chain.append(_apply(form, Holes(style, run, own_chain, chosen), run))
        features |= {(step, form.code, *each) for each in _features(run, chosen)}
    read = {name for statement in run.statements for name in statement.operands}
    written = {run.bases[each.target] for each in run.statements if each.result is None}
    outputs = tuple(
        name
        for name in run.first_values
        if returns_all or name not in read or run.bases[name] in written
    )
    program = Program(run.leaves, tuple(run.statements), outputs, run.dynamic_size).pruned()
    if program.dynamic_size:
        Evaluation.of(program.at_the_other_size())
    return _Variation(program, frozenset(features), frozenset([("rank", subject.value.ndim)]))


def _apply(form: Form, holes: Holes, run: Evaluation) -> str:
    """The variable that has its result."""
    if (statement := holes.statement(form)) is None:
        raise Refused("the form does not take this subject")
    run.run(statement, holes.new_leaves, run.traits_of(statement, holes.new_leaves))
    return statement.target


def _features(run: Evaluation, chosen: Mapping[int, int]) -> Iterator[Feature]:
    """What the last statement has in each hole. The last item is too fine to pair with settings."""
    for place, argument in enumerate(run.statements[-1].arguments):
        if isinstance(argument, Literal):
            # Sizes and subscripts are seldom alike, and would always count as new.
            is_short = len(argument.text) <= len("(-1, -2)")
            yield place, chosen.get(place, 0), argument.trait, argument.text if is_short else ""
        elif place or chosen.get(place):
            value = run.values[argument.name]
            yield place, chosen.get(place, 0), min(value.ndim, 2), tuple(_marks(run, argument))


def _marks(run: Evaluation, variable: Variable) -> Iterator[object]:
    """Whether an index is negative, and the values of a constant that was not drawn freely."""
    x = run.values[variable.name].numpy().astype(float)
    yield x.size == 1
    if variable.selects:
        yield x.min(initial=0) < 0
    elif run.kinds[variable.name] is not LeafKind.INPUT and len(values := set(x.flat)) <= 2:
        yield from sorted(value for value in values if value % 0.5 < 0.006)


def _identity(variation: _Variation) -> object:
    """Programs that differ only in their values count as one, unless those are of another kind."""
    leaves = (
        (leaf.kind, x.dtype, x.shape, bool((x * 2.0 % 1 == 0).all()), bool((x + 0.0 > 4).any()))
        for leaf in variation.program.leaves.values()
        for x in [leaf.value]
    )
    return (*Listing(variation.program).body, variation.arguments, *leaves)
