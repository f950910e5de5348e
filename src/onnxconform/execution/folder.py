"""A model that is several graphs, each with a check of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx

from onnxconform.core.errors import UsageError
from onnxconform.core.result import Coverage, Result, Tested, about, joined
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.task import RunPolicy, changed
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays
from onnxconform.verifier.check import Alteration, Check
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Activity, Progress, Workspace

Outputs = Mapping[str, Mapping[str, Array]]
"""Of one graph: by the label of each given input, and by name."""


@dataclass(frozen=True)
class Folder:
    checks: Mapping[str, Callable[[Workspace], Check]]
    """By the name of the file, each after those that feed it. One at a time is in memory."""
    fed_by: Callable[[Check, Sequence[Outputs]], Check | None]
    """A check on the outputs of earlier graphs, where it otherwise has the reference's."""
    notes: Sequence[str] = ()
    names_its_files: bool = True

    def altered(self, change: Alteration) -> Folder:
        checks = {name: partial(changed, build, change) for name, build in self.checks.items()}
        return replace(self, checks=checks)


def run_folder(folder: Folder, policy: RunPolicy, workspace: Workspace) -> Result:
    """It ends with the first graph that fails."""
    results: dict[str, Result] = {}
    outputs: dict[str, Outputs] = {}
    for name in folder.checks:
        results[name], outputs[name] = _run_file(folder, name, outputs, policy, workspace)
        if not results[name].ok:
            break
    return _together(results).noting(*folder.notes)


def _run_file(
    folder: Folder,
    name: str,
    earlier: Mapping[str, Outputs],
    policy: RunPolicy,
    workspace: Workspace,
) -> tuple[Result, Outputs]:
    """On the reference's inputs, so that a fault is in this file and no other.

    Losses add up where they are allowed, so such a graph is then run after the earlier ones too.
    """
    shown = name if folder.names_its_files else ""
    workspace = replace(workspace, report=partial(_report, workspace, shown))
    check = folder.checks[name](workspace).but(file_name=shown)
    result, outcome = run_check(check, policy, workspace)
    is_lenient = check.comparator.criteria or check.postprocess
    if not (result.ok and outcome.model and is_lenient):
        return result, {}
    check = outcome.check.but(source=OnnxFile(outcome.model), passes=())
    if fed := folder.fed_by(check, list(earlier.values())):
        *_, source = (file for file, outputs in earlier.items() if folder.fed_by(check, [outputs]))
        blamed = f"{source}: {name} passes on eager's values, but not on its outputs"
        check = fed.but(file_name=blamed)
        after, _ = run_check(check, replace(policy, diagnose=False), workspace)
        result = replace(after, coverage=result.coverage, advice=()).noting(*result.notes)
    feeds_another = result.ok and len(earlier) + 1 < len(folder.checks)
    return result, _outputs_of(check, outcome.model) if feeds_another else {}


def _outputs_of(check: Check, model: StoredModel) -> Outputs:
    session, names = check.backend.load(model), [value.name for value in model.proto.graph.output]

    def run(sample: Sample) -> dict[str, Array]:
        outputs = session.outputs(check.contract.feeds(model.proto, sample.inputs))
        return dict(zip(names, flat_arrays(outputs), strict=True))

    return {x.label: run(x) for each in check.inputs if isinstance(each, Given) for x in each.given}


def _report(workspace: Workspace, file_name: str, progress: Progress) -> None:
    """What is told of a crash names the file too."""
    if isinstance(progress, Activity) and file_name:
        progress = replace(progress, name=f"{progress.name} ({file_name})")
    workspace.report(progress)


def _together(results: Mapping[str, Result]) -> Result:
    """The last one's verdict and metrics."""
    *_, last = results.values()
    notes = (
        about("", name, f": {note}") if len(results) > 1 else note
        for name, result in results.items()
        for note in result.notes
    )
    models = {name: result.tested for name, result in results.items() if result.tested}
    return replace(
        last,
        notes=joined(notes),
        coverage=Coverage.of_all([result.coverage for result in results.values()]),
        tested=_TestedFolder(models) if last.tested else None,
    )


@dataclass(frozen=True)
class _TestedFolder:
    models: Mapping[str, Tested]

    @property
    def whole(self) -> onnx.ModelProto:
        *_, last = self.models.values()
        return last.whole

    def save(self, path: Path) -> None:
        is_a_file = path.suffix.lower() == ".onnx" and not path.is_dir()
        if is_a_file and len(self.models) > 1:
            raise UsageError(f"cannot save {len(self.models)} graphs as {path}; name a folder")
        for name, model in self.models.items():
            model.save(path if is_a_file else path / name)

    def move_out_of(self, scratch: Path) -> None:
        for model in self.models.values():
            model.move_out_of(scratch)
