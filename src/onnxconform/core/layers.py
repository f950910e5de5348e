"""A ranking of a model's layers by the error that each one adds."""

from __future__ import annotations

from typing import NamedTuple


class LayerError(NamedTuple):
    """How far a layer's result in the graph is from the reference's, on the same input."""

    layer: str
    sqnr_db: float
    max_abs: float
    node: str
    """The graph's node that gives the result."""
