"""The remedy for a pass that loses too much: a few nodes that it leaves in float."""

from __future__ import annotations

import functools
import graphlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from onnxconform.graph.reading import nodes
from onnxconform.options.parsed import Options
from onnxconform.repair.remedy import Attempt, Remedy
from onnxconform.repair.script import FixScript, PassCall
from onnxconform.repair.sensitivity import Trials, few_nodes
from onnxconform.verifier.outcome import Outcome
from onnxconform.verifier.source import Pass
from onnxconform.verifier.workspace import Workspace

_OF_INT8, _OF_FLOAT16 = "nodes_to_exclude", "node_block_list"
_NODES_SHOWN = 3


def without_round_trips(model: onnx.ModelProto, kept: Sequence[str]) -> onnx.ModelProto:
    """onnxruntime's converter casts to float16 and back even between two nodes that it keeps."""
    graph = model.graph
    wide = {name for node in graph.node if node.name in kept for name in node.output}
    casts = {x.output[0]: x for x in graph.node if x.op_type == "Cast" and x.name not in kept}
    for node in (node for node in graph.node if node.name in kept):
        for n, name in enumerate(node.input):
            first = casts.get(casts[name].input[0]) if name in casts else None
            if first and first.input[0] in wide:
                node.input[n] = first.input[0]
    if not any(x.type == x.GRAPH for node in graph.node for x in node.attribute):
        for _ in range(2):  # The cast back, and then the one that only it has read.
            used = {x for node in graph.node for x in node.input} | {x.name for x in graph.output}
            for name in casts.keys() - used:
                graph.node.remove(casts.pop(name))
        # It also puts its casts last, which ONNX's checker rejects.
        needs = {name: node.input for node in graph.node for name in node.output if name}
        rank = {x: n for n, x in enumerate(graphlib.TopologicalSorter(needs).static_order())}
        graph.node.sort(key=lambda node: min(rank[x] for x in node.output if x))
    return model


@dataclass(frozen=True)
class KeptInFloat(Remedy):
    kind = "precision"
    position: int
    """Of the pass."""
    keyword: str
    nodes: tuple[str, ...] = ()

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        # Without a limit that allows for a loss, only a graph that is all float could pass.
        is_hopeless = attempt.findings.kind == "values" and not attempt.is_too_lossy
        if is_hopeless or not attempt.is_by_a_pass:
            return
        # A search starts afresh, but knows the inputs on which an earlier answer has failed.
        bench, others = attempt.bench, tuple(x for x in attempt.plan if not isinstance(x, cls))
        for position, onnx_pass in enumerate(bench.options_for(others).resolved_passes()):
            if keyword := _keyword_of(onnx_pass.function):
                search = cls(position, keyword)._searched
                yield from filter(None, [bench.investigate(others, "keep nodes in float", search)])

    @property
    def summary(self) -> str:
        shown, rest = ", ".join(self.nodes[:_NODES_SHOWN]), len(self.nodes) - _NODES_SHOWN
        others = f" and {rest} more" if rest > 0 else ""
        uncast = (
            " and no casts between them" if self.keyword == _OF_FLOAT16 and self.nodes[1:] else ""
        )
        return f"keep {shown}{others} in float, with {self.keyword}{uncast}"

    def in_options(self, options: Options) -> Options:
        return options.but(passes=self._in_passes(options.passes))

    def write(self, script: FixScript) -> None:
        n = self.position
        names = self._with_the_callers(script.options.resolved_passes()[n].function)
        script.passes[n].keywords[self.keyword] = names
        if self.keyword == _OF_FLOAT16:
            script.passes.insert(
                n + 1, PassCall(script.include(without_round_trips), {"kept": names})
            )

    def _in_passes(self, specs: Sequence[Any]) -> list[Any]:
        function = Pass.resolve(specs[self.position]).function
        names = self._with_the_callers(function)
        own = [functools.partial(function, **{self.keyword: names})]
        if self.keyword == _OF_FLOAT16:
            own.append(functools.partial(without_round_trips, kept=names))
        return [*specs[: self.position], *own, *specs[self.position + 1 :]]

    def _with_the_callers(self, function: Callable[..., Any]) -> list[str]:
        given = _defaults(function)[self.keyword]
        return [*(given if isinstance(given, list | tuple | set) else ()), *self.nodes]

    def _searched(self, outcome: Outcome, workspace: Workspace) -> KeptInFloat | None:
        given, n = [each.function for each in outcome.check.passes], self.position
        if len(outcome.models) <= n:  # An earlier pass has raised.
            return None

        def passes_keeping(kept: Sequence[str]) -> list[Pass]:
            return list(map(Pass.resolve, replace(self, nodes=tuple(kept))._in_passes(given)[n:]))

        # A node looks the same in float16, so any may have been changed.
        after = outcome.models[n + 1 : n + 2] if self.keyword == _OF_INT8 else []
        lossy = _changed_nodes(
            outcome.models[n].proto, after[0].proto if after else onnx.ModelProto()
        )
        found = few_nodes(lossy, Trials(outcome, n, passes_keeping, workspace))
        return replace(self, nodes=tuple(found)) if found else None


def _keyword_of(function: Callable[..., Any]) -> str | None:
    return next((each for each in (_OF_INT8, _OF_FLOAT16) if each in _defaults(function)), None)


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A compiled function may have no signature.
        return {}
    return {name: x.default for name, x in parameters.items()} | getattr(function, "keywords", {})


def _changed_nodes(before: onnx.ModelProto, after: onnx.ModelProto) -> list[str]:
    def form(node: onnx.NodeProto) -> object:
        return node.op_type, tuple(node.input), tuple(node.output)

    same, names = set(map(form, nodes(after))), {node.name for node in nodes(after)}
    # onnxruntime's dynamic quantizer knows a Gemm by the name of the MatMul that it turns it into.
    return [
        f"{node.name}_MatMul" if f"{node.name}_MatMul_quant" in names else node.name
        for node in nodes(before)
        if node.name and node.op_type != "Constant" and form(node) not in same
    ]
