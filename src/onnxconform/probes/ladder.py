"""Larger and larger sizes: run while they are cheap, and beyond that only followed."""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from onnxconform.core.places import Site
from onnxconform.core.sample import Observation, Sample, fork, line_before_the_fork
from onnxconform.graph.dataflow import Dataflow
from onnxconform.probes.dimensions import Values
from onnxconform.probes.sizes import Direction, SizeProbes

# Each is just past a power of two, as the limits in models mostly are.
_LOW_RUNGS = (17, 65)
_RUNGS = (*_LOW_RUNGS, 257, 1025)
_SMALL_SIZES = (2, 3)
_HIGHER_RUNGS = (4097, 16385, 65537)
_FARTHEST = 1 << 18
_MOST_LIMITS = 4
# A larger number stands for "no limit".
_LARGEST_LIMIT = 1 << 24
_LARGEST_GUESS = 1 << 13
_MOST_FORKS = 3
_MOST_ALONE, _TEAMS = 16, 4


class Cost(NamedTuple):
    work: float
    largest: float

    def is_within(self, limit: Cost) -> bool:
        return self.work <= limit.work and self.largest <= limit.largest


# What one run may cost: as a rung, as the declared maximum, and as a size that takes a new path.
_RUNG, _DECLARED, _NEW_PATH = Cost(1 << 25, 1 << 24), Cost(1 << 31, 1 << 26), Cost(1 << 34, 1 << 27)
_RUNG_IN_EXAMPLES = 3


def climb(sizes: SizeProbes) -> Iterator[Sample]:
    tracker = sizes.prober.tracker
    alone = {direction[0] for direction in sizes.larger if len(direction) == 1}
    if not sizes.larger:
        return
    graph = Dataflow(tracker.model)
    numbers, table_lengths = graph.numbers_beside_sizes(), graph.table_lengths()
    rungs = _LOW_RUNGS if tracker.paths.has_unseen_loops else _RUNGS
    climbed: dict[Direction, set[int]] = {}
    for team in _teams(sizes):
        ladder = _Ladder(sizes, team, sizes.larger[team[:1]])
        yield from ladder.small_sizes()
        yield from ladder.rungs(rungs)
        climbed |= {(name,): ladder.taken for name in team}
    for direction, larger in sizes.larger.items():
        ladder = _Ladder(sizes, direction, larger)
        ladder.taken.update(climbed.get(direction, ()))
        if len(direction) > 1 and alone.intersection(direction):
            yield from ladder.rungs(rungs if tracker.usual.reads_sizes else _LOW_RUNGS)
        else:
            yield from ladder.limits()
            yield from ladder.small_sizes()
            yield from ladder.rungs(rungs)
            yield from ladder.guesses(numbers)
            yield from ladder.declared_maximum()
            yield from ladder.beyond()
            yield from ladder.tables(table_lengths)


def _teams(sizes: SizeProbes) -> list[Direction]:
    """Many axes climb together, if the model reads no size. What a team misses, each does alone."""
    tracker = sizes.prober.tracker
    names = [each[0] for each in sizes.larger if len(each) == 1]
    if len(names) <= _MOST_ALONE or tracker.usual.reads_sizes or not tracker.paths.shows_its_work:
        return []
    free = [name for name in names if name not in sizes.dimensions.allowed]
    return [tuple(free[n::_TEAMS]) for n in range(min(_TEAMS, len(free)))]


class _Ladder:
    def __init__(self, sizes: SizeProbes, direction: Direction, larger: Sample) -> None:
        self._sizes = sizes
        self._tracker = tracker = sizes.prober.tracker
        self._direction = direction
        self._start = max(sizes.dimensions.values[name] for name in direction)
        self._most = min(map(sizes.dimensions.most, direction))
        self._top = self._start
        """The largest size that has been run."""
        self.taken: set[int] = set()
        self._others: Values = {}
        """Where the other names are not as in the example."""
        self._has_ended = False
        """Whether the reference has refused to go further."""
        self._costs = {sizes.elements_at({}) or 0: tracker.usual}
        self._note_cost(larger)
        work, largest = tracker.usual.work, tracker.usual.largest
        self._allowance = Cost(
            max(_RUNG.work, _RUNG_IN_EXAMPLES * work),
            max(_RUNG.largest, _RUNG_IN_EXAMPLES * largest),
        )

    def limits(self) -> Iterator[Sample]:
        """At and just past each number that the model compares the size with."""
        name, found = self._direction[0], dict[int, Site]()
        for (tested, limit), site in self._tracker.usual.size_limits.items():
            if limit != tested and 1 < limit <= _LARGEST_LIMIT:
                found |= dict.fromkeys(self._sizes.dimensions.values_at(name, tested, limit), site)
        for size, site in sorted(found.items())[-_MOST_LIMITS:]:
            yield from self._at_any_rate(size + 1, _NEW_PATH, site)
            if self._expected_cost(size).is_within(self._allowance):
                yield from self._run(size)

    def small_sizes(self) -> Iterator[Sample]:
        """Those below a kernel, a window or a shift, where 1 alone may come out right by luck."""
        if self._tracker.usual.work <= _RUNG.work:
            for size in (size for size in _SMALL_SIZES if size < self._start):
                yield from self._run(size)

    def rungs(self, rungs: tuple[int, ...]) -> Iterator[Sample]:
        for rung in (rung for rung in rungs if self._start + 3 < rung <= self._most):
            if not self._expected_cost(rung).is_within(self._allowance):
                return
            # A model may need a multiple of its strides, or end at a power of two.
            multiple = math.ceil(rung / max(self._start, 1)) * self._start
            yield from self._run(rung, multiple, rung - 1, rung // 2)
            if self._top < rung - 1:
                self._has_ended = True
                return

    def guesses(self, in_the_graph: Collection[int]) -> Iterator[Sample]:
        """A size may be computed with, or lose its identity in `len`, before it is compared."""
        written = sorted(self._tracker.usual.numbers_beside_sizes)[-_MOST_LIMITS:]
        unreached = sorted(n for n in in_the_graph if self._top <= n < _LARGEST_GUESS)
        for number in (*written, *unreached[-_MOST_LIMITS:]):
            for size in (number, number + 1):
                if self._expected_cost(size).is_within(self._allowance) and size <= _LARGEST_GUESS:
                    yield from self._run(size)

    def tables(self, in_the_graph: Collection[int]) -> Iterator[Sample]:
        """Up to the end of each of the reference's tables of positions, and past the graph's."""
        dimensions, name = self._sizes.dimensions, self._direction[0]
        tables = self._tracker.usual.tables
        wanted = {length + 1 for length in in_the_graph if all(length != n for _, n in tables)}
        for read, length in tables:
            ends = [length] if read is None else list(dimensions.values_at(name, read, length))
            wanted.update(ends, (end + 1 for end in ends))
        # A long sequence costs less in a small batch.
        small = {n: dimensions.least(n) for n in self._sizes.free_names if n not in self._direction}
        for size in sorted(n for n in wanted if self._top < n <= _FARTHEST)[:_MOST_LIMITS]:
            for others in (small, {}) if small else ({},):
                self._others = others
                yield from self._at_any_rate(size, _DECLARED)
                if self._top >= size:
                    break
        self._others = {}

    def declared_maximum(self) -> Iterator[Sample]:
        farthest = _RUNGS[-1] if self._tracker.paths.has_unseen_loops else _FARTHEST
        if self._top < self._most <= farthest:
            yield from self._at_any_rate(int(self._most), _DECLARED)

    def beyond(self) -> Iterator[Sample]:
        """Only Python code that reads a size can take another path at a larger one."""
        usual, top = self._tracker.usual, self._costs[max(self._costs)]
        loops_over_it = len(top.path) > 2 * len(usual.path)
        if self._has_ended or self._top >= self._most or not usual.reads_sizes or loops_over_it:
            return
        size = self._top
        for _ in range(_MOST_FORKS):
            below = self._outline(size)
            if not (size := self._next_fork(size, below)):
                if (below.is_cut_short or below.error) and self._tracker.paths.shows_its_work:
                    yield from self._higher_rungs()
                return
            site = line_before_the_fork(self._outline(size - 1, True), self._outline(size, True))
            yield from self._at_any_rate(size, _NEW_PATH, site)

    def _next_fork(self, size: int, below: Observation) -> int:
        """The first larger size that takes another path, or 0."""

        def differs(seen: Observation) -> bool:
            is_whole = not (seen.is_cut_short or below.is_cut_short or below.error)
            return fork(below, seen) is not None or (is_whole and seen.path != below.path)

        far = int(min(self._most, _FARTHEST))
        while far > size:
            seen = self._outline(far)
            if not seen.error and differs(seen):
                between = range(size + 1, far)
                same = bisect.bisect(between, False, key=lambda n: differs(self._outline(n)))
                return size + 1 + same
            if len(seen.path) >= len(below.path) and (not seen.error or below.error):
                break
            far //= 2
        return 0

    def _higher_rungs(self) -> Iterator[Sample]:
        """For a model that cannot be followed without computing."""
        for rung in (rung for rung in _HIGHER_RUNGS if self._top < rung <= self._most):
            if not self._expected_cost(rung).is_within(self._allowance):
                return
            yield from filter(self._tracker.decisions.is_new, self._run(rung))

    def _at_any_rate(self, size: int, limit: Cost, site: Site | None = None) -> Iterator[Sample]:
        """Run it if it is within the limit; else the decision at `site` stays untested."""
        if (elements := self._sizes.elements_at(self._at(size))) is None:
            return
        cost = self._expected_cost(size)
        if not cost.is_within(self._allowance):
            if (seen := self._outline(size)).error:
                return
            if seen.path and not seen.is_cut_short:
                cost = Cost(seen.work, max(seen.largest, elements))
        if cost.is_within(limit):
            yield from self._run(size)
        elif site:
            reason = f"{' and '.join(self._direction)}={size} is too large to run, but changes"
            self._tracker.decisions.record_out_of_reach(site, reason)

    def _run(self, *sizes: int) -> Iterator[Sample]:
        """The first of them that the reference takes."""
        for size in sizes:
            was_taken = size in self.taken or self._sizes.has_run(self._at(size))
            for sample in () if was_taken else self._sizes.first_accepted([self._at(size)]):
                was_taken = True
                self._note_cost(sample)
                yield sample
            if was_taken:
                self._top = max(self._top, size)
                self.taken.add(size)
                return

    def _at(self, size: int) -> Values:
        return {**self._others, **dict.fromkeys(self._direction, size)}

    def _outline(self, size: int, lines: bool = False) -> Observation:
        return self._sizes.outline(self._at(size), lines=lines)

    def _note_cost(self, sample: Sample) -> None:
        if sample.observation:
            count = sum(
                x.size for name, x in sample.inputs.items() if name in self._sizes.prober.roles
            )
            self._costs[count] = sample.observation

    def _expected_cost(self, size: int) -> Cost:
        """From the two largest runs so far, as if it grew with the square of the input."""
        count = self._sizes.elements_at(self._at(size)) or 0
        counts = [0, *sorted(self._costs)][-2:]
        before, last = (self._costs.get(n, Observation()) for n in counts)
        steps = max(count**2 - counts[1] ** 2, 0) / max(counts[1] ** 2 - counts[0] ** 2, 1)
        return Cost(
            last.work + steps * max(last.work - before.work, 0),
            max(count, last.largest + steps * max(last.largest - before.largest, 0)),
        )
