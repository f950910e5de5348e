"""One attempt: the whole check, with a plan's remedies, in a process that is free to die."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, TypeVar

from onnxconform.core.errors import (
    DiskFull,
    NotTransferable,
    UsageError,
    describe,
    headline,
    shortened,
)
from onnxconform.core.result import Result
from onnxconform.core.sample import LaterCall, Sample
from onnxconform.core.steps import LaterStep
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.diagnosis.diagnose import diagnose
from onnxconform.execution.pipeline import run_check
from onnxconform.execution.progress import ProgressBar
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.exporters.export import TorchExport
from onnxconform.options.parsed import Options
from onnxconform.probes.series import EarlierFailures
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.eager import Eager
from onnxconform.repair.remedy import Attempt, Findings, Plan
from onnxconform.repair.rewrite_remedy import rewritable_at
from onnxconform.repair.script import FixScript
from onnxconform.verifier.check import Check
from onnxconform.verifier.outcome import Outcome, outcome_of
from onnxconform.verifier.source import ExportOutcome
from onnxconform.verifier.workspace import Advance, Workspace

T = TypeVar("T")
Build = Callable[[Workspace], Check]
# Unless the caller has set a limit, an attempt that takes this much longer than their check hangs.
_LEAST_SECONDS, _TIMES_THE_CHECK = 120, 20


@dataclass(frozen=True)
class _Returned(Result):
    """A task ends in a result, so that carries what else its process has to tell."""

    found: Any = None

    @classmethod
    def of(cls, result: Result, found: object) -> _Returned:
        return cls(**vars(result), found=found)


@dataclass
class Workbench:
    """The caller's check, and what has been learnt from the attempts so far."""

    model: Any
    call: Call
    options: Options
    task_for: Callable[[Call, Options], Task]
    bar: ProgressBar
    failing: list[Sample] = field(default_factory=list)
    tried: list[tuple[str, Result]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _policy: RunPolicy = field(default_factory=RunPolicy)

    def options_for(self, plan: Plan) -> Options:
        return functools.reduce(lambda options, each: each.in_options(options), plan, self.options)

    def first(self) -> Attempt:
        """The check as the caller would run it."""
        task, options = replace(self.task_for(self.call, self.options), hint=""), self.options
        start = time.monotonic()
        returned = run_task(replace(task, judge=_judge_as_it_is), options.policy, self.bar)
        limit = max(_LEAST_SECONDS, round(_TIMES_THE_CHECK * (time.monotonic() - start)))
        is_apart = options.chosen.get("isolate", True)
        self._policy = RunPolicy(timeout=options.timeout or (limit if is_apart else None))
        return self._attempt((), returned)

    def attempt(self, plan: Plan, after: Result | None) -> Attempt:
        """Its failure is diagnosed only if it has taken the place of another, `after`."""
        call = self._example_for(plan)
        # A graph may be right only up to the sizes of its example, so that gets probes of its own.
        around_it = None if call is self.call else self._build(plan, call, call)
        message = None if after is None else after.message
        judge = partial(_judge, plan, self.options.but(test_with_inputs=()), around_it, message)
        what = " + ".join(each.summary for each in plan)
        attempt = self._attempt(plan, self._run(plan, call, judge, what))
        self.tried.append((what, attempt.result))
        return attempt

    def investigate(
        self, plan: Plan, what: str, inquiry: Callable[[Outcome, Workspace], T | None]
    ) -> T | None:
        judge = partial(_inquire, inquiry)
        result, found = _opened(self._run(plan, self._example_for(plan), judge, what))
        if found is None:
            self.tried.append((what, result))
        return found  # type: ignore[no-any-return]

    def _example_for(self, plan: Plan) -> Call:
        return functools.reduce(lambda call, each: each.example(call), plan, self.call)

    def _attempt(self, plan: Plan, returned: Result) -> Attempt:
        result, found = _opened(returned)
        findings: Findings = found or Findings()
        if (sample := findings.failing) and sample.generated:
            is_new = not any(_are_equal(sample, earlier) for earlier in self.failing)
            self.failing += [sample] if is_new else []
        return Attempt(plan, result, findings, self)

    def _build(self, plan: Plan, checked: Call, exported: Call) -> Build:
        options = self.options_for(plan)
        alone = options.but(test_with_inputs=())
        check = self.task_for(checked, options if checked is self.call else alone).build
        export = None if exported is checked else self.task_for(exported, alone).build
        return partial(_with_remedies, check, export, plan, tuple(self.failing))

    def _run(self, plan: Plan, exported: Call, judge: Callable[..., Result], what: str) -> Result:
        self.bar.show(Advance(len(self.tried), None, what=f"trying to {shortened(what, 50)}"))
        try:
            task = self.task_for(self.call, self.options_for(plan))
            task = replace(task, build=self._build(plan, self.call, exported), judge=judge, hint="")
            return run_task(task, self._policy, self.bar)
        except DiskFull:
            raise
        except UsageError as error:  # As when eager rejects another example.
            if not (isinstance(error, NotTransferable) and self._policy.is_isolated):
                return Result(Verdict.SKIPPED, Blame.UNKNOWN, str(error))
            self.notes.append(f"the attempts ran in this process: {headline(str(error))}")
            self._policy = RunPolicy()
            return self._run(plan, exported, judge, what)


def _opened(returned: Result) -> tuple[Result, Any]:
    result = Result(**{each.name: getattr(returned, each.name) for each in fields(Result)})
    return result, getattr(returned, "found", None)


def _are_equal(first: Sample, second: Sample) -> bool:
    if first.inputs.keys() != second.inputs.keys():  # One has other draws.
        return False
    pairs = zip(first.inputs.values(), second.inputs.values(), strict=True)
    return all(x.shape == y.shape and x.tobytes() == y.tobytes() for x, y in pairs)


def _with_remedies(
    build: Build, export: Build | None, plan: Plan, failing: Sequence[Sample], workspace: Workspace
) -> Check:
    check = build(workspace)
    source = (export(workspace) if export else check).source
    assert isinstance(source, TorchExport)
    source = replace(source, contexts=[each.around for each in plan])
    return check.but(source=source, inputs=[*check.inputs, EarlierFailures(failing)])


def _judge_as_it_is(check: Check, policy: RunPolicy, workspace: Workspace) -> Result:
    result, outcome = run_check(check, policy, workspace)
    return result if result.ok else _with_findings(result, outcome)


def _judge(
    plan: Plan,
    options: Options,
    around_its_example: Build | None,
    earlier_message: str | None,
    check: Check,
    _: RunPolicy,
    workspace: Workspace,
) -> Result:
    outcome = outcome_of(check, check.source.produce(workspace), workspace)
    if not outcome.failure and around_its_example:
        export = ExportOutcome(outcome.models[0])
        further = outcome_of(around_its_example(workspace), export, workspace)
        outcome = further if further.failure else outcome
    result = outcome.result
    if result.ok:
        return _Returned.of(result, Findings(code=_code(plan, check, options)))
    if earlier_message not in (None, result.message):
        workspace.report(result)  # In case the diagnosis dies.
        result = diagnose(outcome, workspace)
    return _with_findings(result, outcome)


def _inquire(
    inquiry: Callable[[Outcome, Workspace], object],
    check: Check,
    _: RunPolicy,
    workspace: Workspace,
) -> Result:
    outcome = outcome_of(check, check.source.produce(workspace), workspace)
    found = inquiry(outcome, workspace) if outcome.failure else None
    return _Returned.of(replace(outcome.result, tested=None), found)


def _code(plan: Plan, check: Check, options: Options) -> str:
    assert isinstance(check.source, TorchExport)
    assert isinstance(check.reference, Eager)
    script = FixScript(replace(check.source, eager=check.reference), options)
    for remedy in plan:
        remedy.write(script)
    return script.code()


def _with_findings(result: Result, outcome: Outcome) -> Result:
    check, failure = outcome.check, outcome.failure
    assert failure is not None
    assert isinstance(check.reference, Eager)
    sample = failure.sample or check.example
    is_another = sample is not check.example and not isinstance(
        sample.inputs, LaterCall | LaterStep
    )
    inputs_alone = replace(sample, inputs=dict(sample.inputs), expected=(), observation=None)
    example, axes = dict(check.example.inputs), check.contract.dynamic_axes
    findings = Findings(example, axes, inputs_alone if is_another else None, failure.kind)
    for place in result.places[:1]:
        try:
            rewritable = rewritable_at(place, check.reference, sample.inputs)
            line = place.site.whole_source if place.site else ""
            findings = replace(findings, rewritable=rewritable, line=line)
        except Exception as error:  # The other remedies remain.
            result = result.noting(f"the search for a rewrite failed: {headline(describe(error))}")
    return _Returned.of(result, findings)
