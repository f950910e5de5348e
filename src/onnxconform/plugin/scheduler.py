"""Handing tests to xdist's workers so that the targets of a case can share their work."""

from __future__ import annotations

import re

from xdist.scheduler import LoadScopeScheduling

# In a target's label: the opset, the style, then the backend and the provider after an @ each.
_AFTER_THE_EXPORTER = re.compile(r"-opset\d+(?:-inputs)?(?:@[\w.:/]+)*")


class ByCase(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        return _AFTER_THE_EXPORTER.sub("", nodeid)
