"""The way of one check in this process: verify, recognise a known failure, confirm, diagnose.

A graph that is known to be wrong fails under every pass and on every backend, whether those are
sound or not. So they are held to what that graph computes, instead of to the reference.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxconform.backends.interface import Backend
from onnxconform.comparison.comparators import ShapesOnly
from onnxconform.core.compare import Miss
from onnxconform.core.errors import headline
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.result import Result
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.core.verdicts import (
    AGAINST_THE_EXPORT,
    AGAINST_THE_HOME_BACKEND,
    KnownFailure,
    Scope,
    Verdict,
    first_match,
    reachable,
)
from onnxconform.diagnosis.diagnose import advised, diagnose
from onnxconform.execution.task import RunPolicy
from onnxconform.graph.inventory import operators_in
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.check import Check
from onnxconform.verifier.inputs import Given
from onnxconform.verifier.onnx_reference import OnnxModel
from onnxconform.verifier.outcome import Outcome, outcome_of
from onnxconform.verifier.source import ExportOutcome
from onnxconform.verifier.verification import Verification
from onnxconform.verifier.workspace import Activity, Progress, Used, Workspace

_WITHOUT_THE_OPTIMIZER = "the passes were given the export with do_constant_folding=False"
_NOT_TRIED = "the passes were not tried with do_constant_folding=False, where the export gives {}"


def run_check(check: Check, policy: RunPolicy, workspace: Workspace) -> tuple[Result, Outcome]:
    """The result, and the outcome that it rests on."""
    if policy.records_operators:
        notes = list(check.notes)
        workspace.report(Used(check.reference.operators(check.example.inputs, notes)))
        check = check.but(notes=notes)
    if workspace.wants_reproducer:
        workspace.report(check.reproducer([]))
    export = check.source.produce(workspace)
    policy = dataclasses.replace(policy, known=(*reachable(policy.known, export.used.wrapped),))
    if policy.records_operators:
        workspace.report(export.used | _used_by(export.outcome))
    outcome, known = _verify_against_known(check, export, policy.known, workspace)
    if policy.records_operators and len(outcome.models) > 1:
        workspace.report(_used_by(outcome.models[-1]))
    if outcome.failure and not known and export.shortcut:
        _publish(outcome, workspace)
        first, fresh = outcome.failure, check.source.without_shortcuts().produce(workspace)
        if not _is_the_same_model(export, fresh):  # A pass may have used up its calibration data.
            outcome, known = _verify_against_known(check, fresh, policy.known, workspace)
        if outcome.failure is None or outcome.failure.signature != first.signature:
            gave = f"{first.verdict}: {headline(first.message)}"
            outcome.notes.append(f"{export.shortcut} gave {gave}")
    tried = [outcome] if policy.tests_the_passes else []
    if (
        tried
        and not outcome.failure
        and (second := _unoptimized(check, export, outcome, workspace))
    ):
        tried.append(second)
        if second.failure:
            outcome, known = second, _match(policy.known, second, Scope.TARGET)
    changed = tuple(each.was_changed for each in tried if len(each.models) > len(check.passes))
    result = _explained(outcome, known, policy, workspace)
    return dataclasses.replace(result, changed=changed), outcome


def _explained(
    outcome: Outcome, known: KnownFailure | None, policy: RunPolicy, workspace: Workspace
) -> Result:
    if known:
        return outcome.result.recognised_as(known)
    if outcome.failure is None:
        return outcome.result
    _publish(outcome, workspace)
    return diagnose(outcome, workspace) if policy.diagnose else advised(outcome.result, outcome)


def _used_by(model: StoredModel | Failure) -> Used:
    return Used(operators_in(model.proto) if isinstance(model, StoredModel) else {})


def _unoptimized(
    check: Check, export: ExportOutcome, first: Outcome, workspace: Workspace
) -> Outcome | None:
    """Of the passes on the export without its optimizer, if that is another model and is right."""
    # A pass that may lose precision has calibration data, and the names of nodes, for one graph.
    if (source := check.source.without_optimizer()) is None or check.comparator.criteria:
        return None
    workspace = dataclasses.replace(workspace, report=partial(_report_unoptimized, workspace))
    check, plain = check.but(source=source), source.produce(workspace)
    if _is_the_same_model(export, plain):
        return None
    outcome = outcome_of(check, plain, workspace)
    if outcome.failure is None:
        return outcome
    if fault := outcome_of(check.but(passes=()), plain, workspace).failure:
        first.notes.append(_NOT_TRIED.format(fault.verdict))
        return None
    outcome.failure.message += f"\n{_WITHOUT_THE_OPTIMIZER}"
    return outcome


def _report_unoptimized(workspace: Workspace, progress: Progress) -> None:
    """So that a crash says which of the two exports it was on."""
    if isinstance(progress, Activity):
        name = f"{progress.name}, with do_constant_folding=False"
        progress = dataclasses.replace(progress, name=name)
    workspace.report(progress)


def _is_the_same_model(first: ExportOutcome, second: ExportOutcome) -> bool:
    one, other = first.outcome, second.outcome
    if isinstance(one, Failure) or isinstance(other, Failure):
        return False
    return one.is_same_as(other)


def _publish(outcome: Outcome, workspace: Workspace) -> None:
    """Put the failure on record, in case an experiment on it kills the process."""
    failure = outcome.failure
    assert failure is not None
    if workspace.wants_reproducer:
        workspace.report(outcome.check.reproducer(outcome.models, failure.sample, failure.fed))
    workspace.report(outcome.result)


class Recognition(NamedTuple):
    outcome: Outcome
    known: KnownFailure | None = None


def _verify_against_known(
    check: Check, export: ExportOutcome, known: Sequence[KnownFailure], workspace: Workspace
) -> Recognition:
    origin = next(_shown_by_plainer_cases(check, export, known, workspace), None)
    if origin and check.passes and origin.outcome.result.verdict is not Verdict.MISMATCH:
        return origin  # No pass is tried on a model that is known to be unusable.
    outcome = outcome_of(check, export, workspace, _matcher(known, Scope.TARGET))
    if outcome.failure is None:
        return Recognition(outcome)
    if origin is None or origin.known is None:
        return Recognition(outcome, _match(known, outcome, Scope.TARGET))
    # An entry that names no backend is about this target as well, but it has had its say.
    spent = dataclasses.replace(origin.known, scope=Scope.TARGET)
    others = [each for each in known if each != spent]
    if own := _match(others, outcome, Scope.TARGET):
        return Recognition(outcome, own)
    news = _beyond_the_known_fault(outcome, origin.outcome, export, workspace)
    if news is None:
        return Recognition(outcome, origin.known)
    return Recognition(news, _match(others, news, Scope.TARGET))


def _shown_by_plainer_cases(
    check: Check, export: ExportOutcome, known: Sequence[KnownFailure], workspace: Workspace
) -> Iterator[Recognition]:
    for scope in (Scope.GRAPH, Scope.EXPORT):
        if any(each.scope is scope for each in known):
            backend = Backend.resolve("onnxruntime") if scope is Scope.GRAPH else check.backend
            plainer = check.but(passes=(), backend=backend)
            outcome = outcome_of(plainer, export, workspace, _matcher(known, scope))
            if match := _match(known, outcome, scope):
                yield Recognition(outcome, match)


def _beyond_the_known_fault(
    outcome: Outcome, origin: Outcome, export: ExportOutcome, workspace: Workspace
) -> Outcome | None:
    """How the passes or the backend fail on their own account; None if they do not."""
    assert outcome.failure is not None
    assert origin.model is not None
    check, sample = outcome.check, outcome.failure.sample or outcome.check.example
    at_home = Verification(origin.check, origin.model, workspace)
    try:
        at_home.of_sample(sample)
    except Failure as failure:
        if failure.actual is None:
            return None  # The graph does not run on this input, so there is nothing to hold to.
    else:
        is_the_same = at_home.misdeclared and outcome.failure.stage is Stage.DECLARATION
        return None if is_the_same else outcome  # Else the known fault does not show here.
    outputs = {n: f"output {n}" for n in range(len(origin.model.proto.graph.output))}
    reference = OnnxModel(
        origin.model,
        origin.check.backend,
        workspace.scratch,
        outputs,
        contract=check.contract,
        shares_draws=bool(check.reference.draws),
    )
    inputs = dict(sample.inputs)  # A later step is judged alone.
    held = dataclasses.replace(
        sample, inputs=inputs, expected=reference.run(inputs), observation=None
    )
    check = check.without_postprocess().but(
        reference=reference, example=held, inputs=[Given([held])]
    )
    if not reference.repeats(held, seeds=[1]):  # Two random draws have only their form in common.
        check = check.but(comparator=ShapesOnly())
    news = outcome_of(check, export, workspace)
    if news.failure is None or _agrees_with_one_or_other(outcome.failure, news.failure):
        return None
    if news.failure.verdict is Verdict.MISMATCH:
        against = AGAINST_THE_EXPORT if check.passes else AGAINST_THE_HOME_BACKEND
        news.failure.message = f"{against}, {news.failure.message}"
        return news
    # A wrong graph may also declare a wrong shape, or give nothing but NaN.
    own = outcome_of(check.but(passes=(), backend=origin.check.backend), export, workspace).failure
    return None if own and own.signature == news.failure.signature else news


def _agrees_with_one_or_other(first: Failure, second: Failure) -> bool:
    """Whether each element that differs from the wrong graph's is the right one."""
    if not first.kind == second.kind == "values" or not second.misses:
        return False
    wrong = {(miss.output_index, miss.start): miss for miss in first.misses}
    return not any(
        np.isin(miss.where, _where_a_number_is_due(also)).any()
        for miss in second.misses
        if (also := wrong.get((miss.output_index, miss.start)))
    )


def _where_a_number_is_due(miss: Miss) -> Array:
    """ONNX leaves open what a graph makes of a NaN or an infinity, as when it casts one to int."""
    return miss.where[np.isfinite(miss.expected)] if is_inexact(miss.expected) else miss.where


def _match(known: Sequence[KnownFailure], outcome: Outcome, scope: Scope) -> KnownFailure | None:
    return _matcher(known, scope)(outcome.failure) if outcome.failure else None


def _matcher(
    known: Sequence[KnownFailure], scope: Scope
) -> Callable[[Failure], KnownFailure | None]:
    return lambda failure: first_match(known, failure, scope)
