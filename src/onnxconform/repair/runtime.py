"""Remedies for a fault of onnxruntime's optimizer. They change the session, and not the file."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnxruntime

from onnxconform.backends.onnxruntime import OnnxRuntime
from onnxconform.core.failure import Failure
from onnxconform.core.verdicts import DEATHS, Blame
from onnxconform.options.parsed import Options
from onnxconform.repair.remedy import Attempt, Cost, Plan, Remedy
from onnxconform.repair.script import FixScript
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.verification import Verification
from onnxconform.verifier.workspace import Workspace

_DISABLED = "optimization.disable_specified_optimizers"
_LEVEL = "graph_optimization_level"
_LEVELS = ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")
# onnxruntime has no way to list them, and passes over a name that it does not know. The last that
# it runs comes first, since an earlier one may only prepare the ground for the one at fault.
_TRANSFORMERS = """
    ConvAddActivationFusion NhwcTransformer NchwcTransformer QDQFinalCleanupTransformer
    MatMulNBitsFusion MatMulActivationFusion MatMulScaleFusion BiasSoftmaxFusion SwiGluFusion
    QuickGeluFusion FastGeluFusion BiasSkipLayerNormFusion SkipLayerNormFusion BiasGeluFusion
    MatmulTransposeFusion GatherToSliceFusion GatherSliceToSplitFusion EmbedLayerNormFusion
    AttentionFusion SimplifiedLayerNormFusion LayerNormFusionL2 GeluFusionL2 ConvActivationFusion
    DynamicQuantizeMatMulFusion MatMulIntegerToFloatFusion GemmActivationFusion
    QDQSelectorActionTransformer QDQS8ToU8Transformer TransposeOptimizer_CPUExecutionProvider
    ClipQuantRewrite ReluQuantRewrite TransposeOptimizer WeightBiasQuantization
    QDQPropagationTransformer LayerNormFusionL1 GeluFusionL1 SliceConcatToSpaceToDepthFusion
    ReshapeFusion MatMulAddFusion ConstantFolding CommonSubexpressionElimination ConstantSharing
    DoubleQDQPairsRemover MatMul_BatchNormalization_Fusion Pad_Fusion ConvBNFusion ConvMulFusion
    ConvAddFusion NotWhereFusion GemmTransposeFusion GemmSumFusion FuseReluClip DivMulFusion
    NoopElimination PreShapeNodeElimination CastElimination ExpandElimination EliminateDropout
    UnsqueezeElimination EliminateSlice EliminateIdentity
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class WithoutTransformer(Remedy):
    kind = "runtime"
    name: str

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        what = "find the transformer of onnxruntime's that is at fault"
        can_be_asked = _is_blamed(attempt) and attempt.result.verdict not in DEATHS
        if can_be_asked and (name := attempt.bench.investigate(attempt.plan, what, _guilty)):
            yield cls(name)

    @property
    def summary(self) -> str:
        return f"run the file with onnxruntime's {self.name} turned off"

    def added_to(self, plan: Plan) -> Plan:
        return (*plan, self)

    def in_options(self, options: Options) -> Options:
        return options.but(backend=_without(_runtime(options), [self.name]))

    def write(self, script: FixScript) -> None:
        script.session[_DISABLED] = ";".join(
            filter(None, [script.session.get(_DISABLED), self.name])
        )


@dataclass(frozen=True)
class LowerLevel(Remedy):
    kind = "runtime"
    level: str

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        if _is_blamed(attempt):
            yield from (cls(level, cost=Cost.SETTING) for level in _LEVELS)

    @property
    def summary(self) -> str:
        return f"run the file with onnxruntime's optimizations at {self.level}"

    def in_options(self, options: Options) -> Options:
        level = getattr(onnxruntime.GraphOptimizationLevel, self.level)
        return options.but(backend=_with(_runtime(options), _LEVEL, level))

    def write(self, script: FixScript) -> None:
        script.session[_LEVEL] = f"onnxruntime.GraphOptimizationLevel.{self.level}"


def _is_blamed(attempt: Attempt) -> bool:
    is_onnxruntime = isinstance(attempt.options.resolved_backend().function, OnnxRuntime)
    return is_onnxruntime and attempt.result.blame is Blame.RUNTIME_OPTIMIZER


def _runtime(options: Options) -> OnnxRuntime:
    runtime = options.resolved_backend().function
    assert isinstance(runtime, OnnxRuntime)
    return runtime


def _with(runtime: OnnxRuntime, name: str, value: Any) -> OnnxRuntime:
    return dataclasses.replace(runtime, session_options={**runtime.session_options, name: value})


def _without(runtime: OnnxRuntime, names: list[str]) -> OnnxRuntime:
    earlier = runtime.session_options.get(_DISABLED, "")
    return _with(runtime, _DISABLED, ";".join(filter(None, [earlier, *names])))


def _guilty(outcome: Outcome, workspace: Workspace) -> str | None:
    """More and more are turned off, until the failing input is right."""
    check, model, failure = outcome.check, outcome.model, outcome.failure
    runtime = check.backend.function
    if not (model and failure and isinstance(runtime, OnnxRuntime)):
        return None

    def is_right(last: int) -> bool:
        function = _without(runtime, _TRANSFORMERS[: last + 1])
        backend = dataclasses.replace(check.backend, function=function)
        try:
            Verification(check.but(backend=backend), model, workspace).of_sample(failure.sample)
        except Failure:
            return False
        return True

    last = bisect.bisect_left(range(len(_TRANSFORMERS)), True, key=is_right)
    return _TRANSFORMERS[last] if last < len(_TRANSFORMERS) else None
