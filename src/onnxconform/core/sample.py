"""One input of a model, with the outputs that are right for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxconform.core.compare import Output

NamedValues = Mapping[str, Any]
"""A value for each input: an array, or a list of arrays for a sequence."""


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    inputs: NamedValues
    expected: Sequence[Output]
    generated: bool = False
