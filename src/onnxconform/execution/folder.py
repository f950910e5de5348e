"""A model that is several graphs, each with a check of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx

from onnxconform.core.errors import UsageError
from onnxconform.core.result import Coverage, Result, Tested, about, joined
from onnxconform.core.tolerance import Array
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.task import RunPolicy, changed
from onnxconform.verifier.check import Alteration, Check
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Activity, Progress, Workspace


@dataclass(frozen=True)
class Folder:
    checks: Mapping[str, Callable[[Workspace], Check]]
    """By the name of the file, each after those that feed it. One at a time is in memory."""
    fed_by: Callable[[Check, Mapping[str, Array]], Check | None]
    """A check on the outputs of earlier graphs, where it otherwise has the reference's."""
    notes: Sequence[str] = ()
    names_its_files: bool = True

    def altered(self, change: Alteration) -> Folder:
        checks = {name: partial(changed, build, change) for name, build in self.checks.items()}
        return replace(self, checks=checks)


def run_folder(folder: Folder, policy: RunPolicy, workspace: Workspace) -> Result:
    """It ends with the first graph that fails."""
    results: dict[str, Result] = {}
    outputs: dict[str, Mapping[str, Array]] = {}
    for name in folder.checks:
        results[name], outputs[name] = _run_file(folder, name, outputs, policy, workspace)
        if not results[name].ok:
            break
    return _together(results).noting(*folder.notes)


def _run_file(
    folder: Folder,
    name: str,
    earlier: Mapping[str, Mapping[str, Array]],
    policy: RunPolicy,
    workspace: Workspace,
) -> tuple[Result, Mapping[str, Array]]:
    """On the reference's inputs, so that a fault is in this file and no other.

    The losses that `accept` allows add up, so such a graph is then run after the earlier ones too.
    """
    line = f"the file was {name}" if folder.names_its_files else ""
    workspace = replace(workspace, report=partial(_report, workspace, name, line))
    check = folder.checks[name](workspace)
    result, outcome = run_check(check, policy, workspace)
    sources = [file for file, outputs in earlier.items() if folder.fed_by(check, outputs)]
    if result.ok and check.comparator.criteria and sources and outcome.model:
        handed = {key: x for file in sources for key, x in earlier[file].items()}
        fed = folder.fed_by(outcome.check, handed)
        assert fed is not None
        fed = fed.but(source=OnnxFile(outcome.model), passes=())
        alone, (result, outcome) = (
            result,
            run_check(fed, replace(policy, diagnose=False), workspace),
        )
        result = replace(result, coverage=alone.coverage).noting(*alone.notes)
        line = (
            f"the file was {sources[-1]}: {name} passes on eager's values, but not on its outputs"
        )
    names = [value.name for value in outcome.model.proto.graph.output] if outcome.model else []
    return _with_line(result, line), dict(zip(names, result.outputs, strict=False))


def _report(workspace: Workspace, name: str, line: str, progress: Progress) -> None:
    """What is told of a crash names the file too."""
    if isinstance(progress, Activity) and line:
        progress = replace(progress, name=f"{progress.name} ({name})")
    workspace.report(_with_line(progress, line) if isinstance(progress, Result) else progress)


def _with_line(result: Result, line: str) -> Result:
    if result.ok or not line:
        return result
    whole = result.whole_message and f"{result.whole_message}\n{line}"
    return replace(result, message=f"{result.message}\n{line}", whole_message=whole)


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
