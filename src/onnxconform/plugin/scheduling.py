"""Handing tests to xdist's workers so that the targets of a case can share their work."""

from __future__ import annotations

import re

from xdist.scheduler import LoadScopeScheduling

# In a target's label, the backend and the provider each follow an @.
_AFTER_THE_EXPORTER = re.compile(r"-opset\d+(?:-inputs)?(?:@[\w.:/]+)*")


class ByExport(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        return _AFTER_THE_EXPORTER.sub("", nodeid)
