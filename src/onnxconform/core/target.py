"""What a case runs against, and the notation for sets of opsets."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from onnxconform.core.errors import UsageError

INITIALIZER_STYLES = ("constants", "inputs")
PRECISIONS = FLOAT32, FLOAT16 = "float32", "float16"
"""What a backend may compute float32 graphs in."""
USUAL_OPSET = 20
NO_OPSET = 0
"""That of a target for files, each of which has its own."""
_OPSET_SPAN = re.compile(r"([0-9]{1,3})(?:\s*-\s*([0-9]{1,3}))?")


@dataclass(frozen=True, order=True)
class Target:
    """One cell of the matrix, by name. With a case id, it is the key of a result."""

    exporter: str
    opset: int
    passes: tuple[str, ...] = ()
    initializers: str = "constants"
    backend: str = "onnxruntime"
    provider: str = "cpu"

    @property
    def at_home(self) -> Target:
        """On onnxruntime's CPU provider, so the same for all that differ only in where they run."""
        return dataclasses.replace(self, backend=Target.backend, provider=Target.provider)

    @property
    def is_for_files(self) -> bool:
        return self.opset == NO_OPSET

    def __str__(self) -> str:
        return self.label(str(self.opset))

    def label(self, opsets: str) -> str:
        """It leaves out the defaults; what follows an @ is not exported."""
        label = "+".join((self.exporter, *self.passes))
        if opsets != str(NO_OPSET):
            label += f"-opset{opsets}"
        if self.initializers != Target.initializers:
            label += f"-{self.initializers}"
        if self.backend != Target.backend:
            label += f"@{self.backend}"
        if self.provider != Target.provider:
            label += f"@{self.provider}"
        return label


def require_precision(name: str) -> str:
    if name not in PRECISIONS:
        raise UsageError(f"unknown precision {name!r}; it is {' or '.join(PRECISIONS)}")
    return name


def parse_opsets(text: str) -> tuple[int, ...]:
    """Read `9,11,17-20`."""
    opsets: set[int] = set()
    for part in text.split(","):
        span = _OPSET_SPAN.fullmatch(part.strip())
        if span is None:
            raise UsageError(f"unknown opset {part.strip()!r}; write 17, 9,11,17-20 or all")
        first, last = int(span[1]), int(span[2] or span[1])
        if first > last:
            raise UsageError(f"opsets {span[0]} run backwards; did you mean {last}-{first}?")
        opsets.update(range(first, last + 1))
    return tuple(sorted(opsets))


def format_opsets(opsets: Iterable[int]) -> str:
    """The inverse of `parse_opsets`."""
    spans = []
    for _, run in groupby(enumerate(sorted(set(opsets))), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (opset for _, opset in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)
