"""A folder of test data as a check: a bundle, a case of a corpus, or anyone else's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxconform.backends.interface import Backend
from onnxconform.comparison.accuracy import AccuracyGate
from onnxconform.comparison.comparators import Allclose, Comparator, ShapesOnly
from onnxconform.comparison.masks import Masking
from onnxconform.core.accuracy import Accuracy
from onnxconform.core.compare import Output
from onnxconform.core.draws import with_offsets
from onnxconform.core.errors import UsageError
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Tolerance
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.testdata.folders import MASKS_FILE, reading_meta
from onnxconform.testdata.layout import read_npz, read_test_data, read_tolerance
from onnxconform.testdata.samples import read_samples, read_traits
from onnxconform.verifier.check import Check
from onnxconform.verifier.contract import contract_from
from onnxconform.verifier.inputs import Given, StoredProbes
from onnxconform.verifier.references import Stored
from onnxconform.verifier.source import OnnxFile, Pass


def stored_check(
    folder: Path, meta: Mapping[str, Any], passes: Sequence[Pass], backend: Backend
) -> Check:
    """`meta` is empty for test data that somebody else wrote."""
    model, data_sets = read_test_data(folder)
    if not data_sets:
        raise UsageError(f"{folder} has no test_data_set_0")
    notes: list[str] = []
    with reading_meta(folder):
        if "samples" in meta:
            samples = read_samples(folder, meta["samples"], data_sets)
        else:
            outputs = meta.get("outputs")
            samples = [Sample(d.name, d.inputs, _described(d.outputs, outputs)) for d in data_sets]
        if "draws" in meta:
            offsets = np.array(meta["draws"], np.int64)
            samples = [
                dataclasses.replace(x, inputs=with_offsets(x.inputs, offsets)) for x in samples
            ]
        tolerance = Tolerance(**meta.get("tolerance", {})) if meta else read_tolerance(folder)
        comparator = _comparator(meta, tolerance, notes)
        contract = contract_from(meta, samples[0])
        reference = Stored(samples, traits=read_traits(meta.get("traits", {})))
    given = [sample for sample in samples if not sample.generated]
    return Check(
        source=OnnxFile(model),
        passes=passes,
        backend=backend,
        contract=contract,
        reference=reference,
        example=samples[0],
        inputs=[Given(given), StoredProbes([sample for sample in samples if sample.generated])],
        comparator=comparator,
        masking=_stored_masks(folder / MASKS_FILE) if meta else None,
        is_straight_line=True,
        notes=notes,
    )


def _comparator(meta: Mapping[str, Any], tolerance: Tolerance, notes: list[str]) -> Comparator:
    if meta.get("is_random"):
        notes.append("the model draws random values, so only dtypes and shapes are compared")
        return ShapesOnly(tolerance)
    if meta.get("postprocess"):
        notes.append("a bundle cannot hold postprocess, so the model's own outputs are compared")
    accept = meta.get("accept", {})
    if "function" in accept.values():
        notes.append("accept was a function, which a bundle cannot hold; the tolerance is used")
    stated = {n: limits for n, limits in accept.items() if limits != "function" and n.isdecimal()}
    criteria = {int(position): Accuracy(**limits) for position, limits in stated.items()}
    return AccuracyGate(tolerance, criteria) if criteria else Allclose(tolerance)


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


def _described(stored: Sequence[Value], descriptions: list[dict[str, Any]] | None) -> list[Output]:
    values = list(flat_arrays(stored))
    if descriptions is None or len(descriptions) != len(values):
        descriptions = [{"path": f"output {number}"} for number in range(len(values))]
    return [Output(value=value, **about) for value, about in zip(values, descriptions, strict=True)]
