"""Probes with other values that are always compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from onnxconform.comparison.judgements import Dropped, Reason
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array
from onnxconform.probes.floats import HUGE, LARGER, Floats, magnification
from onnxconform.probes.prober import Prober, by_label
from onnxconform.probes.roles import Role, Variants

_MOST_ALONE = 8
_MILDER = 4
_TURNS = 3
# If larger values make the largest result grow this much, they are sizes, as durations are.
_GROWTH, _SMALL = 4, 1 << 16


class ValueProbes:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._tried: dict[str, None] = {}
        self._varied: set[str] = set()
        self._are_sizes = False

    def first(self) -> Iterator[Sample]:
        return self._samples(lambda role: role.first_variants())

    def further(self) -> Iterator[Sample]:
        prober, numbers = self._prober, self._prober.survey.usual.numbers
        yield from self._samples(
            lambda role: prober.variants(role, list(numbers.get(role.name, ())))
        )
        rejected = self._tried.keys() - self._varied
        yield from self._samples(lambda role: role.last_resorts() if role.name in rejected else {})
        if names := ", ".join(repr(name) for name in self._tried if name not in self._varied):
            prober.survey.notes.append(
                f"{prober.survey.reference.name} rejected every probe with other values for "
                f"{names}, or left its result open; give other inputs that it takes"
            )

    def together(self, start: Sample) -> Iterator[Sample]:
        """Inputs of all kinds change at once, since one may hide what another does."""
        prober = self._prober
        roles = list(filter(prober.is_varied, prober.roles_in(start.inputs).values()))
        own = {role.name: role.first_variants() or role.variants([]) for role in roles}
        own = {name: variants for name, variants in own.items() if variants}
        is_the_example = start is prober.survey.example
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
        for label, variants in by_label((role.name, variants_of(role)) for role in roles).items():
            changes = prober.changes_in(prober.example, variants)
            self._tried |= dict.fromkeys(changes)
            if label == HUGE and self._are_sizes:
                prober.survey.drop(label, Dropped(Reason.MEMORY))
            elif changes:
                yield from self._first_accepted(label, changes)

    def _first_accepted(self, label: str, changes: Mapping[str, Array]) -> Iterator[Sample]:
        prober = self._prober
        sample, seen = self._accepted(label, prober.example, changes), prober.last
        if label == LARGER and seen.largest > max(_SMALL, _GROWTH * prober.survey.usual.largest):
            self._are_sizes = True
        if sample:
            yield sample
            self._varied.update(changes if prober.survey.has_compared_the_last else ())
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
        example, usual = self._prober.example, self._prober.survey.usual
        sample = self._prober.accepted(label, {**start, **changes})
        if sample is None or sample.observation is None:
            return sample
        if not usual.keeps_to(sample.observation) or usual.has_other_arguments(sample.observation):
            return sample  # No other input may take this path, so it gets no more tolerance.
        factor = max(magnification(example[name], x) for name, x in changes.items())
        return dataclasses.replace(sample, magnification=factor)


def _overflows(sample: Sample) -> bool:
    return any(out.value.dtype.kind == "f" and np.isinf(out.value).any() for out in sample.expected)
