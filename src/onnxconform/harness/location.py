"""Where a wrong output first goes wrong: in which submodule, or at which node."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import onnx

from onnxconform.backends.interface import Backend
from onnxconform.core.tolerance import Array, default_rtol, is_inexact, largest_magnitude, widen
from onnxconform.graph.origins import module_path, source_line
from onnxconform.graph.reading import makes_sequence, operator_of
from onnxconform.graph.slicing import ancestors, with_outputs
from onnxconform.graph.storage import StoredModel
from onnxconform.harness.samples import Sample
from onnxconform.harness.trial import Trial
from onnxconform.pytorch.recording import SubmoduleCall, submodule_calls

_NODES_SHOWN = 8


def first_wrong_submodule(trial: Trial, model: StoredModel, sample: Sample) -> str:
    """Compare what each submodule returns in eager with the values that its nodes compute."""
    calls = submodule_calls(trial.subject, sample.tensors)
    prefix = "model." if trial.flatten else ""
    nodes = [node for node in model.proto.graph.node if operator_of(node) != "Constant"]
    paths = [module_path(node) for node in nodes]
    if not calls or not any(path.startswith(prefix) for path in filter(None, paths)):
        return ""
    values = _Values(trial, model, sample, calls)
    vanished = None
    for call in calls:
        # TorchScript tells a submodule's later calls apart by a numbered suffix.
        inside = re.compile(rf"{re.escape(prefix + call.path)}(_\d+)?(\.|$)")
        own = [node for node, path in zip(nodes, paths, strict=True) if inside.match(path)]
        made = [name for node in own for name in node.output]
        if not own and not values.has_all(call.outputs):
            vanished = vanished or call
        if not values.wrong_among(made, call.outputs):
            continue
        taken = [name for node in own for name in node.input if name not in made]
        if wrong_input := values.wrong_among(taken, call.inputs):
            caller = call.path.rpartition(".")[0].rstrip("0123456789.")
            forward = f"the forward of {caller}" if caller else "the model's own forward"
            return _describe(f"{forward}, before submodule {call.path}", values.behind(wrong_input))
        place = f"submodule {call.path} ({call.kind})"
        if vanished and not values.has_all(call.inputs):
            place = f"submodule {vanished.path} ({vanished.kind}), which left no node, or {place}"
        return _describe(place, own)
    wrong = values.behind(*(value.name for value in model.proto.graph.output))
    when = ", after its submodules" * values.has_all(calls[-1].outputs)
    return _describe(f"the model's own forward{when}", wrong) if wrong else ""


class _Values:
    """Every value of the graph on one input, beside those that eager's submodules pass around."""

    def __init__(
        self, trial: Trial, model: StoredModel, sample: Sample, calls: Sequence[SubmoduleCall]
    ) -> None:
        self._graph = model.proto.graph
        nodes = (node for node in self._graph.node if not makes_sequence(node))
        names = [name for node in nodes for name in node.output if name]
        exposed = with_outputs(model, names)
        feeds = trial.feeds(exposed.proto, sample)
        computed = trial.backend.load(exposed, optimize=False).run(feeds)
        self._onnx = feeds | dict(zip(names, computed, strict=True))
        self._eager = [value for call in calls for value in (*call.inputs, *call.outputs)]

    def has_all(self, wanted: Sequence[Array]) -> bool:
        return all(any(_alike(value, other) for other in self._onnx.values()) for value in wanted)

    def wrong_among(self, names: Sequence[str], wanted: Sequence[Array]) -> str | None:
        """The last of these values that has the form of a wanted one which the graph lacks."""
        for value in wanted:
            candidates = [n for n in names if n in self._onnx and _same_form(self._onnx[n], value)]
            if not candidates or self.has_all([value]):
                continue
            # A node fused with the next submodule's rightly computes what that one returns.
            if not self._is_right(candidates[-1]):
                return candidates[-1]
        return None

    def behind(self, *names: str) -> list[onnx.NodeProto]:
        """The nodes between these values and the last ones that are known to be right."""
        wanted, found = set(names), []
        for node in reversed(self._graph.node):
            suspect = any(name in wanted and not self._is_right(name) for name in node.output)
            if suspect and operator_of(node) != "Constant":
                found.append(node)
                wanted.update(filter(None, node.input))
        return found[::-1]

    def _is_right(self, name: str) -> bool:
        return name in self._onnx and any(_alike(value, self._onnx[name]) for value in self._eager)


def first_disagreeing_node(
    trial: Trial, model: StoredModel, sample: Sample, sound_backend: Backend
) -> str:
    """Bisect the graph, one output at a time: asking for all would keep nodes from being fused."""
    graph = model.proto.graph

    def disagrees(position: int) -> bool:
        part = with_outputs(model, list(filter(None, graph.node[position].output)))
        feeds = trial.feeds(part.proto, sample)
        sound = sound_backend.load(part, optimize=False).run(feeds)
        suspect = trial.backend.load(part).run(feeds)
        return len(sound) != len(suspect) or not all(map(_alike, sound, suspect))

    culprit = None
    suspects = ancestors(graph, [value.name for value in graph.output])
    while suspects:
        middle = sorted(suspects)[len(suspects) // 2]
        upstream = ancestors(graph, graph.node[middle].output)
        if disagrees(middle):
            culprit, suspects = middle, (suspects & upstream) - {middle}
        else:
            suspects -= upstream | {middle}
    if culprit is None:
        return ""
    return _describe("the first node that disagrees", [graph.node[culprit]])


def _same_form(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _alike(sound: Array, other: Array) -> bool:
    """Equal to within rounding of the largest element, which is all that layers deep in allow."""
    if not _same_form(sound, other):
        return False
    if not is_inexact(sound):
        return bool(np.array_equal(sound, other))
    rtol = default_rtol(sound)
    # Most pairs are unrelated, which their first few elements show.
    parts = ((sound.flat[:n], other.flat[:n], slack) for n, slack in ((256, 30), (None, 1)))
    return all(
        np.allclose(widen(a), widen(b), 0, slack * rtol * largest_magnitude(a), equal_nan=True)
        for a, b, slack in parts
    )


def _describe(place: str, nodes: Sequence[onnx.NodeProto]) -> str:
    listed = [f"{node.name or node.output[0]} ({operator_of(node)})" for node in nodes]
    if len(listed) > _NODES_SHOWN:
        listed[_NODES_SHOWN:] = [f"and {len(listed) - _NODES_SHOWN} more"]
    lines = [place, f"nodes: {', '.join(listed)}"]
    if source := next(filter(None, map(source_line, reversed(nodes))), None):
        lines.append(f"source: {source}")
    return "\n".join(lines)
