"""How a mismatch is wrong, in a few numbers that rounding on another processor does not change."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_SKETCH_TOLERANCE = 0.01
# A fault may magnify rounding, which differs between processors.
_NOISY_SHARE_OF_AN_ERROR = 0.03
_ROUNDING = 1e-3
_MOST_GROWTH = 3
_MOST_GROWTH_ON_OTHER_DATA = 10


class Fingerprint(NamedTuple):
    got: str
    """The outputs that differ, each with the dtype and the shape that the backend gave."""
    error: float
    """The largest among them, relative to the right values. Infinite if a NaN is out of place."""
    sketch: tuple[float, ...]
    """Of the backend's values."""
    data: tuple[float, ...]
    """A sketch of the example, which tells whether a test has drawn the same data again."""

    def departure_from(self, known: Fingerprint) -> str:
        """In words, how this is wrong in another way. Empty if it is not."""
        is_comparable = _are_close(self.data, known.data)
        if is_comparable and self.got != known.got:
            return f"the wrong outputs were {known.got}, and are now {self.got}"
        growth = _MOST_GROWTH if is_comparable else _MOST_GROWTH_ON_OTHER_DATA
        if self.error > growth * max(known.error, _ROUNDING):
            return f"the relative error has grown from {known.error:g} to {self.error:g}"
        noise = _NOISY_SHARE_OF_AN_ERROR * min(known.error, 1)
        if is_comparable and not _are_close(self.sketch, known.sketch, noise):
            return "the wrong values are not those that were recorded"
        return ""

    def to_json(self) -> dict[str, Any]:
        error = self.error if math.isfinite(self.error) else "inf"
        return {"got": self.got, "error": error, "sketch": [*self.sketch], "data": [*self.data]}

    @classmethod
    def from_json(cls, written: Mapping[str, Any]) -> Fingerprint:
        sketch, data = (tuple(map(float, written[key])) for key in ("sketch", "data"))
        return cls(str(written["got"]), float(written["error"]), sketch, data)


def _are_close(first: Sequence[float], second: Sequence[float], noise: float = 0) -> bool:
    pairs = zip(first, second, strict=False)
    return all(abs(a - b) <= _SKETCH_TOLERANCE + noise for a, b in pairs)
