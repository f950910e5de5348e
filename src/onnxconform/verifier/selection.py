"""Which of a reference's outputs a graph is held to, and in what order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxconform.core.compare import Output


@dataclass(frozen=True)
class OutputSelection:
    order: Sequence[int | str] | None = None
    """For each of the graph's, its position in the reference, or its name if that has none."""
    ignored: Collection[int] = ()
    """Among the graph's, the positions of those that are not compared."""

    def __call__(self, outputs: Sequence[Output]) -> list[Output]:
        if self.order is not None:
            outputs = [outputs[x] if isinstance(x, int) else stand_in(x) for x in self.order]
        return [
            replace(output, is_compared=False) if position in self.ignored else output
            for position, output in enumerate(outputs)
        ]


def stand_in(name: str) -> Output:
    """It holds the place of an output that only the graph has."""
    return Output(name, np.empty(0, np.float32), is_compared=False)
