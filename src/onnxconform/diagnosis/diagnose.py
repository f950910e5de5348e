"""A new failure, worked up: whose fault it is, where it starts, and what to do about it."""

from __future__ import annotations

from dataclasses import replace

from onnxconform.core.draws import OFFSETS, offsets_in
from onnxconform.core.errors import describe, headline
from onnxconform.core.result import Result
from onnxconform.core.sample import NamedValues
from onnxconform.core.verdicts import RUNTIME_BLAMES, Blame, Verdict
from onnxconform.diagnosis.advice import advice_for
from onnxconform.diagnosis.blame import Experiments
from onnxconform.diagnosis.known_faults import known_fault
from onnxconform.diagnosis.location import Locator
from onnxconform.diagnosis.ranking import (
    describe_ranking,
    has_reduced_precision,
    is_lossy_all_over,
    ranking_for,
)
from onnxconform.graph.draws import RandomNodes
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.workspace import Workspace


def diagnose(outcome: Outcome, workspace: Workspace) -> Result:
    failure = outcome.failure
    assert failure is not None
    if failure.blame and failure.verdict is not Verdict.UNSUPPORTED:
        return advised(outcome.result, outcome)  # Its message says all that there is to find.
    # The experiments are not what a bundle should hold.
    workspace = replace(workspace, wants_reproducer=False)
    experiments = Experiments(outcome, workspace)
    blame = experiments.blame()
    experiments.try_the_step_alone()
    result = replace(
        outcome.result,
        blame=blame,
        evidence=tuple(experiments.evidence),
        is_wrong_before_passes=experiments.is_wrong_before_passes,
        guilty_step=experiments.guilty_step,
    )
    workspace.report(result)
    workspace.begin("the search for the location", Blame.UNKNOWN)
    models, sound = experiments.models, experiments.sound_backend
    try:
        if failure.fed and OFFSETS in failure.fed:
            models = [_with_the_draws_of(failure.fed, each, workspace) for each in models]
        result = _located(result, Locator(outcome.check, failure, blame, models, sound, workspace))
    except Exception as error:  # A model that cannot be taken apart still has its verdict.
        result = result.noting(f"the search for the location failed: {headline(describe(error))}")
    return advised(result, outcome, experiments.guilty_pass)


def advised(result: Result, outcome: Outcome, guilty_pass: str = "") -> Result:
    return replace(result, advice=tuple(advice_for(result, outcome, guilty_pass)))


def _with_the_draws_of(fed: NamedValues, model: StoredModel, workspace: Workspace) -> StoredModel:
    random = RandomNodes(model)
    return random.replaced(workspace.scratch, offsets_in(fed, random.count))


def _located(result: Result, locator: Locator) -> Result:
    if not (culprits := locator.outside_the_graph()):
        result = _ranked(result, locator)
        # Where each layer rounds, the first to differ says nothing.
        is_coarse = result.layers and (
            is_lossy_all_over(result.layers)
            or has_reduced_precision(locator.models[-1], locator.failure)
        )
        culprits = [] if is_coarse else list(filter(None, [locator.in_the_graph()]))
    result = replace(result, places=tuple(culprit.place for culprit in culprits))
    if result.blame is Blame.UNKNOWN and any(place.frozen for place in result.places):
        result = replace(result, blame=Blame.EXPORTER)  # Whatever runtimes make of such a graph.
    try:
        return replace(result, known_fault=known_fault(result, locator, culprits))
    except Exception as error:  # The location still stands.
        return result.noting(f"the search for a known fault failed: {headline(describe(error))}")


def _ranked(result: Result, locator: Locator) -> Result:
    if result.verdict is not Verdict.MISMATCH or result.blame in (Blame.MODEL, *RUNTIME_BLAMES):
        return result
    scratch = locator.workspace.scratch
    models = [*locator.models[:-1], locator.models[-1].within(scratch)]
    try:
        layers = ranking_for(locator.check, models, locator.failure, scratch)
    except Exception as error:  # The first wrong place may still be found.
        return result.noting(f"the layers could not be ranked: {headline(describe(error))}")
    return replace(result, layers=layers, ranking=describe_ranking(layers)) if layers else result
