"""Handing tests to xdist's workers so that one export serves all the backends of a case."""

from __future__ import annotations

import re

from xdist.scheduler import LoadScopeScheduling

# In a target's label, the backend and the provider each follow an @.
_WHERE_IT_RUNS = re.compile(r"(-opset\d+(?:-inputs)?)(?:@[\w.:/]+)+")


class ByExport(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        return _WHERE_IT_RUNS.sub(r"\1", nodeid)
