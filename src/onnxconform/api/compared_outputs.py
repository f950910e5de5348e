"""The `outputs` option: which outputs are compared."""

from __future__ import annotations

from collections.abc import Sequence

from onnxconform.api.matching import Side, match_outputs
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.naming import ByOutput
from onnxconform.verifier.selection import OutputSelection

OutputsSpec = Sequence[str | int]


def chosen_outputs(
    outputs: OutputsSpec | None, paths: Sequence[str], graph_names: Sequence[str]
) -> set[int]:
    """Their positions among `paths`. Each may also go by its name in the graph, if it has one."""
    positions = ByOutput({path: n for n, path in enumerate(paths)}, paths, graph_names)
    for name in outputs or ():
        if name not in positions:
            known = [*paths, *filter(None, graph_names)]
            raise UsageError(f"outputs: {unknown_name('output', name, known)}")
    return set(range(len(paths)) if outputs is None else map(positions.__getitem__, outputs))


def paired_outputs(
    graph: Side, other: Side, outputs: OutputsSpec | None, *, may_lack_some: bool
) -> OutputSelection:
    """An output that is needed, and that the graph lacks, comes last, so that the counts differ."""
    order: list[int | str]
    if outputs is None or len(graph.ports) <= len(other.ports):
        order = list(match_outputs(graph, other))
    else:
        order = [port.name for port in graph.ports]
        for position, place in enumerate(match_outputs(other, graph)):
            order[place] = position
    names = {position: port.name for position, port in zip(order, graph.ports, strict=True)}
    paths = [port.name for port in other.ports]
    chosen = chosen_outputs(outputs, paths, [names.get(n, "") for n in range(len(paths))])
    if outputs is not None or not may_lack_some:
        order += sorted(chosen.difference(order))
    return OutputSelection(order, {n for n, position in enumerate(order) if position not in chosen})


def lacking_outputs(
    graph: Side, other: Side, selection: OutputSelection, outputs: OutputsSpec | None
) -> list[str]:
    """Those of the other side's that the graph lacks, unless the caller has left them out."""
    order = list(selection.order or ())
    wanted = range(len(other.ports)) if outputs is None else order
    lacking = (n for n in wanted if isinstance(n, int) and n not in order[: len(graph.ports)])
    return [other.ports[position].name for position in lacking]
