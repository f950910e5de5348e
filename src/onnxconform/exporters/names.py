"""An export whose inputs and outputs have their names even where an inner value wants one too.

Dynamo calls values after their operators and weights, and then gives out the names that were asked
for without looking. Which ones it has used is known only afterwards.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx

from onnxconform.core.sample import NamedValues
from onnxconform.exporters.export import TorchExport
from onnxconform.graph.reading import nodes, subgraphs, with_nested
from onnxconform.graph.storage import StoredModel
from onnxconform.pytorch.facade import PATH_BEHIND_A_FACADE, without_facades
from onnxconform.verifier.source import ExportOutcome
from onnxconform.verifier.workspace import Recipe, Workspace

_SCOPES = "pkg.torch.onnx.name_scopes"
_CLASSES = "pkg.torch.onnx.class_hierarchy"


@dataclass(frozen=True)
class NamedExport(TorchExport):
    guarded: Collection[str] = ()
    """The names that an inner value has to give up."""

    def recipe(self, inputs: NamedValues) -> Recipe | None:
        """None where a script's plain export might have a name twice."""
        is_at_risk = self.guarded and self._plain_keywords and self._plain_keywords["dynamo"]
        return None if is_at_risk else super().recipe(inputs)

    def _export(self, workspace: Workspace) -> ExportOutcome:
        export = super()._export(workspace)
        if not isinstance(export.outcome, StoredModel):
            return export
        stand_ins = {name: f"onnxconform_{n}" for n, name in enumerate(self._clashes(export.model))}
        if stand_ins:
            export = self._asking_for(stand_ins)._export(workspace)
        stored = export.outcome
        if not isinstance(stored, StoredModel) or not (stand_ins or _shows_a_facade(stored.proto)):
            return export
        model = copy.deepcopy(stored.proto)
        _rename(model.graph, _real_names(model.graph, stand_ins))
        for node in nodes(model):
            _hide_facades(node)
        return dataclasses.replace(export, outcome=stored.variant(model, workspace.scratch))

    def _clashes(self, model: StoredModel) -> list[str]:
        if not self.guarded:
            return []
        graph = model.proto.graph
        made = Counter(name for node in with_nested(graph.node) for name in node.output)
        made.update(weight.name for weight in graph.initializer)
        made.update(self.settings["input_names"])
        return sorted(name for name in self.guarded if made[name] > 1)

    def _asking_for(self, stand_ins: Mapping[str, str]) -> TorchExport:
        settings = dict(self.settings)
        for field in ("input_names", "output_names"):
            settings[field] = [stand_ins.get(name, name) for name in settings[field]]
        if axes := settings["dynamic_axes"]:
            settings["dynamic_axes"] = {stand_ins.get(name, name): axes[name] for name in axes}
        own = self.eager, self.exporter, settings, self.flatten, self.has_extra_outputs, self.warm
        return TorchExport(*own, contexts=self.contexts)


def _real_names(graph: onnx.GraphProto, stand_ins: Mapping[str, str]) -> dict[str, str]:
    """Each stand-in gets its real name, and the inner value that has that gets a new one."""
    taken = {name for node in with_nested(graph.node) for name in node.output}
    taken |= {value.name for value in _declared_in(graph)}
    new = {name: without_facades(name) for name in taken if PATH_BEHIND_A_FACADE in name}
    taken.update(stand_ins)
    for name, stand_in in stand_ins.items():
        numbered = (f"{name}_{n}" for n in itertools.count(1))
        new |= {stand_in: name, name: next(each for each in numbered if each not in taken)}
        taken.add(new[name])
    return new


def _rename(graph: onnx.GraphProto, new: Mapping[str, str]) -> None:
    for value in _declared_in(graph):
        value.name = new.get(value.name, value.name)
    for node in with_nested(graph.node):
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]


def _declared_in(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto | onnx.TensorProto]:
    for each in (graph, *(body for node in with_nested(graph.node) for body in subgraphs(node))):
        yield from (*each.input, *each.output, *each.value_info, *each.initializer)


def _shows_a_facade(model: onnx.ModelProto) -> bool:
    """Strict tracing, on which dynamo falls back, records the way by which it reached a module."""
    entries = (x for node in model.graph.node for x in node.metadata_props if x.key == _SCOPES)
    return any(PATH_BEHIND_A_FACADE in entry.value for entry in entries)


def _hide_facades(node: onnx.NodeProto) -> None:
    entries = {entry.key: entry for entry in node.metadata_props}
    if not {_SCOPES, _CLASSES, "namespace"} <= entries.keys():
        return
    scopes, classes = (ast.literal_eval(entries[key].value) for key in (_SCOPES, _CLASSES))
    kept = [
        (without_facades(scope), kind)
        for scope, kind in zip(scopes, classes, strict=True)
        if not scope.removesuffix("._export_root").endswith(PATH_BEHIND_A_FACADE)
    ]
    entries[_SCOPES].value = repr([scope for scope, _ in kept])
    entries[_CLASSES].value = repr([kind for _, kind in kept])
    entries["namespace"].value = "/".join(f"{scope}: {kind}" for scope, kind in kept)
