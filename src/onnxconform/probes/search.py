"""The search, in the reference alone, for inputs on which the model decides otherwise."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxconform.core.memory import is_out_of_memory
from onnxconform.core.observation import Observation
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.probes.prober import Prober, by_label
from onnxconform.probes.roles import Variants
from onnxconform.verifier.survey import Survey

# The search may do the larger of this much work and that of this many runs of the example.
_WORK, _RUNS = 1 << 30, 12
_MOST_CANDIDATES = 500
_MOST_SEEDS = 6
# An input that makes the largest value grow this much is a size, and is not made larger still.
_GROWTH, _SMALL = 16, 1 << 20


def search(prober: Prober, larger: Sequence[Sample]) -> Iterator[Sample]:
    survey = prober.survey
    work, candidates = max(_WORK, _RUNS * survey.usual.work), _MOST_CANDIDATES
    for seed, start in itertools.islice(_seeds(survey, larger), _MOST_SEEDS):
        spared: set[str] = set()
        for label, inputs, names in _candidates(prober, seed, start):
            if work <= 0 or not candidates:
                return
            if spared.intersection(names):
                continue
            label = label if seed is survey.example else f"{seed.label}, then {label}"
            sample, seen = prober.accepted(label, inputs, is_counted=False), prober.last
            work, candidates = work - seen.work, candidates - 1
            if seen.largest > max(_SMALL, _GROWTH * start.largest) or is_out_of_memory(seen.error):
                spared.update(names)
            if sample and survey.decisions.is_new(sample):
                yield sample


def _seeds(survey: Survey, larger: Sequence[Sample]) -> Iterator[tuple[Sample, Observation]]:
    """Each input that first reached a decision, also during the search; then the `larger` ones.

    A mask of length 1, for one, has no room for padding.
    """
    others = ((sample, sample.observation) for sample in larger if sample.observation)
    for sample, seen in itertools.chain(survey.decisions.frontier, others):
        if survey.decisions.are_open(seen) or sample is survey.example:
            yield sample, seen


def _candidates(
    prober: Prober, seed: Sample, seen: Observation
) -> Iterator[tuple[str, NamedValues, list[str]]]:
    """Only inputs that reach a decision are varied: together, and each alone."""
    deciding = frozenset().union(*(decision.sources for decision in seen.decisions))
    inputs = dict(seed.inputs)
    variants: dict[str, Variants] = {}
    for name, role in prober.roles_in(inputs).items():
        if name in deciding:
            numbers = list(seen.numbers.get(name, ()))
            usual, extremes = (
                role.first_variants() | prober.variants(role, numbers),
                role.extremes(numbers),
            )
            if not prober.is_varied(role):  # The nearest to the example come first.
                variants[name] = usual | extremes
            elif len(deciding) > 1 or seed is not prober.survey.example:
                variants[name] = extremes | usual
            else:
                variants[name] = extremes
    for first, second in itertools.combinations(variants, 2):
        if (inputs[first].shape, inputs[first].dtype) == (
            inputs[second].shape,
            inputs[second].dtype,
        ):
            variants[second][f"{second} equal to {first}"] = inputs[first].copy
    grouped = by_label(variants.items())
    # The inputs take turns, so that one with many variants does not use up the budget.
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*variants.values()))
    for label in filter(None, dict.fromkeys(in_turn)):
        changes = prober.changes_in(inputs, grouped[label])
        if changes:
            yield label, inputs | dict(changes), list(changes)
        for name in changes if len(changes) > 1 else ():
            yield f"{label}, in {name} alone", inputs | {name: changes[name]}, [name]
