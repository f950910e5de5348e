"""Writing down a check whose export is right, with all that it tried, as a case of a corpus."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from onnxconform.backends.interface import Backend, Session
from onnxconform.comparison.allowances.ties import ORDERS
from onnxconform.core.compare import agree, compare, in_expected_form
from onnxconform.core.errors import NO_SPACE, DiskFull, UsageError
from onnxconform.core.failure import Failure
from onnxconform.core.result import Result
from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import RUNTIME_BLAMES, Verdict
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays, grouped_like
from onnxconform.testdata.folders import write_meta
from onnxconform.testdata.layout import (
    DataSet,
    as_the_graph_gives,
    write_test_data,
    write_tolerance,
)
from onnxconform.testdata.samples import is_for_any_runner, traits_of, write_samples
from onnxconform.verifier.check import Check
from onnxconform.verifier.coverage import CoverageTracker
from onnxconform.verifier.inputs import Inputs
from onnxconform.verifier.references import Reference
from onnxconform.verifier.verification import Verification
from onnxconform.verifier.workspace import Workspace

_LEFT_OPEN = "PyTorch leaves the result of a probe open, so a difference does not count"


def harvesting(task: Task, folder: Path) -> Task:
    """The folder is empty. It gets a `meta.json` only if the case is whole."""
    return dataclasses.replace(task, judge=partial(_harvest, folder))


def _harvest(folder: Path, check: Check, policy: RunPolicy, workspace: Workspace) -> Result:
    result, outcome = run_check(check, policy, workspace)
    if len(outcome.models) <= len(check.passes):  # No pass is tried on an unusable export.
        return result
    workspace.report(result)  # The verdict stands, whatever a witness does.
    model, quietly = outcome.models[-1], dataclasses.replace(workspace, wants_reproducer=False)
    for witness in _witnesses(result, check.backend):
        # Whoever runs the case has only the graph and its data, so nothing else may help.
        witnessed = outcome.check.with_own_draws().without_postprocess().but(backend=witness)
        if samples := _samples_passed(witnessed, model, quietly):
            try:
                _write(witnessed, model, samples, folder)
            except OSError as error:
                kind = DiskFull if error.errno in NO_SPACE else UsageError
                raise kind(f"cannot write the case to the corpus: {error}") from error
            break
    return result


def _witnesses(result: Result, backend: Backend) -> list[Backend]:
    """Where the backend is at fault, another has to show that the graph is right."""
    if result.ok:
        return [backend]
    if result.blame not in RUNTIME_BLAMES:
        return []
    return [Backend.resolve("onnxruntime").unoptimized, Backend.resolve("reference")]


def _samples_passed(check: Check, model: StoredModel, workspace: Workspace) -> list[Sample]:
    """None if one fails. A probe that could not fail a live run gets a caveat."""
    tried: list[tuple[Inputs, Sample]] = []
    verification = Verification(check, model, workspace, on_sample=lambda *pair: tried.append(pair))
    try:
        verification.of_all_inputs()
    except Failure:  # The case is then reported as left out.
        return []
    return [_as_a_live_run_judges(inputs, sample, verification.tracker) for inputs, sample in tried]


def _as_a_live_run_judges(inputs: Inputs, sample: Sample, tracker: CoverageTracker) -> Sample:
    """A corpus has no reference to ask, so what that leaves open is written down."""
    if not sample.is_probe:
        return sample
    reach = tracker.undefined_in(sample)
    if reach.shapes or inputs.disowns(sample, tracker, has_raised=reach.may_raise):
        return dataclasses.replace(sample, caveat=_LEFT_OPEN)
    return dataclasses.replace(sample, undefined=reach.elements)


def _write(check: Check, model: StoredModel, tried: Sequence[Sample], folder: Path) -> None:
    session, tolerance = check.backend.load(model), check.comparator.tolerance
    stored = [_stored(check, model, session, sample) for sample in tried]
    if not (plain := [(sample, data) for sample, data in stored if data]):
        return
    write_tolerance(
        folder,
        (o.bounds(tolerance.magnified(s.magnification)) for s, _ in plain for o in s.expected),
    )
    meta: Mapping[str, Any] = {
        "verdict": Verdict.PASS,
        "tolerance": vars(tolerance),
        **check.contract.terms,
        "traits": traits_of(check.reference.paths.of_example(check.example, [])),
        "samples": write_samples(folder, [sample for sample, _ in stored]),
    }
    write_test_data(folder, model, [data for _, data in plain])
    write_meta(folder, meta)


def _stored(
    check: Check, model: StoredModel, session: Session, sample: Sample
) -> tuple[Sample, DataSet | None]:
    """With the inputs that the graph takes; and as a data set, if any runner can judge it."""
    feeds = check.contract.feeds(model.proto, sample.inputs)
    orders = _other_orders(check.reference, sample)
    sample = dataclasses.replace(sample, inputs=feeds, other_orders=orders)
    if sample.caveat:
        return sample, None
    outputs = session.outputs(feeds)
    widened = list(flat_arrays(check.contract.widened(model.proto, outputs)))
    tolerance = check.comparator.tolerance.magnified(sample.magnification)
    if compare(sample.expected, widened, tolerance):
        sample = dataclasses.replace(sample, also_right=in_expected_form(sample.expected, widened))
    if not is_for_any_runner(sample):
        return sample, None
    expected = map(as_the_graph_gives, sample.expected, widened)
    return sample, DataSet(feeds, grouped_like(outputs, expected))


def _other_orders(reference: Reference, sample: Sample) -> list[list[Array]]:
    """The runs by which a live check would excuse another choice among equal values."""
    expected = [output.value for output in sample.expected]
    runs = (reference.reruns.with_ties(sample, attempt) for attempt in range(ORDERS))
    orders = [[output.value for output in run.outputs] for run in takewhile(bool, runs) if run]
    orders = [order for order in orders if len(order) == len(expected)]
    return [] if all(agree(expected, order) for order in orders) else orders
