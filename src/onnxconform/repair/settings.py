"""Remedies that change a setting of the export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from onnxconform.core.verdicts import RUNTIME_BLAMES, Blame, Verdict
from onnxconform.exporters.interface import (
    BUILT_IN,
    default_opset_of,
    family_of,
    resolve_exporter,
)
from onnxconform.exporters.optimizer import switch_of
from onnxconform.options.parsed import Options
from onnxconform.pytorch.state.process import fast_paths
from onnxconform.repair.remedy import Attempt, Cost, Plan, Remedy
from onnxconform.repair.script import FixScript

# Before and after the opsets at which ONNX changed its reductions, and then gained attention.
_OTHER_OPSETS = (23, 17)


@dataclass(frozen=True)
class WithoutRule(Remedy):
    kind = "settings"
    rule: str
    switch: str

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        step = attempt.result.guilty_step
        if step and (switch := switch_of(step)):
            yield cls(step, switch)

    @property
    def summary(self) -> str:
        return f"leave {self.rule} out of the exporter's optimizer"

    def added_to(self, plan: Plan) -> Plan:
        return (*plan, self)

    def around(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
        return mock.patch(self.switch, return_value=None)

    def write(self, script: FixScript) -> None:
        script.contexts.append(f"mock.patch({self.switch!r}, return_value=None)")


@dataclass(frozen=True)
class WithoutOptimizer(Remedy):
    kind = "settings"

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        is_blamed = attempt.result.blame is Blame.OPTIMIZER and not attempt.is_by_a_pass
        if attempt.options.do_constant_folding:
            yield cls(cost=Cost.SETTING if is_blamed else Cost.LONG_SHOT)

    @property
    def summary(self) -> str:
        return "turn the exporter's optimizer off"

    def added_to(self, plan: Plan) -> Plan:
        return (*(each for each in plan if not isinstance(each, WithoutRule)), self)

    def in_options(self, options: Options) -> Options:
        return options.but(do_constant_folding=False)


@dataclass(frozen=True)
class WithoutGradients(Remedy):
    kind = "settings"

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        if torch.is_grad_enabled():
            yield cls(cost=Cost.SETTING if "grad" in attempt.result.message else Cost.LONG_SHOT)

    @property
    def summary(self) -> str:
        return "export under torch.no_grad()"

    def around(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def write(self, script: FixScript) -> None:
        script.contexts.append("torch.no_grad()")


@dataclass(frozen=True)
class WithoutFastPaths(Remedy):
    kind = "settings"

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        modules: Iterable[Any] = getattr(attempt.bench.model, "modules", tuple)()
        weights = [x.out_proj.weight for x in modules if isinstance(x, torch.nn.MultiheadAttention)]
        if weights and torch.backends.mha.get_fastpath_enabled():
            # Where they are taken this must come before a rewrite, whose mode also turns them off.
            are_taken = not (torch.is_grad_enabled() and all(x.requires_grad for x in weights))
            yield cls(cost=Cost.TARGETED if are_taken else Cost.SETTING)

    @property
    def summary(self) -> str:
        return "turn off the fast paths of torch's transformer layers"

    def around(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
        return fast_paths(False)

    def write(self, script: FixScript) -> None:
        script.preparations.append("torch.backends.mha.set_fastpath_enabled(False)")


@dataclass(frozen=True)
class OtherOpset(Remedy):
    kind = "opset"
    opset: int

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        if attempt.options.opset_version is not None:  # The caller's, or that of the plan.
            return
        exporter, result = resolve_exporter(attempt.options.exporter), attempt.result
        usual = default_opset_of(exporter)
        is_likely = result.blame in RUNTIME_BLAMES or result.verdict is Verdict.UNSUPPORTED
        for opset in _OTHER_OPSETS:
            if opset in exporter.opsets and opset != usual:
                yield cls(opset, cost=Cost.OPSET if is_likely and opset > usual else Cost.LONG_SHOT)

    @property
    def summary(self) -> str:
        return f"export at opset {self.opset}"

    def in_options(self, options: Options) -> Options:
        return options.but(opset_version=self.opset)


@dataclass(frozen=True)
class OtherExporter(Remedy):
    kind = "exporter"
    name: str

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        given = attempt.bench.options_for(())
        for name in sorted(BUILT_IN.keys() - {family_of(resolve_exporter(given.exporter))}):
            if given.opset_version in (None, *resolve_exporter(name).opsets):
                yield cls(name, cost=Cost.EXPORTER)

    @property
    def summary(self) -> str:
        return f"use the {self.name} exporter (dynamo={self.name == 'dynamo'})"

    def added_to(self, plan: Plan) -> Plan:
        return (self,)  # The others were remedies for the faults of another graph.

    def in_options(self, options: Options) -> Options:
        return options.but(exporter=self.name)
