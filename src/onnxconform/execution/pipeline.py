"""The way of one case in this process: verify, recognise, confirm, diagnose."""

from __future__ import annotations

from onnxconform.core.errors import headline
from onnxconform.core.failure import Failure
from onnxconform.core.result import Result
from onnxconform.diagnosis.blame import diagnose
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.recognition import verify_against_known
from onnxconform.graph.inventory import operators_in
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.case import Case
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.source import Product
from onnxconform.verifier.workspace import Used, Workspace


def run_case(case: Case, policy: RunPolicy, workspace: Workspace) -> tuple[Result, Outcome]:
    """The result, and the outcome that it rests on."""
    if policy.records_operators:
        notes = list(case.notes)
        workspace.report(Used(case.reference.operators(case.example.inputs, notes)))
        case = case.but(notes=notes)
    if workspace.wants_reproducer:
        workspace.report(case.reproducer([]))
    product = case.source.produce(workspace)
    if policy.records_operators and isinstance(product.outcome, StoredModel):
        workspace.report(Used(operators_in(product.outcome.proto)))
    outcome, known = verify_against_known(case, product, policy.known, workspace)
    if policy.records_operators and len(outcome.models) > 1:
        workspace.report(Used(operators_in(outcome.models[-1].proto)))
    if outcome.failure and not known and product.shortcut:
        _publish(outcome, workspace)
        first, fresh = outcome.failure, case.source.without_shortcuts().produce(workspace)
        if not _is_the_same_model(product, fresh):  # A pass may have used up its calibration data.
            outcome, known = verify_against_known(case, fresh, policy.known, workspace)
        if outcome.failure is None or outcome.failure.signature != first.signature:
            gave = f"{first.verdict}: {headline(first.message)}"
            outcome.notes.append(f"{product.shortcut} gave {gave}")
    if known:
        return outcome.result.recognised_as(known), outcome
    if outcome.failure is None:
        return outcome.result, outcome
    _publish(outcome, workspace)
    is_settled = outcome.failure.blame is not None or not policy.diagnose
    return outcome.result if is_settled else diagnose(outcome, workspace), outcome


def _is_the_same_model(first: Product, second: Product) -> bool:
    one, other = first.outcome, second.outcome
    if isinstance(one, Failure) or isinstance(other, Failure):
        return False
    return not one.data_files and one.proto == other.proto


def _publish(outcome: Outcome, workspace: Workspace) -> None:
    """Put the failure on record, in case an experiment on it kills the process."""
    failure = outcome.failure
    assert failure is not None
    if workspace.wants_reproducer:
        workspace.report(outcome.case.reproducer(outcome.models, failure.sample, failure.fed))
    workspace.report(outcome.result)
