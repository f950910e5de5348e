"""Running a corpus, in whose matrix what is stored takes the place of exporting."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnxconform.bundles.writing import Bundler
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.result import Result
from onnxconform.core.target import format_opsets
from onnxconform.corpus.reading import Corpus
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.exporters.interface import NoExporter
from onnxconform.options.matrix import ALL, Cell, Matrix
from onnxconform.options.parsed import Options
from onnxconform.testdata.folders import StoredCase, read_meta, require_unchanged
from onnxconform.testdata.stored import stored_check
from onnxconform.verifier.check import Check
from onnxconform.verifier.onnx_reference import StoredWithItsGraph
from onnxconform.verifier.references import Stored
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class CorpusMatrix(Matrix):
    """Exporters, opsets and initializer styles choose among the stored cases; by default all."""

    corpus: Corpus
    exporters: tuple[Any, ...] = ()
    initializers: tuple[str, ...] = ()

    @classmethod
    def of(cls, corpus: Corpus, values: Mapping[str, Any]) -> CorpusMatrix:
        return cls(corpus=corpus, **cls.chosen_by(values))

    @property
    def shares_exports(self) -> bool:
        return False

    @property
    def stored(self) -> list[StoredCase]:
        return [case for case in self.corpus.cases if self._is_chosen(case)]

    def cells(self) -> list[Cell]:
        pass_names, runs_on, exporter = self._pass_names(), self._runs_on(), NoExporter()
        cells = []
        for case in self.stored:
            passes = (*case.target.passes, *pass_names)
            for backend, provider, options in runs_on:
                target = dataclasses.replace(
                    case.target, passes=passes, backend=backend, provider=provider
                )
                cells.append(Cell(target, exporter, options | {"passes": self.passes}, case))
        return cells

    def require_opsets(self) -> None:
        exporters = sorted({case.target.exporter for case in self.corpus.cases})
        for name in self.exporters:
            if name not in exporters:
                raise unknown_name("exporter of this corpus:", name, exporters)
        if not self.stored:
            held = ", ".join(sorted({str(case.target) for case in self.corpus.cases}))
            raise UsageError(f"the options leave no case of {self.corpus.root}, which has {held}")

    def _exports_described(self) -> list[str]:
        opsets: dict[str, set[int]] = {}
        for case in self.stored:
            opsets.setdefault(case.target.exporter, set()).add(case.target.opset)
        held = "; ".join(f"{name} at opset {format_opsets(own)}" for name, own in opsets.items())
        return [f"{len(self.stored):,} cases from {self.corpus.root}: {held}"]

    def _is_chosen(self, case: StoredCase) -> bool:
        target = case.target
        # As in a live run, single nodes belong to every exporter.
        exporters = (*self.exporters, NoExporter.name)
        return (
            (not self.exporters or target.exporter in exporters)
            and (self.opsets in (None, ALL) or target.opset in self._asked())
            and (not self.initializers or target.initializers in self.initializers)
        )


def stored_task(folder: Path, options: Options) -> Task:
    return Task(
        partial(_build, folder, options),
        judge=partial(_judge, folder),
        requirements=options.requirements,
        leave_bundle=Bundler.for_a_graph(options),
    )


def _build(folder: Path, options: Options, workspace: Workspace) -> Check:
    passes, backend = options.resolved_passes(), options.resolved_backend()
    check = stored_check(folder, read_meta(folder), passes, backend)
    assert isinstance(check.source, OnnxFile)
    assert isinstance(check.reference, Stored)
    stored, model, traced_on = check.reference, check.source.model, backend if passes else None
    reference = StoredWithItsGraph(
        stored.samples, model, traced_on, workspace.scratch, check.contract, traits=stored.traits
    )
    return check.but(reference=reference)


def _judge(folder: Path, check: Check, policy: RunPolicy, workspace: Workspace) -> Result:
    """Nobody is blamed for a file that has gone bad. Only a failure is worth its digests."""
    result, _ = run_check(check, policy, workspace)
    if not result.ok and "corpus" in (meta := read_meta(folder)):
        require_unchanged(folder, meta)
    return result
