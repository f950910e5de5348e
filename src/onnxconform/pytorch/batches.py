"""Reading the caller's data set in the middle of a check."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from onnxconform.pytorch.state import RandomState, preserved_random_state
from onnxconform.pytorch.tree import cloned

_END = object()


def batches_of(source: Iterable[Any], state: RandomState | None) -> Iterator[Any]:
    """With random numbers of its own from `state` on, if each eager run seeds them anew.

    Each is a copy: a loader may reuse its buffers, and a slice would be pickled with all its base.
    """
    if state is None:
        yield from map(cloned, source)
        return
    batches = None
    while True:
        with preserved_random_state():
            state.restore()
            batches = iter(source) if batches is None else batches
            batch = next(batches, _END)
            state = RandomState.current()
        if batch is _END:
            return
        yield cloned(batch)
