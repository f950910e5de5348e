"""Running a bundle or any other ONNX test data, which needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnxconform.backends.interface import BUILT_IN, Backend
from onnxconform.backends.request import ProviderSpec
from onnxconform.bundles.scripts import BEFORE_PASSES, SECONDS_FOR_A_HANG
from onnxconform.bundles.writing import SCRIPT_FILE
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result
from onnxconform.core.target import FLOAT32, require_precision
from onnxconform.core.verdicts import Verdict
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.testdata.folders import read_meta, reading_meta
from onnxconform.testdata.layout import MODEL_FILE
from onnxconform.testdata.stored import stored_check
from onnxconform.verifier.check import Check
from onnxconform.verifier.source import Pass
from onnxconform.verifier.workspace import Workspace

_IN_THIS_PROCESS = RunPolicy(diagnose=False, debugging=True)


def replay(
    folder: Path,
    backend_name: str | None,
    providers: ProviderSpec,
    passes: Sequence[str] = (),
    *,
    optimize: bool = True,
    policy: RunPolicy = _IN_THIS_PROCESS,
) -> Result:
    """By default on the backend and providers that the bundle names, if those are built in."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    meta = read_meta(folder)
    if meta and not (folder / MODEL_FILE).exists():
        raise UsageError(f"{folder} holds no model: the verdict was {meta['verdict']}")
    if meta.get("is_assertion"):
        raise UsageError(f"an assertion of the test failed here; run {folder / SCRIPT_FILE}")
    with reading_meta(folder):
        precision = require_precision(meta.get("precision", FLOAT32))
        backend = dataclasses.replace(_backend(meta, backend_name, providers), precision=precision)
    notes = [f"on {backend.name}"]
    if precision != FLOAT32:
        notes.append(f"judged as computing in {precision}")
    if meta.get("blame"):
        notes.append(f"recorded as {meta['verdict']} (blame: {meta['blame']})")
    if (folder / BEFORE_PASSES).is_dir():
        if passes:
            folder /= BEFORE_PASSES
        else:
            notes.append("no pass was run again; to try yours, name it with --pass")
    resolved = list(map(Pass.resolve, passes))
    task = Task(
        partial(_build, folder, meta, resolved, backend if optimize else backend.unoptimized)
    )
    if meta.get("verdict") == Verdict.TIMEOUT and policy.timeout is None:
        policy = dataclasses.replace(policy, timeout=SECONDS_FOR_A_HANG)
    return run_task(task, policy).noting(*notes)


def _build(
    folder: Path, meta: dict[str, Any], passes: Sequence[Pass], backend: Backend, _: Workspace
) -> Check:
    return stored_check(folder, meta, passes, backend)


def _backend(meta: dict[str, Any], name: str | None, providers: ProviderSpec) -> Backend:
    target = meta.get("target", {})
    recorded = target.get("backend")
    if name is None and recorded in BUILT_IN:
        return Backend.resolve(recorded, providers or target.get("providers"))
    # A bundle may come from a stranger, so no code is imported on its word.
    if name is None and recorded and meta.get("blame"):
        raise UsageError(f"this failed on the backend {recorded!r}; name one with --backend")
    return Backend.resolve(name or "onnxruntime", providers)
