"""Running a bundle or any other ONNX test data, which needs no torch."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxconform.api.given_inputs import read_npz
from onnxconform.backends.interface import BUILT_IN, Backend
from onnxconform.backends.providers import ProviderSpec
from onnxconform.core.accuracy import Accuracy
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Tolerance
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Ready
from onnxconform.graph.testdata import MODEL_FILE, read_test_data
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.results.bundle import MASKS_FILE
from onnxconform.results.folders import META_FILE, read_meta
from onnxconform.verifier.acceptance import Accepting
from onnxconform.verifier.case import Case
from onnxconform.verifier.comparators import Allclose
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.masking import Masking
from onnxconform.verifier.references import Stored
from onnxconform.verifier.source import OnnxFile


def replay(
    folder: Path, backend_name: str | None, providers: ProviderSpec, *, optimize: bool = True
) -> Result:
    """By default on the backend and providers that the bundle names, if those are built in."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    meta = read_meta(folder)
    if meta and not (folder / MODEL_FILE).exists():
        raise UsageError(f"{folder} holds no model: the verdict was {meta['verdict']}")
    model, data_sets = read_test_data(folder)
    if not data_sets:
        raise UsageError(f"{folder} has no test_data_set_0")
    try:
        backend = _backend(meta, backend_name, providers)
        tolerance = Tolerance(**meta.get("tolerance", {})) if meta else _onnx_tolerance(folder)
        samples = [
            Sample(data.name, data.inputs, _described(data.outputs, meta.get("outputs")))
            for data in data_sets
        ]
        notes = [f"on {backend.name}"]
        comparator = _comparator(meta.get("accept", {}), tolerance, notes)
        contract = Contract(
            narrowed=list(meta.get("narrowed", ())),
            may_be_unsorted=bool(meta.get("may_be_unsorted")),
        )
    except (TypeError, AttributeError) as error:
        raise UsageError(f"{folder / META_FILE} is damaged: {error}") from error
    if meta.get("blame"):
        notes.append(f"recorded as {meta['verdict']} (blame: {meta['blame']})")
    case = Case(
        source=OnnxFile(model),
        backend=backend if optimize else backend.unoptimized,
        contract=contract,
        reference=Stored(samples),
        example=samples[0],
        inputs=[Given(samples)],
        comparator=comparator,
        masking=_stored_masks(folder / MASKS_FILE) if meta else None,
        notes=notes,
    )
    return run_task(Ready(case), RunPolicy(diagnose=False, debugging=True))


def _comparator(accept: dict[str, Any], tolerance: Tolerance, notes: list[str]) -> Allclose:
    if "function" in accept.values():
        notes.append("accept was a function, which a bundle cannot hold; the tolerance is used")
    stated = {n: limits for n, limits in accept.items() if limits != "function" and n.isdecimal()}
    criteria = {int(position): Accuracy(**limits) for position, limits in stated.items()}
    return Accepting(tolerance, criteria) if criteria else Allclose(tolerance)


def _stored_masks(file: Path) -> Masking | None:
    if not file.exists():
        return None
    masks = read_npz(file)

    def masked(sample: Sample) -> list[Output]:
        outputs = list(sample.expected)
        for position, output in enumerate(outputs):
            if (mask := masks.get(str(position))) is not None:
                if output.value.shape[: mask.ndim] != mask.shape:
                    raise UsageError(f"{file} is damaged: its mask does not fit {output.path}")
                outputs[position] = dataclasses.replace(output, mask=mask != 0)
        return outputs

    return masked


def _onnx_tolerance(folder: Path) -> Tolerance:
    """ONNX's own test cases state theirs in a file."""
    file = folder / "data.json"
    try:
        stated = json.loads(file.read_bytes()) if file.exists() else {}
        return Tolerance(stated.get("rtol"), stated.get("atol"))
    except (OSError, ValueError, AttributeError) as error:
        raise UsageError(f"cannot read {file}: {error}") from error


def _backend(meta: dict[str, Any], name: str | None, providers: ProviderSpec) -> Backend:
    target = meta.get("target", {})
    recorded = target.get("backend")
    if name is None and recorded in BUILT_IN:
        return Backend.resolve(recorded, providers or target.get("providers"))
    # A bundle may come from a stranger, so no code is imported on its word.
    if name is None and recorded and meta.get("blame"):
        raise UsageError(f"this failed on the backend {recorded!r}; name one with --backend")
    return Backend.resolve(name or "onnxruntime", providers)


def _described(stored: Sequence[Value], descriptions: list[dict[str, Any]] | None) -> list[Output]:
    values = list(flat_arrays(stored))
    if descriptions is None or len(descriptions) != len(values):
        descriptions = [{"path": f"output {number}"} for number in range(len(values))]
    return [Output(value=value, **about) for value, about in zip(values, descriptions, strict=True)]
