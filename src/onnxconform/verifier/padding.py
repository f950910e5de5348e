"""The elements of an output that lie at padded positions, where nobody reads them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from onnxconform.core.compare import Miss, by_output, count_of
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array, Tolerance, largest_magnitude
from onnxconform.verifier.spread import distance


def outside_padding(sample: Sample, misses: Sequence[Miss]) -> list[Miss]:
    kept = []
    for miss in misses:
        shape = sample.expected[miss.output_index].value.shape
        for hidden in sample.padding:
            if (axes := _axes_of(hidden, shape)) and miss.count:
                index = np.unravel_index(miss.where, shape)
                miss = miss.only(~hidden[tuple(index[axis] for axis in axes)])
        kept.append(miss)
    return [miss for miss in kept if miss.count]


def differs_in_padding(sample: Sample, misses: Sequence[Miss]) -> bool:
    """By enough to be worth a note: rounding seldom reaches `rtol` of an output's largest value."""
    large = list(_large(misses, sample)) if sample.padding else []
    return count_of(outside_padding(sample, large)) < count_of(large)


def _large(misses: Sequence[Miss], sample: Sample) -> Iterator[Miss]:
    for index, own in by_output(misses).items():
        expected = sample.expected[index].value
        limit = Tolerance().bounds(expected)[0] * largest_magnitude(expected)
        yield from (miss.only(~(distance(miss.actual, miss.expected) <= limit)) for miss in own)


def _axes_of(mask: Array, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The output's axes that are the mask's: its leading ones, or else the first of those sizes."""
    in_order = itertools.combinations(range(len(shape)), mask.ndim)
    sequence_first = [(1, 0)] * (mask.ndim == 2 <= len(shape))
    fitting = (
        axes
        for axes in itertools.chain(itertools.islice(in_order, 1), sequence_first, in_order)
        if tuple(shape[axis] for axis in axes) == mask.shape
    )
    return next(fitting, None)
