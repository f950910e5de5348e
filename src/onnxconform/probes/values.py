"""Probes with other values: those always compared, and those that change the model's decisions."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from onnxconform.comparison.judgements import Dropped, Reason
from onnxconform.core.limits import is_out_of_memory
from onnxconform.core.sample import NamedValues, Observation, Sample
from onnxconform.core.tolerance import Array
from onnxconform.probes.floats import HUGE, LARGER, Floats, magnification
from onnxconform.probes.prober import Prober
from onnxconform.probes.roles import Role, Variants
from onnxconform.verifier.coverage import CoverageTracker

_MOST_ALONE = 8
_MILDER = 4
_TURNS = 3
# If larger values make the largest result grow this much, they are sizes, as durations are.
_GROWTH, _SMALL = 4, 1 << 16
# The search may do the larger of this much work and that of this many runs of the example.
_WORK, _RUNS = 1 << 30, 12
_MOST_CANDIDATES = 500
_MOST_SEEDS = 6
# An input that makes the largest value grow this much is a size, and is not made larger still.
_SEARCH_GROWTH, _SEARCH_SMALL = 16, 1 << 20


class ValueProbes:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._tried: dict[str, None] = {}
        self._varied: set[str] = set()
        self._are_sizes = False

    def first(self) -> Iterator[Sample]:
        return self._samples(lambda role: role.first_variants())

    def further(self) -> Iterator[Sample]:
        prober, numbers = self._prober, self._prober.tracker.usual.numbers
        yield from self._samples(
            lambda role: prober.variants(role, list(numbers.get(role.name, ())))
        )
        rejected = self._tried.keys() - self._varied
        yield from self._samples(lambda role: role.last_resorts() if role.name in rejected else {})
        if names := ", ".join(repr(name) for name in self._tried if name not in self._varied):
            prober.tracker.notes.append(
                f"{prober.tracker.reference.name} rejected every probe with other values for "
                f"{names}, or left its result open; give other inputs that it takes"
            )

    def together(self, start: Sample) -> Iterator[Sample]:
        """Inputs of all kinds change at once, since one may hide what another does."""
        prober = self._prober
        roles = list(filter(prober.is_varied, prober.roles_in(start.inputs).values()))
        own = {role.name: role.first_variants() or role.variants([]) for role in roles}
        own = {name: variants for name, variants in own.items() if variants}
        is_the_example = start is prober.tracker.example
        if is_the_example and len({next(iter(variants)) for variants in own.values()}) < 2:
            return
        for turn in range(_TURNS):
            labels = {name: list(each)[turn % len(each)] for name, each in own.items()}
            chosen = {name: own[name][label] for name, label in labels.items()}
            if changes := prober.changes_in(start.inputs, chosen):
                label = " and ".join(dict.fromkeys(labels[name] for name in changes))
                label = label if is_the_example else f"{start.label}, then {label}"
                yield from filter(None, [self._accepted(label, start.inputs, changes)])

    def wider(self) -> Iterator[Sample]:
        """For an output that is all rounding, as a variance is of values far from zero."""
        return self._samples(lambda role: role.wider() if isinstance(role, Floats) else {})

    def _samples(self, variants_of: Callable[[Role], Variants]) -> Iterator[Sample]:
        """All the inputs change together; if the reference rejects that, each does alone."""
        prober = self._prober
        roles = filter(prober.is_varied, prober.roles.values())
        for label, variants in _by_label((role.name, variants_of(role)) for role in roles).items():
            changes = prober.changes_in(prober.example, variants)
            self._tried |= dict.fromkeys(changes)
            if label == HUGE and self._are_sizes:
                prober.tracker.drop(label, Dropped(Reason.MEMORY))
            elif changes:
                yield from self._first_accepted(label, changes)

    def _first_accepted(self, label: str, changes: Mapping[str, Array]) -> Iterator[Sample]:
        prober = self._prober
        sample, seen = self._accepted(label, prober.example, changes), prober.last
        if label == LARGER and seen.largest > max(_SMALL, _GROWTH * prober.tracker.usual.largest):
            self._are_sizes = True
        if sample:
            yield sample
            self._varied.update(changes if prober.tracker.has_compared_the_last else ())
            if not prober.is_partly_nan(seen) and (label != HUGE or not _overflows(sample)):
                return
        if label == HUGE:  # Eager may overflow where the export goes wrong sooner.
            milder = {name: np.asarray(x / _MILDER) for name, x in changes.items()}
            if all(prober.domain.admits(name, x) for name, x in milder.items()):
                yield from self._first_accepted("very large values", milder)
        elif len(changes) > 1:
            for name in list(changes)[:_MOST_ALONE]:
                yield from self._first_accepted(f"{label}, in {name} alone", {name: changes[name]})

    def _accepted(
        self, label: str, start: NamedValues, changes: Mapping[str, Array]
    ) -> Sample | None:
        example, usual = self._prober.example, self._prober.tracker.usual
        sample = self._prober.accepted(label, {**start, **changes})
        if sample is None or sample.observation is None:
            return sample
        if not usual.keeps_to(sample.observation) or usual.has_other_arguments(sample.observation):
            return sample  # No other input may take this path, so it gets no more tolerance.
        factor = max(magnification(example[name], x) for name, x in changes.items())
        return dataclasses.replace(sample, magnification=factor)


def _by_label(variants: Iterable[tuple[str, Variants]]) -> dict[str, Variants]:
    """From each input's variants by label, to each label's variants by input."""
    grouped: dict[str, Variants] = {}
    for name, own in variants:
        for label, make in own.items():
            grouped.setdefault(label, {})[name] = make
    return grouped


def _overflows(sample: Sample) -> bool:
    return any(out.value.dtype.kind == "f" and np.isinf(out.value).any() for out in sample.expected)


def search(prober: Prober, larger: Sequence[Sample]) -> Iterator[Sample]:
    tracker = prober.tracker
    work, candidates = max(_WORK, _RUNS * tracker.usual.work), _MOST_CANDIDATES
    for seed, start in itertools.islice(_seeds(tracker, larger), _MOST_SEEDS):
        spared: set[str] = set()
        for label, inputs, names in _candidates(prober, seed, start):
            if work <= 0 or not candidates:
                return
            if spared.intersection(names):
                continue
            label = label if seed is tracker.example else f"{seed.label}, then {label}"
            sample, seen = prober.accepted(label, inputs, is_counted=False), prober.last
            work, candidates = work - seen.work, candidates - 1
            if seen.largest > max(
                _SEARCH_SMALL, _SEARCH_GROWTH * start.largest
            ) or is_out_of_memory(seen.error):
                spared.update(names)
            if sample and tracker.decisions.is_new(sample):
                yield sample


def _seeds(
    tracker: CoverageTracker, larger: Sequence[Sample]
) -> Iterator[tuple[Sample, Observation]]:
    """Each input that first reached a decision, also during the search; then the `larger` ones.

    A mask of length 1, for one, has no room for padding.
    """
    others = ((sample, sample.observation) for sample in larger if sample.observation)
    for sample, seen in itertools.chain(tracker.decisions.frontier, others):
        if tracker.decisions.are_open(seen) or sample is tracker.example:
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
            elif len(deciding) > 1 or seed is not prober.tracker.example:
                variants[name] = extremes | usual
            else:
                variants[name] = extremes
    for first, second in itertools.combinations(variants, 2):
        if (inputs[first].shape, inputs[first].dtype) == (
            inputs[second].shape,
            inputs[second].dtype,
        ):
            variants[second][f"{second} equal to {first}"] = inputs[first].copy
    grouped = _by_label(variants.items())
    # The inputs take turns, so that one with many variants does not use up the budget.
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*variants.values()))
    for label in filter(None, dict.fromkeys(in_turn)):
        changes = prober.changes_in(inputs, grouped[label])
        if changes:
            yield label, inputs | dict(changes), list(changes)
        for name in changes if len(changes) > 1 else ():
            yield f"{label}, in {name} alone", inputs | {name: changes[name]}, [name]
