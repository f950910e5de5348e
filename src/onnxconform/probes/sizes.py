"""Probes at other sizes of the dynamic axes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from onnxconform.core.result import about
from onnxconform.core.sample import NamedValues, Observation, Sample
from onnxconform.core.tolerance import is_inexact
from onnxconform.probes.dimensions import Dimensions, Sum, Values, elements
from onnxconform.probes.masks import Mask
from onnxconform.probes.prober import Prober
from onnxconform.probes.roles import Shapes
from onnxconform.verifier.references import LARGEST_IN_OUTLINE

Direction = tuple[str, ...]
"""Names that move together."""
_STEP = 3
# Below this much work, a size is run with the example's values as well as with new ones.
_CHEAP = 1 << 22
# In an outline, a larger input gets values only if a decision is known to depend on them.
_LARGEST_UNDECIDING = 1 << 16
_FEW_SIZES = 8
_MOST_ELEMENTS = 1 << 27


class SizeProbes:
    def __init__(self, prober: Prober, *, vary_values: bool) -> None:
        self.prober = prober
        tracker = prober.tracker
        self.dimensions = Dimensions(
            tracker.axes, tracker.model, prober.example, tracker.notes, prober.domain.sizes
        )
        self.larger: dict[Direction, Sample] = {}
        """For each direction in which the reference has taken a larger size, that sample."""
        self._vary_values = vary_values
        self._sums: list[Sum] = []
        self._tried = {_key(self.dimensions.shapes({}))}
        self._taken = set(self._tried)

    def nearby(self) -> Iterator[Sample]:
        """A little larger and as small as can be: each name alone, then several together."""
        # `_is_meant` tries each beside the others.
        self._sums = list(self.dimensions.likely_sums(self._masks))
        self._sums = [each for each in self._sums if self._is_meant(each)]
        names = self.free_names
        varied: set[str] = set()
        for direction in self._directions(names, varied):
            for sample in self.first_accepted(self._larger_sizes(direction)):
                varied.update(direction)
                self.larger.setdefault(direction, sample)
                yield sample
            for sample in self.first_accepted(self._smaller_sizes(direction)):
                varied.update(direction)
                yield sample
        tracker = self.prober.tracker
        rejected = f": {tracker.reference.name} rejected each size"
        tracker.notes += [
            about("no probe could vary the dynamic axis ", repr(name), rejected)
            for name in names
            if name not in varied and name not in self.dimensions.allowed
        ]
        yield from self._breaking_sums()

    def ends(self) -> Iterator[Sample]:
        """The least and the most of the sizes that the caller allows; all of a few."""
        dimensions, tracker = self.dimensions, self.prober.tracker
        for name, allowed in dimensions.allowed.items():
            alike = [
                n for n, value in dimensions.values.items() if value == dimensions.values[name]
            ]
            for size in allowed if len(allowed) <= _FEW_SIZES else (allowed[0], allowed[-1]):
                attempts = [{name: size}, dict.fromkeys(alike, size), *self._as_a_sum(name, size)]
                if (self.elements_at({name: size}) or 0) > _MOST_ELEMENTS:
                    tracker.notes.append(_not_run(name, size, "too large to run"))
                    continue
                if not any(map(self.has_run, attempts)):
                    yield from self.first_accepted(attempts)
                if not any(map(self.has_run, attempts)):
                    tracker.notes.append(
                        _not_run(name, size, f"{tracker.reference.name} rejected it")
                    )

    def first_accepted(self, attempts: Iterable[Values]) -> Iterator[Sample]:
        """The samples for the first of these sizes that the reference takes."""
        for changes in attempts:
            samples = self._samples(self._keeping_sums(changes))
            if first := next(samples, None):
                self._taken.add(_key(self._shapes(changes)))
                yield first
                yield from samples
                return

    def has_run(self, changes: Values) -> bool:
        return _key(self._shapes(changes)) in self._taken

    def elements_at(self, changes: Values) -> int | None:
        """In all the inputs. None if the sizes are out of range."""
        shapes = self._shapes(changes)
        return None if shapes is None else elements(shapes)

    def outline(self, changes: Values, *, lines: bool = False) -> Observation:
        shapes = self._shapes(changes)
        if shapes is None:
            return Observation(error="the sizes are out of range")
        inputs, deciding = dict(self.prober.example), self.prober.tracker.decisions.sources
        for name, role in self.prober.roles.items():
            largest = LARGEST_IN_OUTLINE if name in deciding else _LARGEST_UNDECIDING
            if is_inexact(role.example) or np.prod(shapes[name], dtype=float) > largest:
                inputs[name] = np.broadcast_to(np.zeros((), role.example.dtype), shapes[name])
            else:
                inputs[name] = role.stretched(shapes)
        return self.prober.tracker.paths.outline(inputs, lines=lines)

    @property
    def free_names(self) -> list[str]:
        """Those that are not the total of a sum."""
        totals = {each.total for each in self._sums}
        return [name for name in self.dimensions.values if name not in totals]

    @property
    def _masks(self) -> set[str]:
        return {name for name, role in self.prober.roles.items() if isinstance(role, Mask)}

    def _as_a_sum(self, total: str, size: int) -> Iterator[Values]:
        values = self.dimensions.values
        for each in (each for each in self._sums if each.total == total):
            yield from ({part: values[part] + size - values[total]} for part in each.parts)

    def _directions(self, names: list[str], varied: set[str]) -> Iterator[Direction]:
        """Unnamed axes that must agree cannot move alone, but have one size in the example."""
        yield from ((name,) for name in names)
        size_of = self.dimensions.values.__getitem__
        stuck = sorted((name for name in names if name not in varied), key=size_of)
        alike = [tuple(group) for _, group in itertools.groupby(stuck, size_of)]
        yield from (group for group in dict.fromkeys([*alike, tuple(names)]) if len(group) > 1)

    def _larger_sizes(self, direction: Direction) -> Iterator[Values]:
        for factor, step in ((1, _STEP), (2, 0), (1, 1)):
            yield {name: self.dimensions.values[name] * factor + step for name in direction}
        yield {name: self.dimensions.grown(name, _STEP) for name in direction}

    def _smaller_sizes(self, direction: Direction) -> Iterator[Values]:
        yield {name: self.dimensions.least(name) for name in direction}
        for divisor, step in ((2, 0), (1, 1)):
            yield {name: self.dimensions.values[name] // divisor - step for name in direction}

    def _samples(self, changes: Values) -> Iterator[Sample]:
        """With new values; and with the example's if those fail, cost little, or may matter."""
        prober, shapes = self.prober, self.dimensions.shapes(changes)
        if shapes is None or _key(shapes) in self._tried:
            return
        self._tried.add(_key(shapes))
        label = ", ".join(f"{name}={value}" for name, value in changes.items())
        sample = None
        if self._vary_values:
            sample = prober.accepted(label, prober.resized(shapes, fresh=True))
        if sample:
            yield sample
            seen = sample.observation or Observation()
            is_cheap, is_open = seen.work < _CHEAP, prober.tracker.decisions.are_open(seen)
            if not (is_cheap or is_open or seen.has_data_dependent_shapes):
                return
            label += ", with the example's values"
        own = prober.resized(shapes, fresh=False)
        if not (sample and _equal(own, sample.inputs)):
            yield from filter(None, [prober.accepted(label, own)])

    def _shapes(self, changes: Values) -> Shapes | None:
        return self.dimensions.shapes(self._keeping_sums(changes))

    def _keeping_sums(self, changes: Values) -> Values:
        changes = {name: self.dimensions.next_allowed(name, x) for name, x in changes.items()}
        values = self.dimensions.values | changes
        moved = (each for each in self._sums if changes.keys() & each.parts)
        return changes | {each.total: each.of(values) for each in moved}

    def _is_meant(self, likely: Sum) -> bool:
        """As opposed to a coincidence, which the reference refuses to keep, or is glad to break."""
        values, total = self.dimensions.values, likely.total
        kept = [self._observed(self._shapes({part: values[part] + 1})) for part in likely.parts]
        if not all(seen.outputs is not None for seen in kept):
            return False
        if self._is_a_cached_mask(likely):
            return True
        broken = (self.dimensions.shapes({total: values[total] + step}) for step in (1, -1))
        return any(self._observed(shapes).outputs is None for shapes in broken)

    def _is_a_cached_mask(self, likely: Sum) -> bool:
        """A mask over what the model joins. Models cut or pad one that does not fit."""
        tracker, total = self.prober.tracker, likely.total
        is_joined = self.dimensions.values[total] in tracker.usual.joined_sizes
        is_a_mask = not self._masks.isdisjoint(self.dimensions.inputs_with(total))
        return is_a_mask and (is_joined or not tracker.paths.shows_its_work)

    def _observed(self, shapes: Shapes | None) -> Observation:
        if shapes is None:
            return Observation(error="the sizes are out of range")
        return self.prober.observe(self.prober.resized(shapes, fresh=False))

    def _breaking_sums(self) -> Iterator[Sample]:
        """Each total is tried alone too. That of a mask over a cache cannot fail."""
        for each in self._sums:
            caveat = (
                f"{each} holds in the example, and the export is wrong where it does not; "
                f"if it always holds, name that axis {each.formula!r}"
            )
            total, records = each.total, self.prober.tracker.records
            for size in (self.dimensions.values[total] + _STEP, self.dimensions.least(total)):
                for sample in itertools.islice(self._samples({total: size}), 1):
                    yield dataclasses.replace(
                        sample, caveat=caveat if self._is_a_cached_mask(each) else ""
                    )
                    if not records[-1].was_compared:
                        return


def _key(shapes: Shapes | None) -> Hashable:
    return None if shapes is None else tuple(shapes.values())


def _equal(first: NamedValues, second: NamedValues) -> bool:
    arrays = ((x, second[name]) for name, x in first.items() if isinstance(x, np.ndarray))
    return all(x.tobytes() == y.tobytes() for x, y in arrays)


def _not_run(name: str, size: int, cause: str) -> str:
    return about("", f"{name}={size}", f" is among the sizes, but {cause}")
