"""Setting up `conform` for a test that exports."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from onnxconform.corpus.writing import new_draft
from onnxconform.execution.policy import RunPolicy
from onnxconform.exporters.cache.sharing import SharingGroup
from onnxconform.options.matrix import Cell
from onnxconform.plugin.case_ids import capture_key, case_id, export_key
from onnxconform.plugin.fixture import Conform
from onnxconform.plugin.harvester import Harvester
from onnxconform.plugin.settings import Settings
from onnxconform.pytorch.state.process import preserved_random_state, seed_from


@contextlib.contextmanager
def live_fixture(
    item: pytest.Function, cell: Cell, defaults: Mapping[str, Any], policy: RunPolicy
) -> Iterator[Conform]:
    settings = Settings.of(item.config)
    matrix = settings.matrix.for_class(item.cls)
    narrow = SharingGroup(export_key(item, cell.target)) if matrix.shares_exports else None
    wide = (
        SharingGroup(capture_key(item, cell.target), True) if matrix.shares_captures(cell) else None
    )
    kind = Harvester if settings.corpus_to_write else Conform
    conform = kind(cell.target, defaults, policy, warm=not settings.cold, groups=(narrow, wide))
    with contextlib.ExitStack() as stack:
        if isinstance(conform, Harvester):
            assert settings.corpus_to_write is not None
            conform.draft = stack.enter_context(new_draft(settings.corpus_to_write))
        stack.enter_context(preserved_random_state())
        seed_from(case_id(item, cell))
        yield conform
