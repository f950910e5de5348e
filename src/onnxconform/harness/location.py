"""Where a wrong output first goes wrong: in which submodule, or at which node."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from onnxconform.backends.interface import Backend
from onnxconform.core.tolerance import Array, Tolerance, is_inexact, largest_magnitude, widen
from onnxconform.graph.origins import module_path, source_line
from onnxconform.graph.reading import operator_of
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
    placed = [
        (path.removeprefix(prefix), node)
        for node in model.proto.graph.node
        if (path := module_path(node)).startswith(prefix) and operator_of(node) != "Constant"
    ]
    if not calls or not placed:
        return ""
    values = _all_values(trial, model, sample)
    eager = [output for call in calls for output in call.outputs]
    for call in calls:
        # TorchScript tells a submodule's later calls apart by a numbered suffix.
        inside = re.compile(rf"{re.escape(call.path)}(_\d+)?(\.|$)")
        own = [node for path, node in placed if inside.match(path)]
        computed = [values[name] for node in own for name in node.output if name in values]
        if _goes_wrong(call, computed, values.values(), eager):
            return _describe(f"submodule {call.path} ({call.kind})", own)
    if outside := [n for n in model.proto.graph.node if module_path(n) in ("", prefix[:-1])]:
        last = [node for node in outside if operator_of(node) != "Constant"][-_NODES_SHOWN:]
        return _describe("the model's own forward, after its submodules", last)
    return ""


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


def _all_values(trial: Trial, model: StoredModel, sample: Sample) -> dict[str, Array]:
    nodes = (node for node in model.proto.graph.node if not _makes_sequence(node))
    names = [name for node in nodes for name in node.output if name]
    exposed = with_outputs(model, names)
    session = trial.backend.load(exposed, optimize=False)
    return dict(zip(names, session.run(trial.feeds(exposed.proto, sample)), strict=True))


def _makes_sequence(node: onnx.NodeProto) -> bool:
    return "Sequence" in node.op_type and node.op_type not in (
        "ConcatFromSequence",
        "ReverseSequence",
        "SequenceAt",
    )


def _goes_wrong(
    call: SubmoduleCall, own: Sequence[Array], everywhere: Iterable[Array], eager: Sequence[Array]
) -> bool:
    for output in call.outputs:
        candidates = [v for v in own if (v.shape, v.dtype) == (output.shape, output.dtype)]
        if not candidates or any(_alike(output, value) for value in everywhere):
            continue
        # A node may have been fused with the next submodule's, and then computes what that returns.
        if not any(_alike(other, candidates[-1]) for other in eager if other is not output):
            return True
    return False


def _alike(sound: Array, other: Array) -> bool:
    """Equal to within rounding of the largest element, which is all that layers deep in allow."""
    if sound.shape != other.shape or sound.dtype != other.dtype:
        return False
    if not is_inexact(sound):
        return bool(np.array_equal(sound, other))
    rtol, _ = Tolerance().bounds(sound[..., :0] if sound.ndim else sound)
    atol = rtol * largest_magnitude(sound)
    # Most pairs are unrelated, which their first few elements show.
    return all(
        np.allclose(widen(sound.flat[:n]), widen(other.flat[:n]), 0, atol, equal_nan=True)
        for n in (64, None)
    )


def _describe(place: str, nodes: Sequence[onnx.NodeProto]) -> str:
    listed = [f"{node.name or node.output[0]} ({operator_of(node)})" for node in nodes]
    if len(listed) > _NODES_SHOWN:
        listed[_NODES_SHOWN:] = [f"and {len(listed) - _NODES_SHOWN} more"]
    lines = [place, f"nodes: {', '.join(listed)}"]
    if source := next(filter(None, map(source_line, reversed(nodes))), None):
        lines.append(f"source: {source}")
    return "\n".join(lines)
