"""Sets of targets in the form in which a baseline writes them: some values for each field."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onnxconform.core.target import NO_OPSET, Target, format_opsets

# The key of an entry that selects by each field of a target.
TARGET_KEYS = {
    "exporter": "exporter",
    "passes": "passes",
    "opset": "opsets",
    "initializers": "initializers",
    "backend": "backend",
    "provider": "provider",
}
Box = dict[str, frozenset[Any]]
"""Every combination of these values of a target's fields."""
USUAL_TARGETS: Box = {
    name: frozenset([value]) for name, value in vars(Target("", NO_OPSET)).items()
}
"""What a fingerprint leaves unsaid."""


def holds(box: Box, target: Target) -> bool:
    return all(getattr(target, name) in values for name, values in box.items())


def targets_in(box: Mapping[str, Collection[Any]]) -> set[Target]:
    return {Target(**dict(zip(box, row, strict=True))) for row in itertools.product(*box.values())}


def boxes_of(targets: Iterable[Target]) -> list[Box]:
    """Few boxes that hold exactly these targets: merged along one field after another."""
    boxes = [{name: frozenset([getattr(t, name)]) for name in TARGET_KEYS} for t in sorted(targets)]
    for along in ("opset", "initializers", "provider", "backend", "exporter"):
        merged: dict[tuple[Any, ...], Box] = {}
        for box in boxes:
            rest = tuple(values for name, values in box.items() if name != along)
            merged.setdefault(rest, box)[along] |= box[along]
        boxes = list(merged.values())
    return boxes


def spelt(name: str, values: frozenset[Any]) -> Any:
    if name == "opset":
        return format_opsets(values - {NO_OPSET})
    if name == "passes":
        [passes] = values
        return list(passes)
    return min(values) if len(values) == 1 else sorted(values)
