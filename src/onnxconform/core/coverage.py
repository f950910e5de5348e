"""What a check tried, and so what its pass covers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Coverage:
    inputs: int = 0
    """How many inputs were compared, the example included."""
    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By the name of each dynamic axis, the sizes that were compared, in ascending order."""
    untested: tuple[str, ...] = ()
    """The decisions that no input changed, each as its file, line number and source line."""
    dropped: int = 0
    """How many probes were no fair test, as when the reference rejected them."""
    rounded: int = 0
    """How many inputs had values that miss the tolerance by rounding alone."""
    worst_error: float = 0.0
    """The largest absolute difference in a floating-point output, on any of the inputs."""
    undefined: int = 0
    """How many inputs differed in elements for which the reference defines no value."""

    def __str__(self) -> str:
        tried = [_count(self.inputs, "input") + " compared"]
        tried += [f"{name} {_span(sizes)}" for name, sizes in self.sizes.items()]
        if self.dropped:
            tried.append(_count(self.dropped, "probe") + " dropped")
        if self.untested:
            tried.append(_count(len(self.untested), "decision") + " untested")
        errors = [f"worst error {self.worst_error:.2g}"]
        if self.rounded:
            errors.append(f"{_count(self.rounded, 'input')} out of tolerance by rounding alone")
        if self.undefined:
            errors.append(f"{_count(self.undefined, 'input')} with undefined elements left out")
        return f"{', '.join(tried)}; {', '.join(errors)}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _span(sizes: tuple[int, ...]) -> str:
    return f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else f"only {sizes[0]}"
