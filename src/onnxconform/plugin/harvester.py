"""The `conform` fixture while a corpus is written: it keeps a test's check as a stored case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError
from onnxconform.core.packages import EXPORTING, installed
from onnxconform.core.result import Result
from onnxconform.core.verdicts import RUNTIME_BLAMES
from onnxconform.corpus import writing
from onnxconform.corpus.harvest import harvesting
from onnxconform.execution.task import Task
from onnxconform.exporters.interface import packages_of
from onnxconform.options.keywords import CheckOptions
from onnxconform.options.matrix import Cell
from onnxconform.options.parsed import Options
from onnxconform.plugin.check_runner import CheckRunner
from onnxconform.results.records import Record
from onnxconform.testdata.folders import META_FILE, StoredCase

# With one of these, a check is not on the test's target, or is not judged element by element.
_NOT_STORABLE = {"passes", "backend", "providers", "exporter", "opset_version", "accept", "where"}
_NOT_STORABLE |= {"precision"}


class Harvester(CheckRunner):
    draft: Path
    _is_one_comparison = True
    """Otherwise a stored case could pass where the test fails."""

    def run(
        self,
        task_for: Callable[[Options], Task],
        given: Mapping[str, Any],
        allowed: Any = CheckOptions,
    ) -> Result:
        __tracebackhide__ = True

        def harvest_for(options: Options) -> Task:
            task = task_for(options)
            if task.is_plain and not self.results and _NOT_STORABLE.isdisjoint(given):
                return harvesting(task, self.draft)
            self._rule_out()
            return task

        return super().run(harvest_for, given, allowed)

    def store(self, record: Record, cell: Cell) -> dict[str, str]:
        if reason := self._why_left_out(record):
            return {"left_out": reason}
        target, root = record.target.at_home, self.draft.parents[1]
        after = Options({"passes": cell.options["passes"]})
        versions = installed(*EXPORTING, *packages_of(cell.exporter), *after.packages)
        folder = writing.folder_for(root, record.case, target)
        case = StoredCase(record.case, target, folder, record.operators, cell.family, versions)
        try:
            writing.add(self.draft, case)
        except (UsageError, OSError) as error:
            return {"problem": str(error)}
        return {"left_out": ""}

    def _why_left_out(self, record: Record) -> str:
        """Empty if the draft is a whole case."""
        if record.target.is_for_files:
            return "the test exports nothing"
        if record.failed and record.blame not in RUNTIME_BLAMES:
            return "the export fails"
        if not self._is_one_comparison or not self.results or record.failed == self.results[0].ok:
            return "the test does more than compare outputs"
        if (self.draft / META_FILE).exists():
            return ""
        if not record.failed:
            return "it takes eager to judge every input, for rounding or ties"
        return "the backend fails, and no other runtime shows that the export is right"

    def _rule_out(self) -> None:
        self._is_one_comparison = False
