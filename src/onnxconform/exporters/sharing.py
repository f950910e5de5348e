"""What the checks of one case keep for each other, when the case is run on several targets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnxconform.exporters.captures import Capture
from onnxconform.pytorch.remembering import RememberedRuns
from onnxconform.verifier.source import Product

# A test may check several models, and what is kept of each holds a copy of its weights.
_MOST_MODELS = 4


class Group(NamedTuple):
    """Checks that come one after another, and may share work where their requests are identical."""

    name: str
    spans_targets: bool = False
    """Whether they may differ in their opset and style of initializers, besides their backend."""


@dataclass
class SharedWork:
    """The work on one request for an export, but for its opset and its style of initializers."""

    capture: Capture | None = None
    runs: RememberedRuns | None = None
    last_export: tuple[object, Product] | None = None
    """Those two settings, and what came of them."""


_group: Group | None = None
_kept: dict[str, SharedWork] = {}


def shared_work(group: Group | None, digest: str | None, *, captures: bool) -> SharedWork | None:
    """The same object for the same digest, until a check of another group, or of none, comes."""
    global _group
    if group != _group:
        _group = group
        _kept.clear()
    if digest is None or (digest not in _kept and len(_kept) >= _MOST_MODELS):
        return None
    new = SharedWork(Capture(), RememberedRuns()) if captures else SharedWork()
    return _kept.setdefault(digest, new)
